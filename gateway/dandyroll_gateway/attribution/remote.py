"""A detection asked for over HTTP. It runs in a worker process, and keeps and logs nothing."""

import time
from functools import lru_cache
from typing import Annotated

import msgspec
from msgspec import Meta

from dandyroll_engine.detect import DetectionError, Scorer
from dandyroll_gateway.attribution import signing
from dandyroll_gateway.attribution.catalogue import Catalogue, Uses
from dandyroll_gateway.attribution.documents import File, UnreadableError
from dandyroll_gateway.attribution.inputs import has_rows
from dandyroll_gateway.attribution.question import Question
from dandyroll_gateway.attribution.search import Examined, Search, unexamined
from dandyroll_gateway.ledger.connection import FAILURES, connect
from dandyroll_gateway.ledger.signing import PRIVATE_FILE, SigningError, read_signing_key
from dandyroll_gateway.vllm.scorer import BackendScorer, ScorerError, scorers_of
from dandyroll_gateway.wire.errors import ApiError
from dandyroll_policies.config import Config

MAX_BODY_BYTES, MAX_FILE_BODY_BYTES = 2_000_000, 20_000_000
MAX_SCORED_BODY_BYTES = 100_000
"""Re-scoring takes time from a backend that is also generating."""

_MODELS_SECONDS = 15

_CALLER_FIELDS = ("text", "token_ids", "file", "file_name", "id", "sign")
"""Any other would let a caller close in on the p-value."""


class Body(Question, kw_only=True, forbid_unknown_fields=True):
    alpha: Annotated[float, Meta(gt=0, lt=1)] | None = None
    spans: bool | None = None
    min_entropy: Annotated[float, Meta(gt=0)] | None = None
    scorer: str | bool | None = None
    """A model that must read the text, or false for none."""
    file: bytes | None = None
    file_name: str | None = None
    sign: bool = False


_client = lru_cache(maxsize=2)(connect)
_known_scorers: dict[object, dict[str, BackendScorer]] = {}


def respond(config: Config, all_uses: Uses, redis_url: str, auditor: bool, body: bytes) -> tuple[int, bytes]:
    """The status and the JSON to send."""
    try:
        found, _ = answer(config, all_uses, redis_url, auditor, _parse(body))
        if not found["verdict"]:
            raise ApiError(400, "invalid_detection", found["error"])
        return 200, msgspec.json.encode(found)
    except ApiError as error:
        return error.status, error.body


def answer(config: Config, all_uses: Uses, redis_url: str, auditor: bool, body: Body) -> Examined:
    """`config` has only the caller's tenants, and `all_uses` is of all. It raises only ApiError."""
    try:
        client, scorers = _client(redis_url, timeout=5), _scorers(config)
        tokenizers = {name: scorer.tokenizer for name, scorer in scorers.items()}
        catalogue = Catalogue.of_config(config, client, tokenizers, all_uses=all_uses)
        tenants = {name: auditor and tenant.served_match for name, tenant in config.tenants.items()}
        allowed = {name: scorer for name, scorer in scorers.items() if _may_use(config, name)}
        return _examined(config, Search(catalogue, {}, client, tenants, allowed), auditor, body)
    except ScorerError as error:
        raise ApiError(502, "scorer_failed", str(error)) from None
    except SigningError:
        raise no_signing_key() from None
    except FAILURES:
        raise ApiError(503, "ledger_unavailable", "the list of served keys cannot be read; try again") from None


def no_signing_key() -> ApiError:
    return ApiError(501, "no_signing_key", f"this gateway has no Ed25519 key in keys/{PRIVATE_FILE}")


def _examined(config: Config, search: Search, auditor: bool, body: Body) -> Examined:
    given = [field for field in body.__struct_fields__ if getattr(body, field) is not None]
    if not auditor and (refused := [field for field in given if field not in _CALLER_FIELDS]):
        raise ApiError(403, "auditor_key_required", f"{refused[0]} needs an auditor's token", param=refused[0])
    if body.tenant not in (None, *config.tenants):
        raise ApiError(403, "other_tenant", "an auditor's token tests only its own tenant's keys", param="tenant")
    signing_key = read_signing_key(config.folder / "keys") if body.sign else None
    search.options = {field: getattr(body, field) for field in given if field in ("alpha", "spans", "min_entropy")}
    if body.scorer is False:
        search.scorers = {}
    elif isinstance(body.scorer, str):
        search.options["scorer"] = _named_scorer(config, search, body.scorer, body)

    file = None if body.file is None else File(body.file_name or "", body.file)
    try:
        answer, text = search.examine(body, file)
    except ScorerError:
        raise
    except DetectionError as error:
        is_about_the_file = isinstance(error, UnreadableError)
        return unexamined(error if auditor or is_about_the_file else DetectionError("this cannot be examined"))
    if not auditor:
        answer = {field: answer[field] for field in ("id", "verdict", "reason") if field in answer}
        answer["searched"] = {"tenants": list(config.tenants)}
    if signing_key:
        answer["signed"] = signing.sign(answer, (file or body).sha256, signing_key)
    return Examined(answer, text)


def _may_use(config: Config, model: str) -> bool:
    return any(tenant.allows(model) for tenant in config.tenants.values())


def _named_scorer(config: Config, search: Search, model: str, body: Body) -> Scorer:
    if len(msgspec.json.encode(body)) > MAX_SCORED_BODY_BYTES:
        raise ApiError(413, "text_too_large", f"with a named scorer, the limit is {MAX_SCORED_BODY_BYTES:,} bytes")
    if body.file is not None:  # a small file can unpack to any length
        raise ApiError(400, "invalid_detection", "a file is re-scored without naming a model", param="scorer")
    if not _may_use(config, model):
        raise ApiError(403, "model_not_allowed", "this tenant may not use that model", param="scorer")
    if model not in search.scorers:
        raise ApiError(400, "invalid_detection", "scorer: no backend serves that model", param="scorer")
    return search.scorers[model]


def _scorers(config: Config) -> dict[str, BackendScorer]:
    """The backends are asked for their models again after a few seconds."""
    name = config.settings.backends, time.monotonic() // _MODELS_SECONDS
    if name not in _known_scorers:
        _known_scorers.clear()
        _known_scorers[name] = scorers_of(config)
    return _known_scorers[name]


def _parse(body: bytes) -> Body:
    too_large = ApiError(413, "text_too_large", f"The limit for a text is {MAX_BODY_BYTES:,} bytes.")
    if len(body) > MAX_BODY_BYTES and b'"file"' not in body:
        raise too_large
    try:
        question = msgspec.json.decode(body.decode("utf-8-sig"), type=Body)
    except UnicodeDecodeError:
        raise ApiError(400, "invalid_json", "the body is not UTF-8") from None
    except (msgspec.DecodeError, RecursionError) as error:
        raise ApiError(400, "invalid_json", str(error)[:200]) from None
    if [question.text, question.token_ids, question.file].count(None) != 2:
        raise ApiError(400, "invalid_detection", "expected one of `text`, `token_ids` and `file`", param="text")
    if has_rows(question.file_name or ""):
        raise ApiError(400, "invalid_detection", "JSON Lines holds many texts; send a row at a time", param="file")
    if len(body) - len(question.file or b"") * 4 // 3 > MAX_BODY_BYTES:
        raise too_large
    return question
