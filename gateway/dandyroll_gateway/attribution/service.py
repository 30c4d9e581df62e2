"""A detection asked for over HTTP. It runs in a worker process, and keeps and logs nothing."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import NamedTuple

import msgspec

from dandyroll_engine.detect import DetectionError, Scorer
from dandyroll_gateway.attribution.catalogue import Catalogue
from dandyroll_gateway.attribution.result import Answer, as_json
from dandyroll_gateway.attribution.search import Audience, Question, Search, TextGroup
from dandyroll_gateway.backends.scorer import BackendScorer, ScorerError, scorers_of
from dandyroll_gateway.documents import UnreadableError
from dandyroll_gateway.documents.files import File
from dandyroll_gateway.documents.rows import Row, has_rows
from dandyroll_gateway.ledger.signing import PRIVATE_FILE, SigningError, read_signing_key
from dandyroll_gateway.ledger.storage.connection import FAILURES, connect
from dandyroll_gateway.wire.errors import ApiError
from dandyroll_policies.config import Config

MAX_BODY_BYTES, MAX_FILE_BODY_BYTES, MAX_PUBLIC_BYTES = 2_000_000, 20_000_000, 1_000_000
MAX_SCORED_BODY_BYTES = 100_000
"""Re-scoring takes time from a backend that is also generating."""

_MODELS_SECONDS = 15

_PUBLIC_FIELDS = ("text", "token_ids", "file", "file_name", "id", "sign")
"""Any other field would let someone who gets only verdicts close in on the p-value."""


class Asker(NamedTuple):
    """Who asks, with all that a worker process needs to answer them."""

    config: Config
    redis_url: str
    tenants: tuple[str, ...] | None
    """The tenants whose keys they may know of. None stands for all, removed ones too."""
    audience: Audience

    @property
    def can_sign(self) -> bool:
        return (self.config.folder / "keys" / PRIVATE_FILE).exists()

    def may_use(self, model: str) -> bool:
        return any(self.config.tenants[name].allows(model) for name in self.tenants or self.config.tenants)


class DetectionBody(Question, kw_only=True, frozen=True, forbid_unknown_fields=True):
    """The body of a request for a detection."""

    alpha: float | None = None
    spans: bool | None = None
    min_entropy: float | None = None
    scorer: str | bool | None = None
    """A model that must re-score the text, or false for none."""
    texts: list[str] | None = None
    """A group, which gets one verdict."""
    file: bytes | None = None
    file_name: str | None = None
    sign: bool = False


ledger_client = lru_cache(maxsize=2)(connect)
_known_scorers: dict[object, dict[str, BackendScorer]] = {}


def invalid(message: str, param: str | None) -> ApiError:
    return ApiError(400, "invalid_detection", message, param=param)


def parse(data: bytes) -> DetectionBody:
    """Read a request's body, or raise ApiError."""
    too_large = ApiError(413, "text_too_large", f"The limit for a text is {MAX_BODY_BYTES:,} bytes.")
    if len(data) > MAX_BODY_BYTES and b'"file"' not in data:
        raise too_large
    try:
        body = msgspec.json.decode(data.decode("utf-8-sig"), type=DetectionBody)
    except UnicodeDecodeError:
        raise ApiError(400, "invalid_json", "the body is not UTF-8") from None
    except (msgspec.DecodeError, RecursionError) as error:
        raise ApiError(400, "invalid_json", str(error)[:200]) from None
    if [body.text, body.token_ids, body.texts, body.file].count(None) != 3:
        raise invalid("expected one of `text`, `token_ids`, `texts` and `file`", "text")
    if has_rows(body.file_name or ""):
        raise invalid("JSON Lines holds many texts; send a row at a time", "file")
    if len(data) - len(body.file or b"") * 4 // 3 > MAX_BODY_BYTES:
        raise too_large
    return body


