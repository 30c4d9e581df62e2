"""Every mark that a text could carry, and what is on record about its key.

The ledger may have lost data and a tenant's file may be gone, so every key that exists is among the marks.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Self

from msgspec.structs import replace

from dandyroll_engine.detect import Candidate, DetectionError, Watermark
from dandyroll_engine.detect.calibration import read_calibrations
from dandyroll_engine.detect.tokens import load_tokenizer
from dandyroll_engine.keys import commitment_of, read_keys
from dandyroll_engine.watermark import PARAMETERS
from dandyroll_gateway.attribution.result import KeyHistory
from dandyroll_gateway.ledger.connection import Client
from dandyroll_gateway.ledger.key_history import ChangedKey, Commitment, changed_keys, read_commitments
from dandyroll_gateway.ledger.selection import Selection
from dandyroll_gateway.ledger.signing import SigningError, read_verified, trusted_keys
from dandyroll_gateway.ledger.store import Served, read_served, read_tenants
from dandyroll_policies.config import Config


@dataclass(frozen=True)
class Catalogue:
    """The marks that one asker may know of."""

    keys_folder: Path
    keys: Mapping[str, int] = field(repr=False)
    entries: Sequence[Served]
    """An empty tenant, model or tokenizer is unknown. An entry that the ledger lacks counts as served for ever."""
    tokenizer: str | None = None
    """Replaces the tokenizers of the entries."""
    tenants: tuple[str, ...] = ()
    hidden: Sequence[Served] = ()
    """Marks that a result never names, but that are ruled out before a denial."""
    changed: Sequence[ChangedKey] = ()
    shared: Collection[str] = ()
    """The ids of the keys that several tenants have."""
    tie_margins: Mapping[str, float] = field(default_factory=dict)
    """By tenant, for those that mark among near ties."""
    histories: Mapping[str, KeyHistory] = field(default_factory=dict)
    """By key id, without the commitment, which is slow to compute."""
    commitments: Mapping[str, bytes] = field(default_factory=dict)
    """The ledger's signed commitments, by value."""

    @classmethod
    def of_keys(cls, folder: Path, tokenizer: str | None, mark_fields: Mapping[str, Any]) -> Self:
        """Every key in a folder, under one scheme."""
        if not (keys := read_keys(folder)):
            raise DetectionError(f"{folder}: there is no file ending in .key")
        entries = [Served("", "", "", Watermark(key=key_id, **mark_fields), 0, math.inf) for key_id in keys]
        return cls(folder, keys, entries, tokenizer)

    @classmethod
    def of_config(
        cls, config: Config, client: Client, tokenizers: Mapping[str, str], *,
        tokenizer: str | None = None, tenants: Collection[str] | None = None,
    ) -> Self:  # fmt: skip
        """The marks of these `tenants`, or with None of all that there ever were.

        `tokenizers` are those of the models that the backends serve now.
        """
        served = read_served(client)
        marks = [
            (name, mark) for name, tenant in config.tenants.items() for each in tenant.policies for mark in each.marks
        ]
        known = {(tenant, mark.key) for tenant, mark in marks} | {(each.tenant, each.watermark.key) for each in served}
        uses = known | {(name, key_id) for key_id, info in config.key_info.items() for name in info.tenants}

        # Nothing says how the other keys marked. Schemes that nobody uses are only ruled out, at no cost in power.
        unowned = {*config.keys, *config.key_info} - {key for _, key in uses}
        others = sorted(uses - known) + [("", key) for key in sorted(unowned)]
        in_use = [*(mark for _, mark in marks), *(entry.watermark for entry in served)]
        in_use += filter(None, (backend.watermark for backend in config.settings.backends))
        in_use = in_use or [Watermark(key="any")]
        marks += [(tenant, mark.model_copy(update={"key": key})) for tenant, key in others for mark in in_use]
        unused = sorted(PARAMETERS.keys() - {mark.scheme for mark in in_use})
        unlikely = [(tenant, Watermark(key=key, scheme=scheme)) for tenant, key in others for scheme in unused]

        models = _models(config, served, tokenizers)
        entries, hidden = served + _unrecorded(marks, models, served), _unrecorded(unlikely, models, served)
        if tenants is None:
            tenants = list(
                dict.fromkeys([*config.tenants, *sorted(read_tenants(client) | {tenant for tenant, _ in uses})])
            )
        else:  # a key of no known tenant may be theirs, or somebody else's
            hidden = [entry for entry in hidden if _among(entry.tenant, tuple(tenants))]
            hidden += (entry for entry in entries if not entry.tenant)
            entries = [entry for entry in entries if entry.tenant in tenants]
        own = {entry.watermark.key for entry in entries} & config.keys.keys()
        return cls(
            config.folder / "keys", config.keys, entries, tokenizer, tuple(tenants), hidden,
            changed_keys(client, {key_id: config.keys[key_id] for key_id in own}),
            _shared(uses, config.keys), _tie_margins(config), _histories(config, served), read_commitments(client),
        )  # fmt: skip

    def narrowed(self, selection: Selection) -> list[Served]:
        """The entries that fit a selection."""
        named = [
            entry
            for entry in self.entries
            if _among(entry.tenant, selection.tenants) and _among(entry.watermark.key, selection.keys)
        ]
        if not named and selection.keys:
            of_whom = " of that tenant" * bool(selection.tenants)
            raise DetectionError(f"the key that was named is none of the candidates{of_whom}", "key")
        # What was served before the ledger's oldest entry is unknown, so a range that begins there has no end.
        oldest = min((entry.first for entry in self.entries if entry.last < math.inf), default=0)
        until = selection.until if selection.since >= oldest else math.inf
        return [
            entry
            for entry in named
            if _among(entry.model, selection.models) and entry.first < until and entry.last >= selection.since
        ]

    def candidates(self, entries: Iterable[Served], *, for_text: bool) -> tuple[list[Candidate], list[str]]:
        """Return a candidate for each entry that can be tried, and the reasons why others cannot."""
        candidates, problems = [], {}
        for entry in entries:
            key_id, tokenizer = entry.watermark.key, self.tokenizer or entry.tokenizer or None
            if key_id not in self.keys:
                problems[key_id] = f"the key {key_id} is on record, but there is no {key_id}.key"
            elif for_text and tokenizer and (problem := problems.get(tokenizer) or _tokenizer_problem(tokenizer)):
                problems[tokenizer] = problem
            else:
                tenants = (entry.tenant,) if entry.tenant and key_id not in self.shared else ()
                models = (entry.model,) if entry.last < math.inf else ()
                calibrations = read_calibrations(self.keys_folder, key_id)
                margin = self.tie_margins.get(entry.tenant)
                candidates.append(
                    Candidate(entry.watermark, self.keys[key_id], tokenizer, tenants, models, calibrations, margin)
                )
        tried = {candidate.mark.key for candidate in candidates}
        return candidates, [*problems.values(), *(_changed(key) for key in self.changed if key.key in tried)]

    def history(self, key_id: str) -> KeyHistory:
        """What is on record about a key."""
        value = commitment_of(key_id, self.keys[key_id])
        history = replace(self.histories.get(key_id) or KeyHistory(""), commitment=value)
        if value in self.commitments:
            with suppress(SigningError):  # whoever can write to Redis must not be able to backdate a key
                sealed = read_verified(self.commitments[value], Commitment, trusted_keys(self.keys_folder))
                if sealed.value == value:
                    committed = datetime.fromtimestamp(sealed.time, UTC)
                    return replace(history, committed=committed, committed_after_use=sealed.after_first_use)
        return history


