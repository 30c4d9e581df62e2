"""Answer a question about one text. The command, the HTTP routes and the console all come here."""

import hashlib
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Annotated, Any, Literal, NamedTuple, Self

import msgspec
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from msgspec import Meta

from dandyroll_engine.detect import Candidate, Detection, DetectionError, Detector, Hints, Sampling, Scorer
from dandyroll_engine.detect.verdict import DEFAULT_ALPHA, Grounds, check_alpha, decide
from dandyroll_gateway.attribution.catalogue import Catalogue
from dandyroll_gateway.attribution.result import Examined, PublicResult, Result, Searched, SearchedTenants, unexamined
from dandyroll_gateway.attribution.served_match import find_matches, has_fingerprints
from dandyroll_gateway.attribution.signed import signature
from dandyroll_gateway.attribution.wording import SHARED_KEY, compromise, public_reason
from dandyroll_gateway.audit.query import QueryError, parse_selection
from dandyroll_gateway.documents.files import File, read_document
from dandyroll_gateway.documents.rows import Row
from dandyroll_gateway.ledger.connection import Client
from dandyroll_gateway.ledger.selection import Selection

Audience = Literal["auditor", "caller", "outsider"]
"""An auditor gets the whole result. A tenant's caller gets the verdict, and an outsider also the key's history."""

_NARROWING = ("tenant", "model", "key", "since", "until")
_NO_KEYS = "no key was served for this tenant, model and time, so none was tried"
_UNTRIED_OUTSIDE = "a key outside this search could not be tried; the operator's search of all keys names it"


class Question(msgspec.Struct, kw_only=True):
    """One text to examine and what is known of it: a row of a file, or the body of a request."""

    text: str | None = None
    token_ids: list[int] | None = None
    id: str | int | None = None
    key: str | None = None
    tenant: str | None = None
    model: str | None = None
    since: str | None = None
    until: str | None = None
    prompt: str | list[int | dict[str, Any]] | None = None
    temperature: Annotated[float, Meta(ge=0, le=100)] | None = None
    top_p: Annotated[float, Meta(gt=0, le=1)] | None = None
    top_k: Annotated[int, Meta(ge=-1, le=2**32)] | None = None
    min_p: Annotated[float, Meta(ge=0, le=1)] | None = None

    @property
    def content(self) -> str | list[int]:
        """The token ids if there are any, since they are what the model really wrote, or else the text."""
        content = self.text if self.token_ids is None else self.token_ids
        if content is None:
            raise DetectionError("expected `text` or `token_ids`")
        return content

    @property
    def hints(self) -> Hints:
        if self.temperature is None:
            return Hints(self.prompt)
        temperature = self.temperature and max(self.temperature, 0.01)  # as vLLM does
        return Hints(self.prompt, Sampling(temperature, self.top_p or 1, max(self.top_k or 0, 0), self.min_p or 0))

    @property
    def sha256(self) -> str:
        """The hash of the text in UTF-8, exactly as given, or of the ids as a JSON array without spaces."""
        content = self.content
        data = content.encode() if isinstance(content, str) else msgspec.json.encode(content)
        return hashlib.sha256(data).hexdigest()

    def with_defaults(self, defaults: Mapping[str, Any]) -> Self:
        missing = {name: value for name, value in defaults.items() if getattr(self, name) is None}
        return msgspec.structs.replace(self, **missing)


def question_of(row: Row) -> Question:
    """Return a row's text and hints, or raise DetectionError with what is wrong with it."""
    if row.error:
        raise DetectionError(row.error)
    try:
        return msgspec.convert(row.hints | {"text": row.text}, Question, strict=False)
    except msgspec.ValidationError as error:
        raise DetectionError(str(error)) from None


class Scope(NamedTuple):
    """What is prepared once for all questions that narrow the search alike."""

    selection: Selection
    detector: Detector | None
    """None if no key fits."""
    searched: Searched
    narrowed_by: tuple[str, ...]
    fingerprinted: list[str]
    """The tenants that have fingerprints, whether or not they still store new ones."""


