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

from dandyroll_engine.detect import Candidate, DetectionError, Detector, Scorer, Watermark
from dandyroll_engine.detect.calibration import read_calibrations
from dandyroll_engine.detect.tokens import load_tokenizer
from dandyroll_engine.keys import commitment_of
from dandyroll_engine.watermark import PARAMETERS
from dandyroll_gateway.attribution.result import KeyHistory
from dandyroll_gateway.ledger.records.selection import Selection
from dandyroll_gateway.ledger.signing import SigningError, read_verified, trusted_keys
from dandyroll_gateway.ledger.storage.connection import Client
from dandyroll_gateway.ledger.storage.key_history import ChangedKey, Commitment, changed_keys, read_commitments
from dandyroll_gateway.ledger.storage.store import Served, read_served, read_tenants
from dandyroll_policies.config import Config

_UNTRIED_OUTSIDE = "a key outside this search could not be tried; the operator's search of all keys names it"


@dataclass(frozen=True)
class Catalogue:
    """The marks that one asker may know of. A bare folder of keys has only the first four fields."""

    keys_folder: Path
    keys: Mapping[str, int] = field(repr=False)
    entries: Sequence[Served]
    """The marks to search: those that the ledger recorded, and those that the config makes possible.

    An empty tenant, model or tokenizer is unknown. One that was not recorded has the times 0 and infinity.
    """
    tokenizer: str | None = None
    """Replaces the tokenizers of the entries."""
    config: Config | None = None
    served: Sequence[Served] = ()
    """All that the ledger has, for every tenant."""
    tenants: tuple[str, ...] = ()
    hidden: Sequence[Served] = ()
    """Marks that a result never names, but that must be ruled out before `not_watermarked`."""
    shared: Collection[str] = ()
    """The ids of the keys that several tenants have, by id or by value."""
    changed: Sequence[ChangedKey] = ()
    commitments: Mapping[str, bytes] = field(default_factory=dict)
    """The ledger's signed commitments, keyed by the result of `commitment_of`."""

    @classmethod
    def of_config(
        cls, config: Config, client: Client, scorers: Mapping[str, Scorer],
        tokenizer: str | None = None, tenants: tuple[str, ...] | None = None,
    ) -> Self:  # fmt: skip
        """Gather the marks of these `tenants`, or of all that there ever were. `scorers` are the models served now."""
        served = read_served(client)
        marks = [
            (name, mark) for name, tenant in config.tenants.items() for each in tenant.policies for mark in each.marks
        ]
        with_known_mark = {(tenant, mark.key) for tenant, mark in marks}
        with_known_mark |= {(each.tenant, each.watermark.key) for each in served}
        owners = with_known_mark | {(name, key_id) for key_id, info in config.key_info.items() for name in info.tenants}

        # A key that no policy or record uses is tried under every mark in use. Other schemes are tried only before
        # `not_watermarked`, so that they do not raise the correction.
        unowned = {*config.keys, *config.key_info} - {key for _, key in owners}
        guessed = sorted(owners - with_known_mark) + [("", key) for key in sorted(unowned)]
        in_use = [*(mark for _, mark in marks), *(entry.watermark for entry in served)]
        in_use += filter(None, (backend.watermark for backend in config.settings.backends))
        in_use = in_use or [Watermark(key="any")]
        marks += [(tenant, mark.model_copy(update={"key": key})) for tenant, key in guessed for mark in in_use]
        unused = sorted(PARAMETERS.keys() - {mark.scheme for mark in in_use})
        unlikely = [(tenant, Watermark(key=key, scheme=scheme)) for tenant, key in guessed for scheme in unused]

        models = _models(config, served, scorers)
        entries, hidden = served + _unrecorded(marks, models, served), _unrecorded(unlikely, models, served)
        if tenants is None:
            removed = (read_tenants(client) | {tenant for tenant, _ in owners}) - config.tenants.keys()
            tenants = (*config.tenants, *sorted(removed))
        else:  # a key of no known tenant may be theirs, or somebody else's
            hidden = [entry for entry in hidden if _among(entry.tenant, tenants)]
            hidden += (entry for entry in entries if not entry.tenant)
            entries = [entry for entry in entries if entry.tenant in tenants]
        own = {entry.watermark.key for entry in entries} & config.keys.keys()
        changed = changed_keys(client, {key_id: config.keys[key_id] for key_id in own})
        return cls(
            config.folder / "keys", config.keys, entries, tokenizer, config, served, tenants, hidden,
            _shared(owners, config.keys), changed, read_commitments(client),
        )  # fmt: skip

    def detector(
        self, selection: Selection, for_text: bool, scorers: Mapping[str, Scorer], options: Mapping[str, Any]
    ) -> tuple[Detector | None, list[Candidate]]:
        """Return the detector for a selection, or None if no key fits, and its candidates. `scorers` are by model."""
        entries = self.narrowed(selection)
        candidates, untried = self.candidates(entries, for_text=for_text)
        if not candidates:
            if untried:
                raise DetectionError("; ".join(untried))
            return None, []
        # A hint may be wrong, so the keys that it leaves out are still ruled out before `not_watermarked`.
        chosen = set(entries)
        outside = [*(entry for entry in self.entries if entry not in chosen), *self.hidden]
        excluded, problems = self.candidates(outside, for_text=for_text)
        untried += [_UNTRIED_OUTSIDE] if set(problems) - set(untried) else []
        on_call: dict[str | None, Scorer] = {
            self.tokenizer or entry.tokenizer: scorers[entry.model]
            for entry in reversed(entries)  # a model that was served comes before one that may have been
            if entry.model in scorers
        }
        return Detector(candidates, on_call=on_call, untried=untried, excluded=excluded, **options), candidates

    def narrowed(self, selection: Selection) -> list[Served]:
        """Return the entries that fit a selection."""
        named = [
            entry
            for entry in self.entries
            if _among(entry.tenant, selection.tenants) and _among(entry.watermark.key, selection.keys)
        ]
        if not named and selection.keys:
            of_whom = " of that tenant" if selection.tenants else ""
            raise DetectionError(f"the key that was named is none of the candidates{of_whom}", "key")
        # The ledger says nothing of the time before its oldest entry, so `until` is ignored if `since` is earlier.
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
                calibrations, margin = read_calibrations(self.keys_folder, key_id), self._tie_margin(entry.tenant)
                candidates.append(
                    Candidate(entry.watermark, self.keys[key_id], tokenizer, tenants, models, calibrations, margin)
                )
        tried = {candidate.mark.key for candidate in candidates}
        changes = [
            f"{key_id}.key has changed: from {_utc(first).date()} to {_utc(last).date()} "
            "that id marked text under another value"
            for key_id, first, last in self.changed
            if key_id in tried
        ]
        return candidates, [*problems.values(), *changes]

    def _tie_margin(self, name: str) -> float | None:
        tenant = self.config.tenants.get(name) if self.config else None
        policies = tenant.policies if tenant else ()
        return min((policy.tie_margin for policy in policies if policy.unmarkable == "near_ties"), default=None)

    def history(self, key_id: str) -> KeyHistory:
        """Return what is on record about a key."""
        value, config = commitment_of(key_id, self.keys[key_id]), self.config
        if not config:
            return KeyHistory(value)
        sealed, uses = self._sealed(value), [entry for entry in self.served if entry.watermark.key == key_id]
        # A leak is of a value, under whichever ids it stands.
        leaks = (info.compromised for each, info in config.key_info.items() if self.keys.get(each) == self.keys[key_id])
        return KeyHistory(
            commitment=value,
            committed=_utc(sealed.time) if sealed else None,
            committed_after_use=bool(sealed and sealed.after_first_use),
            first_served=min((_utc(entry.first) for entry in uses), default=config.info_of(key_id).created),
            last_served=max((_utc(entry.last) for entry in uses), default=config.info_of(key_id).retired),
            retired=not any(key_id in tenant.key_ids for tenant in config.active_tenants.values()),
            compromised_since=min(filter(None, leaks), default=None),
        )

    def _sealed(self, value: str) -> Commitment | None:
        """Return a commitment if its signature is good. Whoever can write to Redis must not backdate a key."""
        with suppress(KeyError, SigningError):
            sealed = read_verified(self.commitments[value], Commitment, trusted_keys(self.keys_folder))
            return sealed if sealed.value == value else None
        return None