def _shared(uses: Iterable[tuple[str, str]], secrets: Mapping[str, int]) -> set[str]:
    """The ids of the keys that several tenants have, by id or by value. `uses` are pairs of a tenant and a key id."""
    tenants: dict[int | None, set[str]] = defaultdict(set)
    for tenant, key_id in uses:
        tenants[secrets.get(key_id)].add(tenant)
    return {key_id for key_id, secret in secrets.items() if len(tenants[secret]) > 1}


def _models(config: Config, served: Sequence[Served], tokenizers: Mapping[str, str]) -> list[tuple[str, str]]:
    """Each model that the ledger, a backend or the config knows of, with its tokenizer."""
    models = {*((entry.model, entry.tokenizer) for entry in served), *tokenizers.items()}
    declared = {backend.tokenizer for backend in config.settings.backends if backend.tokenizer}
    return sorted(models | {("", name) for name in declared - {name for _, name in models}}) or [("", "")]


def _unrecorded(
    marks: Iterable[tuple[str, Watermark]], models: Sequence[tuple[str, str]], served: Sequence[Served]
) -> list[Served]:
    """An entry for each tenant's mark under each model, unless the ledger has one."""
    recorded = {entry[:4] for entry in served}
    possible = dict.fromkeys((tenant, model, name, mark) for tenant, mark in marks for model, name in models)
    return [Served(*each, 0, math.inf) for each in possible if each not in recorded]


def _histories(config: Config, served: Sequence[Served]) -> dict[str, KeyHistory]:
    times: dict[str, list[datetime]] = defaultdict(list)
    for entry in served:
        times[entry.watermark.key] += (datetime.fromtimestamp(int(time), UTC) for time in (entry.first, entry.last))
    in_service = {key_id for tenant in config.active_tenants.values() for key_id in tenant.key_ids}
    # A leak is of a value, under whichever ids it stands.
    leaks = [
        (config.keys.get(key_id), info.compromised) for key_id, info in config.key_info.items() if info.compromised
    ]
    return {
        key_id: KeyHistory(
            commitment="",
            first_served=min(times[key_id], default=config.info_of(key_id).created),
            last_served=max(times[key_id], default=config.info_of(key_id).retired),
            retired=key_id not in in_service,
            compromised_since=min((since for leaked, since in leaks if leaked == secret), default=None),
        )
        for key_id, secret in config.keys.items()
    }


def _tie_margins(config: Config) -> dict[str, float]:
    return {
        name: min(margins)
        for name, tenant in config.tenants.items()
        if (margins := [policy.tie_margin for policy in tenant.policies if policy.unmarkable == "near_ties"])
    }


def _among(name: str, wanted: tuple[str, ...]) -> bool:
    """An unknown name fits any filter."""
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
