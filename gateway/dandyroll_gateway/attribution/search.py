"""Answer a question about a text or a group. The command, the routes, the console and the Python API all come here."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Annotated, Any, Literal, NamedTuple

import msgspec
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from msgspec import Meta
from msgspec.structs import asdict, replace

from dandyroll_engine.detect import Candidate, Detection, DetectionError, Detector, Hints, Sampling, Scorer
from dandyroll_engine.detect.verdict import DEFAULT_ALPHA, Grounds, check_alpha, decide
from dandyroll_gateway.attribution.catalogue import Catalogue
from dandyroll_gateway.attribution.evidence import Subject, signature
from dandyroll_gateway.attribution.result import Examined, Failure, PublicResult, Result, Searched, SearchedTenants
from dandyroll_gateway.attribution.served_match import find_matches, has_fingerprints
from dandyroll_gateway.attribution.wording import COMPROMISED, SHARED_KEY, public_reason
from dandyroll_gateway.audit.query import QueryError, parse_filters
from dandyroll_gateway.documents.files import read_document
from dandyroll_gateway.documents.rows import Row
from dandyroll_gateway.ledger.records.selection import Selection
from dandyroll_gateway.ledger.storage.connection import Client

Audience = Literal["auditor", "caller", "outsider"]
"""An auditor gets the whole result. A tenant's caller gets the verdict, and an outsider also the key's history."""

_NARROWING = ("tenant", "model", "key", "since", "until")
_NO_KEYS = "no key was served for this tenant, model and time, so none was tried"

_MOST_SCOPES = 256
"""Each row of a corpus may bring dates of its own, so only this many prepared searches are kept."""


class Question(msgspec.Struct, kw_only=True, frozen=True):
    """One text to examine and what is known of it, from a row of a file or the body of a request."""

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
        """What the detector may use: the prompt, and the sampling if the temperature is known."""
        if self.temperature is None:
            return Hints(self.prompt)
        temperature = self.temperature and max(self.temperature, 0.01)  # as vLLM does
        return Hints(self.prompt, Sampling(temperature, self.top_p or 1, max(self.top_k or 0, 0), self.min_p or 0))


def question_of(row: Row) -> Question:
    """Return a row's text and hints, or raise DetectionError with what is wrong with it."""
    if row.error:
        raise DetectionError(row.error)
    try:
        return msgspec.convert(row.hints | {"text": row.text}, Question, strict=False)
    except msgspec.ValidationError as error:
        raise DetectionError(str(error)) from None


class TextGroup(NamedTuple):
    """Texts that get one verdict. Its `source` is its name, and `contents` has each text under its own source."""

    source: str
    contents: dict[str, str | list[int]]
    unread: Sequence[str] = ()


