"""A detection asked for over HTTP. It runs in a worker process, and keeps and logs nothing."""

from functools import lru_cache
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from dandyroll_engine.detect import DetectionError
from dandyroll_gateway.detection import signing
from dandyroll_gateway.detection.catalogue import Catalogue
from dandyroll_gateway.detection.question import Question
from dandyroll_gateway.detection.search import Search
from dandyroll_gateway.ledger.connection import FAILURES, connect
from dandyroll_gateway.vllm.scorer import ScorerError, backend_serving
from dandyroll_gateway.wire.errors import ApiError
from dandyroll_policies.config import Config

MAX_BODY_BYTES = 2_000_000
MAX_SCORED_BODY_BYTES = 100_000
"""Re-scoring takes time from a backend that is also generating."""

_CALLER_FIELDS = ("text", "token_ids", "id", "sign")
"""Any other would let a caller close in on the p-value."""


class Body(Question, kw_only=True, forbid_unknown_fields=True):
    alpha: Annotated[float, Meta(gt=0, lt=1)] | None = None
    spans: bool | None = None
    min_entropy: Annotated[float, Meta(gt=0)] | None = None
    scorer: str | None = None
    sign: bool = False


_client = lru_cache(maxsize=2)(connect)


def respond(config: Config, redis_url: str, tenant: str, auditor: bool, body: bytes) -> tuple[int, bytes]:
    """The status and the JSON to send."""
    try:
        return 200, msgspec.json.encode(_answer(config, redis_url, tenant, auditor, body))
    except ApiError as error:
        failure = error
    except ScorerError as error:
        failure = ApiError(502, "scorer_failed", str(error))
    except DetectionError as error:
        failure = ApiError(400, "invalid_detection", str(error) if auditor else "this cannot be examined")
    except signing.SigningError:
        failure = no_signing_key()
    except FAILURES:
        failure = ApiError(503, "ledger_unavailable", "the list of served keys cannot be read; try again")
    return failure.status, failure.body


def no_signing_key() -> ApiError:
    return ApiError(501, "no_signing_key", f"this gateway has no Ed25519 key in keys/{signing.PRIVATE_FILE}")


def _answer(config: Config, redis_url: str, name: str, auditor: bool, body: bytes) -> dict[str, Any]:
    question, tenant = _parse(body), config.tenants[name]
    given = [field for field in question.__struct_fields__ if getattr(question, field) is not None]
    if not auditor and (refused := [field for field in given if field not in _CALLER_FIELDS]):
        raise ApiError(403, "auditor_key_required", f"{refused[0]} needs an auditor key", param=refused[0])
    if question.tenant not in (None, name):
        raise ApiError(403, "other_tenant", "an auditor key tests only its own tenant's keys", param="tenant")
    signing_key = signing.read_signing_key(config.folder / "keys") if question.sign else None

    options = {field: getattr(question, field) for field in given if field in ("alpha", "spans", "min_entropy")}
    if question.scorer is not None:
        if len(body) > MAX_SCORED_BODY_BYTES:
            raise ApiError(413, "text_too_large", f"with a scorer, the limit is {MAX_SCORED_BODY_BYTES:,} bytes")
        if not tenant.allows(question.scorer):
            raise ApiError(403, "model_not_allowed", "this tenant may not use that model", param="scorer")
        options["scorer"] = backend_serving(question.scorer, config)

    client = _client(redis_url, timeout=5)
    catalogue = Catalogue.of_config(config, client, only=name)
    answer = Search(catalogue, options, client, {name: auditor and tenant.served_match}).answer(question)
    if not auditor:
        answer = {field: answer[field] for field in ("id", "verdict", "reason") if field in answer}
    return answer | {"signed": signing.sign(answer, question.sha256, signing_key)} if signing_key else answer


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