@dataclass
class Search:
    """Examines texts against the marks of a catalogue."""

    catalogue: Catalogue
    options: dict[str, Any]
    """Keyword arguments for `Detector`."""
    client: Client = None
    """The ledger, for served match. Without it there is none."""
    scorers: Mapping[str, Scorer] = field(default_factory=dict)
    """The fallback scorers, by model."""
    signing_key: Ed25519PrivateKey | None = None
    """If set, every result is signed."""
    audience: Audience = "auditor"
    _scopes: dict[object, Scope] = field(default_factory=dict)

    def examine_row(self, row: Row, defaults: Mapping[str, Any], screen: bool = False) -> Examined:
        """Examine a row, whose own hints override the `defaults`. What is wrong with it comes back as a Failure."""
        try:
            return self.examine(question_of(row).with_defaults(defaults), row.file, row, screen)
        except DetectionError as error:
            return unexamined(error, row.source)

    def examine(
        self, question: Question, file: File | None = None, row: Row | None = None, screen: bool = False
    ) -> Examined:
        """Examine the question's text, or the `file` in its place. Raises DetectionError on bad input.

        With `screen`, a text gets the full tests and served match only if a quick test passes it on.
        """
        form, unread = (row.format, row.unread) if row else ("text", ())
        if file:
            text, form, unread = read_document(*file)
            question = msgspec.structs.replace(question, text=text, token_ids=None)
        scope, content = self.scope(question), question.content
        detector = scope.detector
        screened = detector.screen(content) if detector and screen and not (file or unread) else None
        detection = screened or (
            detector.detect(content, question.hints, unread) if detector else self._no_keys(unread)
        )
        result = self.result_of(detection, scope)
        result.source, result.id, result.format = row.source if row else None, question.id, form
        if isinstance(content, str) and (spans := result.spans):
            result.sure_share = _share(((span.start, span.end) for span in spans), content)
            result.passage_share = _share(((span.outer_start, span.outer_end) for span in spans), content)
        if scope.fingerprinted and not screened:
            result.served, unmatched = find_matches(
                self.client, self.catalogue, scope.fingerprinted, content, scope.selection
            )
            result.untested = list(dict.fromkeys([*result.untested, *unmatched]))
        if file and form != "text" and (result.spans or result.served):
            result.text = question.text  # places mean nothing in the file's own bytes
        return Examined(self.for_audience(result, scope, unread, file or question), question.text)

    def examine_group(
        self, question: Question, contents: Mapping[str, str | list[int]], name: str, unread: Sequence[str] = ()
    ) -> Examined:
        """Examine texts together, with the question's hints. A signature is for their JSON array, without spaces."""
        has_text = any(isinstance(content, str) for content in contents.values())
        scope = self.scope(msgspec.structs.replace(question, text="", token_ids=None if has_text else []))
        detector = scope.detector
        detection = detector.detect_group(contents, question.hints, unread) if detector else self._no_keys(unread)
        result = self.result_of(detection, scope)
        result.source, result.group, result.id = name, name, question.id
        subject = File(name, msgspec.json.encode(list(contents.values())) if self.signing_key else b"")
        return Examined(self.for_audience(result, scope, unread, subject), None)

    def result_of(self, detection: Detection, scope: Scope) -> Result:
        """Add what was searched, and what is on record about the key that was found."""
        result = Result(**msgspec.structs.asdict(detection), searched=scope.searched)
        if result.key:
            result.key_history = self.catalogue.history(result.key)
            if result.key in self.catalogue.shared:
                result.shared_key, result.tenants, result.reason = True, (), f"{result.reason} {SHARED_KEY}"
            found = {result.key, *(span.key for span in result.spans)}
            if leaks := [since for key in found if (since := self.catalogue.history(key).compromised_since)]:
                result.reason += f" {compromise(min(leaks))}"
        elif result.verdict == "not_watermarked" and scope.narrowed_by:
            result.reason += (
                f" The search was narrowed by {' and '.join(scope.narrowed_by)}; other keys got only the plain test."
            )
        return result

    def for_audience(
        self, result: Result, scope: Scope, unread: Sequence[str], subject: File | Question
    ) -> Result | PublicResult:
        """Cut a result down to what its reader may know, and sign it if that was asked for."""
        answer: Result | PublicResult = result
        if self.audience != "auditor":
            answer = PublicResult(
                verdict=result.verdict,
                reason=public_reason(result),
                searched=SearchedTenants(scope.searched.tenants if len(scope.searched.tenants) == 1 else ()),
                id=result.id,
                key_history=result.key_history if self.audience == "outsider" else None,
            )
        elif self.signing_key:
            _drop_other_tenants(result, scope, unread)
        if self.signing_key:
            answer.signed = signature(answer, subject.sha256, self.signing_key)
        return answer

    def selection(self, question: Question) -> Selection:
        """Parse the hints that narrow the search."""
        if question.tenant and self.catalogue.tenants and question.tenant not in self.catalogue.tenants:
            raise DetectionError("tenant: there is no such tenant", "tenant")
        tenants, models, keys = ([name] if name else [] for name in (question.tenant, question.model, question.key))
        try:
            return parse_selection(tenants, models, keys, (), question.since or None, question.until or None)
        except QueryError as error:
            raise DetectionError(f"{error.parameter}: {error}", error.parameter) from None

    def scope(self, question: Question) -> Scope:
        for_text = isinstance(question.content, str)
        name = question.tenant, question.model, question.key, question.since, question.until, for_text
        if name not in self._scopes:
            self._scopes[name] = self._prepare(question, for_text)
        return self._scopes[name]

    def _prepare(self, question: Question, for_text: bool) -> Scope:
        catalogue, selection = self.catalogue, self.selection(question)
        entries = catalogue.narrowed(selection)
        candidates, untried = catalogue.candidates(entries, for_text=for_text)
        if untried and not candidates:
            raise DetectionError("; ".join(untried))
        detector = None
        if candidates:
            # A hint may be wrong, so the keys that it leaves out are still ruled out before a denial.
            chosen = set(entries)
            outside = [*(entry for entry in catalogue.entries if entry not in chosen), *catalogue.hidden]
            excluded, problems = catalogue.candidates(outside, for_text=for_text)
            untried += [_UNTRIED_OUTSIDE] if set(problems) - set(untried) else []
            on_call: dict[str | None, Scorer] = {
                catalogue.tokenizer or entry.tokenizer: self.scorers[entry.model]
                for entry in reversed(entries)  # a model that was served comes before one that may have been
                if entry.model in self.scorers
            }
            detector = Detector(candidates, on_call=on_call, untried=untried, excluded=excluded, **self.options)
        tenants = selection.tenants or catalogue.tenants
        return Scope(
            selection,
            detector,
            _searched(tenants, selection, candidates),
            tuple(name for name in _NARROWING if getattr(question, name)),
            [tenant for tenant in tenants if self.client and has_fingerprints(self.client, tenant)],
        )

    def _no_keys(self, unread: Sequence[str]) -> Detection:
        alpha = check_alpha(self.options.get("alpha", DEFAULT_ALPHA))
        decision = decide(1, alpha, lambda: Grounds(tuple(unread), None, (_NO_KEYS,), _NO_KEYS))
        return Detection(decision.verdict, decision.reason, alpha, decision.doubt, untested=[*unread, _NO_KEYS])


