"""Answer questions from a catalogue. The command and the HTTP route both come here."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any, NamedTuple

import msgspec

from dandyroll_engine.detect import Candidate, Detection, DetectionError, Detector, Scorer
from dandyroll_engine.detect.verdict import DEFAULT_ALPHA
from dandyroll_gateway.attribution.catalogue import Catalogue
from dandyroll_gateway.attribution.documents import File, read_document
from dandyroll_gateway.attribution.question import Question
from dandyroll_gateway.attribution.served_match import find_matches
from dandyroll_gateway.audit.query import QueryError, parse_selection
from dandyroll_gateway.ledger.connection import Client
from dandyroll_gateway.ledger.reader import Selection

Answer = dict[str, Any]
"""A detection and what goes with it, as its JSON has it."""

_SHARED = " Several tenants have this key, so the text is credited to none of them."


class Examined(NamedTuple):
    answer: Answer
    text: str | None
    """What its spans point into."""


def unexamined(error: Exception) -> Examined:
    return Examined({"verdict": None, "error": str(error)}, None)


class _Scope(NamedTuple):
    """What is prepared once for all questions that narrow the search alike."""

    selection: Selection
    detector: Detector | None
    untested: list[str]
    searched: dict[str, Any]


@dataclass
class Search:
    catalogue: Catalogue
    options: dict[str, Any]
    """For `Detector`."""
    client: Client = None
    tenants: dict[str, bool] = field(default_factory=dict)
    """Those of the config, and whether each has turned served match on."""
    scorers: Mapping[str, Scorer] = field(default_factory=dict)
    """By model: the backends that may be called on to re-score."""
    _scopes: dict[object, _Scope] = field(default_factory=dict)

    def examine(self, question: Question, file: File | None = None) -> Examined:
        """A `file` takes the place of the question's own text."""
        if not file:
            return Examined(self._answer(question, ()) | {"format": "text"}, question.text)
        text, form, unread = read_document(*file)
        answer = self._answer(msgspec.structs.replace(question, text=text, token_ids=None), unread) | {"format": form}
        if form != "text" and (answer["spans"] or answer["served"]):
            answer["text"] = text  # places mean nothing in the file's own bytes
        return Examined(answer, text)

    def _answer(self, question: Question, unread: tuple[str, ...]) -> Answer:
        """The detection, with what was `searched`, what could not be (`untested`) and the `served` matches."""
        selection, detector, untested, searched = self._scope(question)
        untested = [*untested, *unread]
        if detector:
            result = detector.detect(question.content, question.hints)
        else:
            reason = "No watermark was served for this tenant, model and time, so there is none to look for."
            alpha = self.options.get("alpha", DEFAULT_ALPHA)
            result = Detection("uncertain", reason, alpha)
        if result.verdict == "not_watermarked":
            if untested := [*untested, *self._under_unowned_keys(question)]:
                result.missable_tokens = None
                result.verdict, result.reason = (
                    "uncertain",
                    "No mark was found, but not everything could be tried.",
                )
            elif narrowed_by := [
                name for name in ("tenant", "model", "key", "since", "until") if getattr(question, name)
            ]:
                result.reason += f" Only some keys were tried: the search was narrowed by {' and '.join(narrowed_by)}."
        if shared := result.key in self.catalogue.sharers:
            result.tenants, result.reason = (), result.reason + _SHARED

        matching = list(filter(self.tenants.get, selection.tenants or self.tenants))
        matches, unmatched = find_matches(self.client, self.catalogue, matching, question.content, selection)
        answer: Answer = msgspec.to_builtins(result)
        answer |= {"shared_key": shared, "searched": searched, "served": msgspec.to_builtins(matches)}
        answer["untested"] = list(dict.fromkeys([*untested, *unmatched]))
        return answer if question.id is None else {"id": question.id} | answer

    def selection(self, question: Question) -> Selection:
        known = {*self.tenants, *(entry.tenant for entry in self.catalogue.entries)}
        if question.tenant and self.tenants and question.tenant not in known:
            raise DetectionError("tenant: there is no such tenant")
        tenants, models, keys = ([name] if name else [] for name in (question.tenant, question.model, question.key))
        try:
            return parse_selection(tenants, models, keys, (), question.since or None, question.until or None)
        except QueryError as error:
            raise DetectionError(f"{error.parameter}: {error}") from None

    def _scope(self, question: Question) -> _Scope:
        for_text = isinstance(question.content, str)
        name = question.tenant, question.model, question.key, question.since, question.until, for_text
        if name not in self._scopes:
            selection = self.selection(question)
            entries = self.catalogue.narrowed(selection)
            candidates, untested = self.catalogue.candidates(entries, for_text=for_text)
            if untested and not candidates:
                raise DetectionError("; ".join(untested))
            on_call: dict[str | None, Scorer] = {
                self.catalogue.tokenizer or entry.tokenizer: self.scorers[entry.model]
                for entry in reversed(entries)  # a model that was served comes before one that may have been
                if entry.model in self.scorers
            }
            detector = Detector(candidates, on_call=on_call, **self.options) if candidates else None
            self._scopes[name] = _Scope(selection, detector, untested, self._searched(selection, candidates))
        return self._scopes[name]

    def _searched(self, selection: Selection, candidates: list[Candidate]) -> dict[str, Any]:
        since, until = (
            f"{datetime.fromtimestamp(time, UTC):%Y-%m-%dT%H:%M:%SZ}" if 0 < time < math.inf else None
            for time in (selection.since, selection.until)
        )
        return {
            "tenants": list(selection.tenants or self.tenants),
            "keys": sorted({candidate.mark.key for candidate in candidates}),
            "schemes": sorted({candidate.mark.scheme for candidate in candidates}),
            "tokenizers": sorted({candidate.tokenizer for candidate in candidates if candidate.tokenizer}),
            "model": next(iter(selection.models), None),
            "since": since,
            "until": until,
        }

    def _under_unowned_keys(self, question: Question) -> list[str]:
        candidates, _ = self.catalogue.candidates(self.catalogue.unowned, for_text=isinstance(question.content, str))
        if candidates and not question.key and Detector(candidates).detect(question.content).key:
            return ["a key whose tenant is not known, which only the operator can test"]
        return []