def _shared(owners: Iterable[tuple[str, str]], secrets: Mapping[str, int]) -> set[str]:
    """Return the ids of the keys whose value several tenants have. `owners` are pairs of a tenant and a key id."""
    tenants: dict[int | None, set[str]] = defaultdict(set)
    for tenant, key_id in owners:
        tenants[secrets.get(key_id)].add(tenant)
    return {key_id for key_id, secret in secrets.items() if len(tenants[secret]) > 1}


def _models(config: Config, served: Sequence[Served], scorers: Mapping[str, Scorer]) -> list[tuple[str, str]]:
    """Return each model that the ledger, a backend or the config knows of, with its tokenizer."""
    models = {(entry.model, entry.tokenizer) for entry in served}
    models |= {(model, scorer.tokenizer) for model, scorer in scorers.items()}
    declared = {backend.tokenizer for backend in config.settings.backends if backend.tokenizer}
    return sorted(models | {("", name) for name in declared - {name for _, name in models}}) or [("", "")]


def _unrecorded(
    marks: Iterable[tuple[str, Watermark]], models: Sequence[tuple[str, str]], served: Sequence[Served]
) -> list[Served]:
    """Return an entry for each tenant's mark under each model, unless the ledger has one."""
    recorded = {entry[:4] for entry in served}
    possible = dict.fromkeys((tenant, model, name, mark) for tenant, mark in marks for model, name in models)
    return [Served(*each, 0, math.inf) for each in possible if each not in recorded]


def _among(name: str, wanted: tuple[str, ...]) -> bool:
    """Return whether a name passes a filter. An unknown name passes any, and any name passes an empty one."""
    return not (name and wanted) or name in wanted


def _utc(time: float) -> datetime:
    return datetime.fromtimestamp(int(time), UTC)


def _tokenizer_problem(name: str) -> str | None:
    try:
        load_tokenizer(name)
    except DetectionError as error:
        return str(error)
    return None
