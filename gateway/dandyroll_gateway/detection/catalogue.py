"""The marks that a text could carry: what the ledger says was served, or every key in a folder."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from dandyroll_engine.detect import Candidate, DetectionError, Watermark
from dandyroll_engine.detect.calibration import read_calibrations
from dandyroll_engine.detect.tokens import load_tokenizer
from dandyroll_engine.keys import read_keys
from dandyroll_gateway.ledger.connection import Client
from dandyroll_gateway.ledger.reader import Selection
from dandyroll_gateway.ledger.store import Served, read_served
from dandyroll_policies.config import Config


@dataclass(frozen=True)
class Catalogue:
    """An empty tenant, model or tokenizer is unknown."""

    keys_folder: Path
    keys: Mapping[str, int] = field(repr=False)
    served: Sequence[Served]
    configured: Sequence[Served] = ()
    """The current policies, which stand in for a tenant or key that the ledger does not know."""
    tokenizer: str | None = None
    """Replaces the recorded ones."""

    @classmethod
    def of_keys(cls, folder: Path, tokenizer: str | None, mark_fields: Mapping[str, Any]) -> Self:
        if not (keys := read_keys(folder)):
            raise DetectionError(f"{folder}: there is no file ending in .key")
        served = [Served("", "", "", Watermark(key=key, **mark_fields), 0, math.inf) for key in keys]
        return cls(folder, keys, served, tokenizer=tokenizer)

    @classmethod
    def of_config(
        cls, config: Config, client: Client, *, tokenizer: str | None = None, only: str | None = None
    ) -> Self:
        """With `only`, it holds nothing of any other tenant."""
        served = read_served(client)
        tokenizers = {entry.tokenizer for entry in served} | {backend.tokenizer for backend in config.settings.backends}
        configured = [
            Served(name, "", known, mark, 0, math.inf)
            for name, tenant in config.tenants.items()
            for policy in tenant.policies
            for mark in policy.marks
            for known in sorted(filter(None, tokenizers)) or [""]
        ]
        served, configured = (
            [entry for entry in part if only in (None, entry.tenant)] for part in (served, configured)
        )
        return cls(config.folder / "keys", config.keys, served, configured, tokenizer)

    def candidates(self, selection: Selection, *, for_text: bool) -> tuple[list[Candidate], list[str]]:
        """And why any others cannot be tried."""
        candidates, problems = [], {}
        for entry in self._narrowed(selection):
            key, tokenizer = entry.watermark.key, self.tokenizer or entry.tokenizer or None
            if key not in self.keys:
                problems[key] = f"the key {key} was served, but there is no {key}.key"
            elif for_text and tokenizer and (problem := problems.get(tokenizer) or tokenizer_problem(tokenizer)):
                problems[tokenizer] = problem
            else:
                tenants, models = (tuple(filter(None, [name])) for name in (entry.tenant, entry.model))
                calibrations = read_calibrations(self.keys_folder, key)
                candidates.append(Candidate(entry.watermark, self.keys[key], tokenizer, tenants, models, calibrations))
        return candidates, list(problems.values())

    def _narrowed(self, selection: Selection) -> Iterator[Served]:
        def named(entries: Sequence[Served]) -> list[Served]:
            return [
                entry
                for entry in entries
                if _among(entry.tenant, selection.tenants) and _among(entry.watermark.key, selection.keys)
            ]

        entries = named(self.served) or named(self.configured)
        if not entries and selection.keys:
            raise DetectionError(
                "the key that was named is none of the candidates" + " of that tenant" * bool(selection.tenants)
            )
        for entry in entries:
            if (
                _among(entry.model, selection.models)
                and entry.first < selection.until
                and entry.last >= selection.since
            ):
                yield entry


def _among(name: str, wanted: tuple[str, ...]) -> bool:
    return not (name and wanted) or name in wanted


def tokenizer_problem(name: str) -> str | None:
    try:
        load_tokenizer(name)
    except DetectionError as error:
        return str(error)
    return None
