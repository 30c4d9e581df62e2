"""Answer questions from a catalogue. The command and the HTTP route both come here."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import msgspec

from dandyroll_engine.detect import Detection, DetectionError, Detector
from dandyroll_engine.detect.tokens import Tokens
from dandyroll_gateway.audit.query import QueryError, parse_selection
from dandyroll_gateway.detection.catalogue import Catalogue, tokenizer_problem
from dandyroll_gateway.detection.question import Question
from dandyroll_gateway.detection.served_match import MOST_MATCHES, Match, find_matches
from dandyroll_gateway.ledger import fingerprints
from dandyroll_gateway.ledger.connection import Client
from dandyroll_gateway.ledger.reader import Selection


@dataclass
class Search:
    catalogue: Catalogue
    options: dict[str, Any]
    """For `Detector`."""
    client: Client = None
    tenants: dict[str, bool] = field(default_factory=dict)
    """Those of the config, and whether each has turned served match on."""
    _tokenizer_problem: Callable[[str], str | None] = field(default_factory=lambda: cache(tokenizer_problem))
    _detectors: dict[object, tuple[Selection, Detector | None, list[str]]] = field(default_factory=dict)

    def answer(self, question: Question) -> dict[str, Any]:
        """The detection, with what could not be tried (`untested`) and the served matches (`served`)."""
        content = question.content
        selection, detector, untested = self._detector(question)
        if detector:
            result = detector.detect(content, question.hints)
        else:
            reason = "No watermark was served for this tenant, model and time, so there is none to look for."
            alpha = self.options.get("alpha", 0.01)
            result = Detection("uncertain", 1, None, None, 0, 0, reason, alpha, "text", 1, 0, 0, 1, False, [])
        if untested and result.verdict == "not_watermarked":
            result.verdict, result.reason = "uncertain", "No mark was found, but some candidates could not be tried."
        found = list(self._matches(content, selection))
        matches = sorted(
            (each for each in found if isinstance(each, Match)), key=lambda each: (-each.tokens, each.time)
        )
        untested = list(dict.fromkeys([*untested, *(each for each in found if isinstance(each, str))]))
        answer: dict[str, Any] = msgspec.to_builtins(result)
        answer["untested"], answer["served"] = untested, msgspec.to_builtins(matches[:MOST_MATCHES])
        return answer if question.id is None else {"id": question.id} | answer

    def _detector(self, question: Question) -> tuple[Selection, Detector | None, list[str]]:
        for_text = question.token_ids is None
        scope = question.tenant, question.model, question.key, question.since, question.until, for_text
        if scope not in self._detectors:
            selection = self.selection(question)
            candidates, untested = self.catalogue.candidates(selection, for_text=for_text)
            if untested and not candidates:
                raise DetectionError("; ".join(untested))
            self._detectors[scope] = selection, Detector(candidates, **self.options) if candidates else None, untested
        return self._detectors[scope]

    def selection(self, question: Question) -> Selection:
        known = {*self.tenants, *(entry.tenant for entry in self.catalogue.served)}
        if question.tenant and self.tenants and question.tenant not in known:
            raise DetectionError("tenant: there is no such tenant")
        tenants, models, keys = ([name] if name else [] for name in (question.tenant, question.model, question.key))
        try:
            return parse_selection(tenants, models, keys, (), question.since or None, question.until or None)
        except QueryError as error:
            raise DetectionError(f"{error.parameter}: {error}") from None

    def _matches(self, content: str | Sequence[int], selection: Selection) -> Iterator[Match | str]:
        """And why any fingerprints could not be tried."""
        tokenized: dict[str, Tokens] = {}
        for tenant in filter(self.tenants.get, selection.tenants or self.tenants):
            in_use = fingerprints.in_use(self.client, tenant)
            # Token ids are the same under every tokenizer.
            kinds = {(key, (self.catalogue.tokenizer or name) * isinstance(content, str)) for key, name in in_use}
            for key, tokenizer in kinds:
                if key not in self.catalogue.keys:
                    yield f"served match needs {key}.key, which is not there"
                elif problem := tokenizer and self._tokenizer_problem(tokenizer):
                    yield problem
                else:
                    tokens = tokenized.get(tokenizer) or tokenized.setdefault(tokenizer, Tokens(content, tokenizer))
                    secret = self.catalogue.keys[key]
                    yield from find_matches(self.client, tenant, secret, tokens, selection.since, selection.until)