class Scope(NamedTuple):
    """The detector and the tenants for one combination of tenant, model, key and time hints."""

    selection: Selection
    detector: Detector | None
    """None if no key fits."""
    searched: Searched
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
    defaults: Question = field(default_factory=Question)
    """Stands in for the fields that a row lacks. A group has only these hints, since its rows may disagree."""
    signing_key: Ed25519PrivateKey | None = None
    """If set, every result is signed."""
    audience: Audience = "auditor"

    def __post_init__(self) -> None:
        self._scopes: dict[object, Scope] = {}
        self._given = [name for name in Question.__struct_fields__ if getattr(self.defaults, name) is not None]
        self.selection(self.defaults)  # a bad default is refused once, not for each row

    def examine_item(self, item: Row | TextGroup, screen: bool = False) -> Examined:
        """Examine one of many rows or groups. What is wrong with it comes back as a Failure."""
        try:
            return self.examine(item, screen) if isinstance(item, Row) else self.examine_group(item)
        except DetectionError as error:
            return Examined(Failure(source=item.source, error=str(error)), None)

    def examine(self, row: Row, screen: bool = False) -> Examined:
        """Read a row, choose its keys, detect, and answer. Raises DetectionError on bad input.

        With `screen`, a text gets the full tests and served match only if a quick test passes it on.
        """
        question, file_format, unread = question_of(row), row.format, row.unread
        missing = {name: getattr(self.defaults, name) for name in self._given if getattr(question, name) is None}
        question = replace(question, **missing)
        if row.file:
            text, file_format, unread = read_document(*row.file)
            question = replace(question, text=text, token_ids=None)

        content = question.content
        scope = self._scope(question, for_text=isinstance(content, str))
        if detector := scope.detector:
            screened = detector.screen(content) if screen and not (row.file or unread) else None
            detection = screened or detector.detect(content, question.hints, unread)
        else:
            detection = self._nothing_tried(unread)

        result = self._result(detection, question, scope, source=row.source or None, format=file_format)
        if isinstance(content, str) and result.spans:
            kinds = result.highlight(content)
            result.sure_share = round(kinds.count(b"s") / len(content), 4)
            result.passage_share = round((kinds.count(b"s") + kinds.count(b"e")) / len(content), 4)
        if scope.fingerprinted and result.doubt != "screened":
            tenants = scope.fingerprinted
            result.served, problems = find_matches(self.client, self.catalogue, tenants, content, scope.selection)
            result.untested = list(dict.fromkeys([*result.untested, *problems]))
        if row.file and file_format != "text" and (result.spans or result.served):
            result.text = question.text  # the offsets are into the extracted text, so the reader needs it
        return Examined(self._answer(result, scope, unread, row.file.data if row.file else content), question.text)

    def examine_group(self, group: TextGroup) -> Examined:
        """Examine texts together, for one verdict. Raises DetectionError on bad input."""
        (name, contents, unread), question = group, self.defaults
        scope = self._scope(question, for_text=any(isinstance(content, str) for content in contents.values()))
        detector = scope.detector
        detection = detector.detect_group(contents, question.hints, unread) if detector else self._nothing_tried(unread)
        result = self._result(detection, question, scope, source=name, group=name)
        return Examined(self._answer(result, scope, unread, list(contents.values())), None)

    def selection(self, question: Question) -> Selection:
        """Parse the hints that narrow the search."""
        if question.tenant and self.catalogue.tenants and question.tenant not in self.catalogue.tenants:
            raise DetectionError("tenant: there is no such tenant", "tenant")
        try:
            return parse_filters({name: getattr(question, name) or None for name in _NARROWING})
        except QueryError as error:
            raise DetectionError(f"{error.parameter}: {error.problem}", error.parameter) from None

    def _scope(self, question: Question, for_text: bool) -> Scope:
        """Return the keys and tenants that fit a question's hints. Each set of hints is prepared once."""
        name = question.tenant, question.model, question.key, question.since, question.until, for_text
        if name not in self._scopes:
            if len(self._scopes) >= _MOST_SCOPES:
                self._scopes.clear()
            selection = self.selection(question)
            detector, candidates = self.catalogue.detector(selection, for_text, self.scorers, self.options)
            tenants = selection.tenants or self.catalogue.tenants
            fingerprinted = [tenant for tenant in tenants if self.client and has_fingerprints(self.client, tenant)]
            self._scopes[name] = Scope(selection, detector, _searched(tenants, selection, candidates), fingerprinted)
        return self._scopes[name]

    def _nothing_tried(self, unread: Sequence[str]) -> Detection:
        alpha = check_alpha(self.options.get("alpha", DEFAULT_ALPHA))
        return decide(1, alpha, lambda: Grounds(tuple(unread), None, (_NO_KEYS,), _NO_KEYS))

    def _result(self, detection: Detection, question: Question, scope: Scope, **fields: Any) -> Result:
        """Add to a detection what was searched, and what is on record about the key that was found."""
        result = Result(**asdict(detection), id=question.id, searched=scope.searched, **fields)
        if result.key:
            result.key_history = self.catalogue.history(result.key)
            if result.key in self.catalogue.shared:
                result.shared_key, result.tenants, result.reason = True, (), f"{result.reason} {SHARED_KEY}"
            leaks = (self.catalogue.history(key).compromised_since for key in result.keys_found)
            if since := min(filter(None, leaks), default=None):
                result.reason += f" {COMPROMISED.format(since)}"
        elif result.verdict == "not_watermarked" and (hints := [key for key in _NARROWING if getattr(question, key)]):
            result.reason += f" The search was narrowed by {' and '.join(hints)}; other keys got only the plain test."
        return result

    def _answer(self, result: Result, scope: Scope, unread: Sequence[str], subject: Subject) -> Result | PublicResult:
        """Cut a result down to what its reader may know, and sign it if that was asked for."""
        answer: Result | PublicResult = result
        if self.audience != "auditor":
            answer = PublicResult(
                verdict=result.verdict,
                reason=public_reason(result),
                searched=SearchedTenants(scope.searched.sole_tenant),
                id=result.id,
                key_history=result.key_history if self.audience == "outsider" else None,
            )
        elif self.signing_key:
            _drop_other_tenants(result, scope.detector.candidates if scope.detector else [], unread)
        if self.signing_key:
            answer.signed = signature(answer, subject, self.signing_key)
        return answer


def _searched(tenants: tuple[str, ...], selection: Selection, candidates: list[Candidate]) -> Searched:
    since, until = (
        f"{datetime.fromtimestamp(time, UTC):%Y-%m-%dT%H:%M:%SZ}" if 0 < time < math.inf else None
        for time in (selection.since, selection.until)
    )
    keys, schemes = _distinct(each.mark.key for each in candidates), _distinct(each.mark.scheme for each in candidates)
    tokenizers = _distinct(each.tokenizer for each in candidates)
    return Searched(tenants, keys, schemes, tokenizers, next(iter(selection.models), None), since, until)


def _distinct(names: Iterable[str | None]) -> tuple[str, ...]:
    return tuple(sorted(set(filter(None, names))))


def _drop_other_tenants(result: Result, candidates: list[Candidate], unread: Sequence[str]) -> None:
    """Make a result fit to be passed on: it names only the tenant that was found, or the only one that was searched.

    The names of keys, tokenizers and models can give a tenant away too.
    """
    searched, found = result.searched, result.keys_found
    tenants = result.tenants or searched.sole_tenant
    own = [each for each in candidates if each.mark.key in found or (tenants and each.tenants == tenants)]
    keys, tokenizers = _distinct(each.mark.key for each in own), _distinct(each.tokenizer for each in own)
    not_named = len(searched.keys) - len(keys)
    result.searched = replace(searched, tenants=tenants, keys=keys, tokenizers=tokenizers, keys_not_named=not_named)
    result.served = [match for match in result.served if not result.tenants or match.tenant in tenants]
    if len(searched.tenants) > 1:
        about_keys = ["a key could not be ruled out"] if len(result.untested) > len(unread) else []
        result.untested = [*unread, *about_keys]
