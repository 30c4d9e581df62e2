"""A detection asked for over HTTP. It runs in a worker process, and keeps and logs nothing."""

import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any, NamedTuple

import msgspec

from dandyroll_engine.detect import DetectionError, Scorer
from dandyroll_gateway.attribution.catalogue import Catalogue
from dandyroll_gateway.attribution.groups import examine_groups
from dandyroll_gateway.attribution.result import Examined, as_json
from dandyroll_gateway.attribution.search import Audience, Question, Search
from dandyroll_gateway.backends.scorer import BackendScorer, ScorerError, scorers_of
from dandyroll_gateway.documents.files import File, UnreadableError
from dandyroll_gateway.documents.rows import Row, has_rows
from dandyroll_gateway.ledger.connection import FAILURES, connect
from dandyroll_gateway.ledger.signing import PRIVATE_FILE, SigningError, read_signing_key
from dandyroll_gateway.wire.errors import ApiError
from dandyroll_policies.config import Config

MAX_BODY_BYTES, MAX_FILE_BODY_BYTES, MAX_PUBLIC_BYTES = 2_000_000, 20_000_000, 1_000_000
MAX_SCORED_BODY_BYTES = 100_000
"""Re-scoring takes time from a backend that is also generating."""

_MODELS_SECONDS = 15

_PUBLIC_FIELDS = ("text", "token_ids", "file", "file_name", "id", "sign")
"""Any other would let someone who gets only verdicts close in on the p-value."""


class Asker(NamedTuple):
    """Who asks, with all that a worker process needs to answer them."""

    config: Config
    redis_url: str
    tenants: tuple[str, ...] | None
    """The tenants whose keys they may know of. None stands for all, removed ones too."""
    audience: Audience


class Body(Question, kw_only=True, forbid_unknown_fields=True):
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


def parse(data: bytes) -> Body:
    """Read a request's body, or raise ApiError."""
    too_large = ApiError(413, "text_too_large", f"The limit for a text is {MAX_BODY_BYTES:,} bytes.")
    if len(data) > MAX_BODY_BYTES and b'"file"' not in data:
        raise too_large
    try:
        body = msgspec.json.decode(data.decode("utf-8-sig"), type=Body)
    except UnicodeDecodeError:
        raise ApiError(400, "invalid_json", "the body is not UTF-8") from None
    except (msgspec.DecodeError, RecursionError) as error:
        raise ApiError(400, "invalid_json", str(error)[:200]) from None
    if [body.text, body.token_ids, body.texts, body.file].count(None) != 3:
        raise ApiError(
            400, "invalid_detection", "expected one of `text`, `token_ids`, `texts` and `file`", param="text"
        )
    if has_rows(body.file_name or ""):
        raise ApiError(400, "invalid_detection", "JSON Lines holds many texts; send a row at a time", param="file")
    if len(data) - len(body.file or b"") * 4 // 3 > MAX_BODY_BYTES:
        raise too_large
    return body


def respond(asker: Asker, data: bytes) -> tuple[int, str | None, bytes]:
    """Answer a request's body. Returns the status, the verdict and the JSON to send."""
    try:
        found = answer(asker, parse(data)).answer
    except ApiError as error:
        return error.status, None, error.body
    return 200, found.verdict, as_json(found)


def answer(asker: Asker, body: Body, row: Row | None = None) -> Examined:
    """Examine the body's text or file, or else a `row` with no hints. It raises only ApiError."""
    with _api_errors(asker):
        search = _search(asker, body)
        if row:
            return search.examine(Question(text=row.text), row.file)
        if body.texts is not None:
            if isinstance(body.scorer, str):
                raise DetectionError("a group is tested from its texts alone, without a scorer", "scorer")
            return search.examine_group(body, {str(at): text for at, text in enumerate(body.texts)}, "all")
        return search.examine(body, None if body.file is None else File(body.file_name or "", body.file))


def answer_rows(asker: Asker, body: Body, rows: Iterable[Row]) -> list[Examined]:
    """Examine each of an auditor's rows, with the body as their hints. A bad row comes back as a `Failure`."""
    with _api_errors(asker):
        search = _search(asker, body)
        search.selection(body)  # a bad hint is the form's fault, not a row's
        return [search.examine_row(row, _hints(body)) for row in rows]


