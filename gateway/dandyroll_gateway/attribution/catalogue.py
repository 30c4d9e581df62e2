"""The marks that a text could carry, and whose they are. Every key that exists is among them."""

import math
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple, Self

from dandyroll_engine.detect import Candidate, DetectionError, Watermark
from dandyroll_engine.detect.calibration import read_calibrations
from dandyroll_engine.detect.tokens import load_tokenizer
from dandyroll_engine.keys import read_keys
from dandyroll_gateway.ledger.connection import Client
from dandyroll_gateway.ledger.key_history import ChangedKey, changed_keys
from dandyroll_gateway.ledger.reader import Selection
from dandyroll_gateway.ledger.store import Served, read_served
from dandyroll_policies.config import Config

Uses = Iterable[tuple[str, str]]
"""Pairs of a tenant and a key id."""


class SharedKey(NamedTuple):
    key_ids: tuple[str, ...]
    """Several, where files hold the same value."""
    tenants: tuple[str, ...]


def configured_uses(config: Config) -> list[tuple[str, str]]:
    tenants = config.tenants.items()
    return [(name, mark.key) for name, tenant in tenants for policy in tenant.policies for mark in policy.marks]


def shared_keys(uses: Uses, secrets: Mapping[str, int]) -> list[SharedKey]:
    by_secret: dict[int, list[tuple[str, str]]] = defaultdict(list)
    for tenant, key_id in uses:
        if key_id in secrets:
            by_secret[secrets[key_id]].append((key_id, tenant))
    keys = (
        SharedKey(*(tuple(sorted(set(names))) for names in zip(*pairs, strict=True))) for pairs in by_secret.values()
    )
    return sorted(key for key in keys if len(key.tenants) > 1)