def _searched(tenants: tuple[str, ...], selection: Selection, candidates: list[Candidate]) -> Searched:
    since, until = (
        f"{datetime.fromtimestamp(time, UTC):%Y-%m-%dT%H:%M:%SZ}" if 0 < time < math.inf else None
        for time in (selection.since, selection.until)
    )
    return Searched(
        tenants,
        tuple(sorted({candidate.mark.key for candidate in candidates})),
        tuple(sorted({candidate.mark.scheme for candidate in candidates})),
        tuple(sorted({candidate.tokenizer for candidate in candidates if candidate.tokenizer})),
        next(iter(selection.models), None),
        since,
        until,
    )


def _drop_other_tenants(result: Result, scope: Scope, unread: Sequence[str]) -> None:
    """Make a result fit to be passed on: it names only the tenant that was found, or the only one that was searched.

    The names of keys, tokenizers and models can give a tenant away too.
    """
    searched, candidates = result.searched, scope.detector.candidates if scope.detector else []
    tenants = result.tenants or (searched.tenants if len(searched.tenants) == 1 else ())
    found = {result.key, *(span.key for span in result.spans)}
    own = [each for each in candidates if each.mark.key in found or (tenants and each.tenants == tenants)]
    keys = tuple(sorted({each.mark.key for each in own}))
    result.searched = msgspec.structs.replace(
        searched,
        tenants=tenants,
        keys=keys,
        tokenizers=tuple(sorted({each.tokenizer for each in own if each.tokenizer})),
        keys_not_named=len(searched.keys) - len(keys),
    )
    result.served = [match for match in result.served if not result.tenants or match.tenant in tenants]
    if len(searched.tenants) > 1:
        result.untested = [*unread, *["a key could not be ruled out"] * (len(result.untested) > len(unread))]


def _share(stretches: Iterable[tuple[int | None, int | None]], text: str) -> float:
    """The share of a text's characters that these stretches cover."""
    covered = reached = 0
    for start, end in sorted((start or 0, end or 0) for start, end in stretches):
        covered += max(0, end - max(start, reached))
        reached = max(reached, end)
    return round(covered / len(text), 4)