def answer_groups(asker: Asker, body: Body, rows: Iterable[Row], field: str | None) -> list[Examined]:
    """Examine an auditor's rows by their value in `field`, or all together, with the body as their hints."""
    if asker.audience != "auditor":
        raise ApiError(403, "auditor_key_required", "groups need an auditor's token")
    with _api_errors(asker):
        search = _search(asker, body)
        search.selection(body)
        return examine_groups(search, _hints(body), rows, field)


def _hints(body: Body) -> dict[str, Any]:
    return {name: getattr(body, name) for name in Question.__struct_fields__}


@contextmanager
def _api_errors(asker: Asker) -> Iterator[None]:
    try:
        yield
    except ScorerError as error:
        raise ApiError(502, "scorer_failed", str(error)) from None
    except DetectionError as error:
        may_know = asker.audience == "auditor" or isinstance(error, UnreadableError)
        message = str(error) if may_know else "this cannot be examined"
        raise ApiError(400, "invalid_detection", message, param=error.param) from None
    except SigningError:
        raise no_signing_key() from None
    except FAILURES:
        raise ApiError(503, "ledger_unavailable", "the list of served keys cannot be read; try again") from None


def can_sign(config: Config) -> bool:
    return (config.folder / "keys" / PRIVATE_FILE).exists()


def no_signing_key() -> ApiError:
    return ApiError(501, "no_signing_key", f"this gateway has no Ed25519 key in keys/{PRIVATE_FILE}")


def _search(asker: Asker, body: Body) -> Search:
    """Set up the search that this asker may make, or refuse."""
    config, given = asker.config, [field for field in body.__struct_fields__ if getattr(body, field) is not None]
    if asker.audience != "auditor" and (refused := [field for field in given if field not in _PUBLIC_FIELDS]):
        raise ApiError(403, "auditor_key_required", f"{refused[0]} needs an auditor's token", param=refused[0])
    if asker.tenants is not None and body.tenant not in (None, *asker.tenants):
        raise ApiError(403, "other_tenant", "an auditor's token tests only its own tenant's keys", param="tenant")

    client, scorers = ledger_client(asker.redis_url, timeout=5), _scorers(config)
    tokenizers = {name: scorer.tokenizer for name, scorer in scorers.items()}
    options = {field: getattr(body, field) for field in given if field in ("alpha", "spans", "min_entropy")}
    if isinstance(body.scorer, str):
        options["scorer"] = _named_scorer(asker, body.scorer, body)
    signs = body.sign or (asker.audience == "outsider" and can_sign(config))
    return Search(
        Catalogue.of_config(config, client, tokenizers, tenants=asker.tenants),
        options,
        client if asker.audience == "auditor" else None,
        {name: scorer for name, scorer in scorers.items() if body.scorer is not False and _may_use(asker, name)},
        read_signing_key(config.folder / "keys") if signs else None,
        asker.audience,
    )


def _may_use(asker: Asker, model: str) -> bool:
    tenants = asker.config.tenants
    return any(tenants[name].allows(model) for name in asker.tenants or tenants)


def _named_scorer(asker: Asker, model: str, body: Body) -> Scorer:
    if len(msgspec.json.encode(body)) > MAX_SCORED_BODY_BYTES:
        raise ApiError(413, "text_too_large", f"with a named scorer, the limit is {MAX_SCORED_BODY_BYTES:,} bytes")
    if body.file is not None:  # a small file can unpack to any length
        raise ApiError(400, "invalid_detection", "a file is re-scored without naming a model", param="scorer")
    if not _may_use(asker, model):
        raise ApiError(403, "model_not_allowed", "this tenant may not use that model", param="scorer")
    if not (scorer := _scorers(asker.config).get(model)):
        raise ApiError(400, "invalid_detection", "scorer: no backend serves that model", param="scorer")
    return scorer


def _scorers(config: Config) -> dict[str, BackendScorer]:
    """A scorer for each model that a backend serves. The backends are asked again after a few seconds."""
    name = config.settings.backends, time.monotonic() // _MODELS_SECONDS
    if name not in _known_scorers:
        _known_scorers.clear()
        _known_scorers[name] = scorers_of(config)
    return _known_scorers[name]
