"""A detection asked for over HTTP. It runs in a worker process, and keeps and logs nothing."""

import time
from functools import lru_cache
from typing import Annotated

import msgspec
from msgspec import Meta

from dandyroll_engine.detect import DetectionError
from dandyroll_gateway.detection import signing
from dandyroll_gateway.detection.catalogue import Catalogue
from dandyroll_gateway.detection.question import Question
from dandyroll_gateway.detection.search import Answer, Search
from dandyroll_gateway.detection.shared_keys import Uses
from dandyroll_gateway.ledger.connection import FAILURES, connect
from dandyroll_gateway.ledger.signing import PRIVATE_FILE, SigningError, read_signing_key
from dandyroll_gateway.vllm.scorer import BackendScorer, ScorerError, scorers_of
from dandyroll_gateway.wire.errors import ApiError
from dandyroll_policies.config import Config

MAX_BODY_BYTES = 2_000_000
MAX_SCORED_BODY_BYTES = 100_000
"""Re-scoring takes time from a backend that is also generating."""

_MODELS_SECONDS = 15

_CALLER_FIELDS = ("text", "token_ids", "id", "sign")
"""Any other would let a caller close in on the p-value."""


class Body(Question, kw_only=True, forbid_unknown_fields=True):
    alpha: Annotated[float, Meta(gt=0, lt=1)] | None = None
    spans: bool | None = None
    min_entropy: Annotated[float, Meta(gt=0)] | None = None
    scorer: str | None = None
    sign: bool = False


_client = lru_cache(maxsize=2)(connect)
_known_scorers: dict[object, dict[str, BackendScorer]] = {}


def respond(config: Config, all_uses: Uses, redis_url: str, auditor: bool, body: bytes) -> tuple[int, bytes]:
    """The status and the JSON to send. `config` has only the caller's tenants, and `all_uses` is of all."""
    try:
        return 200, msgspec.json.encode(_answer(config, all_uses, redis_url, auditor, body))
    except ApiError as error:
        failure = error
    except ScorerError as error:
        failure = ApiError(502, "scorer_failed", str(error))
    except DetectionError as error:
        failure = ApiError(400, "invalid_detection", str(error) if auditor else "this cannot be examined")
    except SigningError:
        failure = no_signing_key()
    except FAILURES:
        failure = ApiError(503, "ledger_unavailable", "the list of served keys cannot be read; try again")
    return failure.status, failure.body


def no_signing_key() -> ApiError:
    return ApiError(501, "no_signing_key", f"this gateway has no Ed25519 key in keys/{PRIVATE_FILE}")


def _answer(config: Config, all_uses: Uses, redis_url: str, auditor: bool, body: bytes) -> Answer:
    question = _parse(body)
    given = [field for field in question.__struct_fields__ if getattr(question, field) is not None]
    if not auditor and (refused := [field for field in given if field not in _CALLER_FIELDS]):
        raise ApiError(403, "auditor_key_required", f"{refused[0]} needs an auditor key", param=refused[0])
    if question.tenant not in (None, *config.tenants):
        raise ApiError(403, "other_tenant", "an auditor key tests only its own tenant's keys", param="tenant")
    signing_key = read_signing_key(config.folder / "keys") if question.sign else None

    options = {field: getattr(question, field) for field in given if field in ("alpha", "spans", "min_entropy")}
    scorers = _scorers(config)
    if question.scorer is not None:
        if len(body) > MAX_SCORED_BODY_BYTES:
            raise ApiError(413, "text_too_large", f"with a scorer, the limit is {MAX_SCORED_BODY_BYTES:,} bytes")
        if not any(tenant.allows(question.scorer) for tenant in config.tenants.values()):
            raise ApiError(403, "model_not_allowed", "this tenant may not use that model", param="scorer")
        if question.scorer not in scorers:
            raise DetectionError("scorer: no backend serves that model")
        options["scorer"] = scorers[question.scorer]

    client, tokenizers = _client(redis_url, timeout=5), {name: scorer.tokenizer for name, scorer in scorers.items()}
    catalogue = Catalogue.of_config(config, client, tokenizers, all_uses=all_uses)
    tenants = {name: auditor and tenant.served_match for name, tenant in config.tenants.items()}
    answer = Search(catalogue, options, client, tenants).answer(question)
    if not auditor:
        answer = {field: answer[field] for field in ("id", "verdict", "reason") if field in answer}
        answer["searched"] = {"tenants": list(tenants)}
    return answer | {"signed": signing.sign(answer, question.sha256, signing_key)} if signing_key else answer


def _scorers(config: Config) -> dict[str, BackendScorer]:
    """The backends are asked for their models again after a few seconds."""
    name = config.settings.backends, time.monotonic() // _MODELS_SECONDS
    if name not in _known_scorers:
        _known_scorers.clear()
        _known_scorers[name] = scorers_of(config)
    return _known_scorers[name]


def _parse(body: bytes) -> Body:
    try:
        question = msgspec.json.decode(body.decode("utf-8-sig"), type=Body)
    except UnicodeDecodeError:
        raise ApiError(400, "invalid_json", "the body is not UTF-8") from None
    except (msgspec.DecodeError, RecursionError) as error:
        raise ApiError(400, "invalid_json", str(error)[:200]) from None
    if (question.text is None) == (question.token_ids is None):
        raise ApiError(400, "invalid_detection", "expected either `text` or `token_ids`", param="text")
    return question
