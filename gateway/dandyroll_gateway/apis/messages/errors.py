"""Errors in Anthropic's shape."""

from dandyroll_gateway.wire.body import encode
from dandyroll_gateway.wire.errors import ApiError, backend_error

_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}


def error_body(error: ApiError) -> bytes:
    kind = _TYPES.get(error.status, "api_error" if error.status >= 500 else "invalid_request_error")
    return encode({"type": "error", "error": {"type": kind, "message": str(error)}})


def backend_error_body(status: int, body: bytes) -> bytes:
    return error_body(backend_error(status, body))