def respond(asker: Asker, data: bytes) -> tuple[int, str | None, bytes]:
    """Answer a request's body. Returns the status, the verdict and the JSON to send."""
    try:
        found = answer(asker, parse(data))
    except ApiError as error:
        return error.status, None, error.body
    return 200, found.verdict, as_json(found)


def answer(asker: Asker, body: DetectionBody) -> Answer:
    """Examine the body's text, group or file. It raises only ApiError."""
    with searching(asker, body) as search:
        if body.texts is None:
            file = None if body.file is None else File(body.file_name or "", body.file)
            return search.examine(Row(source="", file=file)).answer  # the body's text and hints are its `defaults`
        if isinstance(body.scorer, str):
            raise invalid("a group is tested from its texts alone, without a scorer", "scorer")
        return search.examine_group(TextGroup("all", {str(at): text for at, text in enumerate(body.texts)})).answer


@contextmanager
def searching(asker: Asker, body: DetectionBody) -> Iterator[Search]:
    """Set up the search that this asker may make, with the body as its defaults. Errors become ApiErrors."""
    config, is_auditor = asker.config, asker.audience == "auditor"
    given = {name: value for name, value in msgspec.structs.asdict(body).items() if value is not None}
    if not is_auditor and (refused := [name for name in given if name not in _PUBLIC_FIELDS]):
        raise ApiError(403, "auditor_key_required", f"{refused[0]} needs an auditor's token", param=refused[0])
    if asker.tenants is not None and body.tenant not in (None, *asker.tenants):
        raise ApiError(403, "other_tenant", "an auditor's token tests only its own tenant's keys", param="tenant")
    options = {name: given[name] for name in given.keys() & {"alpha", "spans", "min_entropy"}}
    signs = body.sign or (asker.audience == "outsider" and asker.can_sign)
    try:
        client, scorers = ledger_client(asker.redis_url, timeout=5), _scorers(config)
        if isinstance(body.scorer, str):
            options["scorer"] = _named_scorer(asker, body.scorer, body)
        catalogue = Catalogue.of_config(config, client, scorers, tenants=asker.tenants)
        on_call = {model: each for model, each in scorers.items() if body.scorer is not False and asker.may_use(model)}
        signing_key = read_signing_key(catalogue.keys_folder) if signs else None
        yield Search(catalogue, options, client if is_auditor else None, on_call, body, signing_key, asker.audience)
    except ScorerError as error:
        raise ApiError(502, "scorer_failed", str(error)) from None
    except DetectionError as error:
        may_know = is_auditor or isinstance(error, UnreadableError)
        raise invalid(str(error) if may_know else "this cannot be examined", error.param) from None
    except SigningError:
        raise ApiError(501, "no_signing_key", f"this gateway has no Ed25519 key in keys/{PRIVATE_FILE}") from None
    except FAILURES:
        raise ApiError(503, "ledger_unavailable", "the list of served keys cannot be read; try again") from None


def _named_scorer(asker: Asker, model: str, body: DetectionBody) -> Scorer:
    if len(msgspec.json.encode(body)) > MAX_SCORED_BODY_BYTES:
        raise ApiError(413, "text_too_large", f"with a named scorer, the limit is {MAX_SCORED_BODY_BYTES:,} bytes")
    if body.file is not None:  # a small file can unpack to any length
        raise invalid("a file is re-scored without naming a model", "scorer")
    if not asker.may_use(model):
        raise ApiError(403, "model_not_allowed", "this tenant may not use that model", param="scorer")
    if not (scorer := _scorers(asker.config).get(model)):
        raise invalid("scorer: no backend serves that model", "scorer")
    return scorer


def _scorers(config: Config) -> dict[str, BackendScorer]:
    """Return a scorer for each model that a backend serves. The backends are asked again after a few seconds."""
    name = config.settings.backends, time.monotonic() // _MODELS_SECONDS
    if name not in _known_scorers:
        _known_scorers.clear()
        _known_scorers[name] = scorers_of(config)
    return _known_scorers[name]