@dataclass(frozen=True)
class Catalogue:
    """An empty tenant, model or tokenizer is unknown. An entry that the ledger does not have is served for ever."""

    keys_folder: Path
    keys: Mapping[str, int] = field(repr=False)
    entries: Sequence[Served]
    tokenizer: str | None = None
    """Replaces the recorded ones."""
    changed: Sequence[ChangedKey] = ()
    sharers: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """By the id of a key that several tenants have."""
    unowned: Sequence[Served] = ()
    """For an auditor: keys of no known tenant, which may be theirs and may not be named to them."""
    remembers_from: float = 0
    tie_margins: Mapping[str, float] = field(default_factory=dict)
    """By tenant, for those that mark among near ties."""

    @classmethod
    def of_keys(cls, folder: Path, tokenizer: str | None, mark_fields: Mapping[str, Any]) -> Self:
        if not (keys := read_keys(folder)):
            raise DetectionError(f"{folder}: there is no file ending in .key")
        entries = [Served("", "", "", Watermark(key=key_id, **mark_fields), 0, math.inf) for key_id in keys]
        return cls(folder, keys, entries, tokenizer)

    @classmethod
    def of_config(
        cls, config: Config, client: Client, tokenizers: Mapping[str, str], *,
        tokenizer: str | None = None, all_uses: Uses | None = None,
    ) -> Self:  # fmt: skip
        """`tokenizers` are those of the models that the backends serve now.

        For an auditor, `config` has only their tenants and `all_uses` is of all. Then it names no other's keys.
        """
        served = read_served(client)
        uses = {*(all_uses or configured_uses(config)), *((entry.tenant, entry.watermark.key) for entry in served)}
        models = {*((entry.model, entry.tokenizer) for entry in served), *tokenizers.items()}
        declared = {backend.tokenizer for backend in config.settings.backends if backend.tokenizer}
        models |= {("", name) for name in declared - {name for _, name in models}}
        recorded = {entry[:4] for entry in served}
        entries = served + [
            Served(tenant, model, name, mark, 0, math.inf)
            for tenant, mark in _possible_marks(config, served, config.keys.keys() - {key_id for _, key_id in uses})
            for model, name in sorted(models) or [("", "")]
            if (tenant, model, name, mark) not in recorded
        ]
        unowned = []
        if all_uses is not None:
            unowned = [entry for entry in entries if not entry.tenant]
            entries = [entry for entry in entries if entry.tenant in config.tenants]
        own_keys = {entry.watermark.key for entry in entries} & config.keys.keys()
        return cls(
            config.folder / "keys", config.keys, entries, tokenizer,
            changed_keys(client, {key_id: config.keys[key_id] for key_id in own_keys}),
            {key_id: key.tenants for key in shared_keys(uses, config.keys) for key_id in key.key_ids},
            unowned, min((entry.first for entry in served), default=0), _tie_margins(config),
        )  # fmt: skip

    def narrowed(self, selection: Selection) -> list[Served]:
        """What was served before the ledger's oldest entry is not known, so a range that begins there has no end."""
        named = [
            entry
            for entry in self.entries
            if _among(entry.tenant, selection.tenants) and _among(entry.watermark.key, selection.keys)
        ]
        if not named and selection.keys:
            raise DetectionError(
                "the key that was named is none of the candidates" + " of that tenant" * bool(selection.tenants)
            )
        until = selection.until if selection.since >= self.remembers_from else math.inf
        return [
            entry
            for entry in named
            if _among(entry.model, selection.models) and entry.first < until and entry.last >= selection.since
        ]

    def candidates(self, entries: Iterable[Served], *, for_text: bool) -> tuple[list[Candidate], list[str]]:
        """And why any others cannot be tried."""
        candidates, problems = [], {}
        for entry in entries:
            key_id, tokenizer = entry.watermark.key, self.tokenizer or entry.tokenizer or None
            if key_id not in self.keys:
                problems[key_id] = f"the key {key_id} was served, but there is no {key_id}.key"
            elif for_text and tokenizer and (problem := problems.get(tokenizer) or _tokenizer_problem(tokenizer)):
                problems[tokenizer] = problem
            else:
                tenants = (entry.tenant,) if entry.tenant and key_id not in self.sharers else ()
                models = (entry.model,) if entry.last < math.inf else ()
                calibrations = read_calibrations(self.keys_folder, key_id)
                margin = self.tie_margins.get(entry.tenant)
                candidates.append(
                    Candidate(entry.watermark, self.keys[key_id], tokenizer, tenants, models, calibrations, margin)
                )
        tried = {candidate.mark.key for candidate in candidates}
        return candidates, [*problems.values(), *(_changed(key) for key in self.changed if key.key in tried)]


def _possible_marks(
    config: Config, served: Sequence[Served], forgotten: Collection[str]
) -> Iterator[tuple[str, Watermark]]:
    """Each tenant's, then each `forgotten` key under every scheme in use. Rotation names a key TENANT-NUMBER."""
    marks = {
        (name, mark): None
        for name, tenant in config.tenants.items()
        for policy in tenant.policies
        for mark in policy.marks
    }
    yield from marks
    known = [*(mark for _, mark in marks), *(entry.watermark for entry in served)]
    known += [backend.watermark for backend in config.settings.backends if backend.watermark]
    for key_id in sorted(forgotten):
        stem = re.sub(r"-\d+$", "", key_id)
        for mark in dict.fromkeys(mark.model_copy(update={"key": key_id}) for mark in known or [Watermark(key=key_id)]):
            yield stem if stem in config.tenants else "", mark


def _tie_margins(config: Config) -> dict[str, float]:
    return {
        name: min(margins)
        for name, tenant in config.tenants.items()
        if (margins := [policy.tie_margin for policy in tenant.policies if policy.unmarkable == "near_ties"])
    }


def _among(name: str, wanted: tuple[str, ...]) -> bool:
    return not (name and wanted) or name in wanted


def _changed(key: ChangedKey) -> str:
    first, last = (f"{datetime.fromtimestamp(time, UTC):%Y-%m-%d}" for time in (key.first, key.last))
    return f"{key.key}.key has changed: from {first} to {last} that id marked text under another value"


def _tokenizer_problem(name: str) -> str | None:
    try:
        load_tokenizer(name)
    except DetectionError as error:
        return str(error)
    return None
