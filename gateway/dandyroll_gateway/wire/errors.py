"""Errors in OpenAI's shape. A message never quotes a token, a key or a user's text."""

from collections.abc import Mapping

import msgspec

ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 404: "not_found_error", 429: "rate_limit_error"}


class ApiError(Exception):
    """An error for the client. Any route may raise one."""

    def __init__(
        self, status: int, code: str, message: str, *, param: str | None = None, headers: Mapping[str, str] = {}
    ) -> None:
        super().__init__(message)
        self.status, self.code, self.param, self.headers = status, code, param, headers

    def __reduce__(self) -> tuple[object, ...]:
        """Lets a job in another process raise one."""
        return ApiError, (self.status, self.code, str(self)), vars(self)

    @property
    def body(self) -> bytes:
        kind = ERROR_TYPES.get(self.status, "server_error" if self.status >= 500 else "invalid_request_error")
        error = {"message": str(self), "type": kind, "param": self.param, "code": self.code}
        return msgspec.json.encode({"error": error})


class _Cause(msgspec.Struct):
    message: str


class _Refusal(msgspec.Struct):
    error: _Cause


def backend_error(status: int, body: bytes) -> ApiError:
    """Wrap a backend's error. Its message can quote the request, so it goes to that caller only, never to a log."""
    try:
        message = msgspec.json.decode(body, type=_Refusal).error.message
    except (msgspec.DecodeError, UnicodeDecodeError):
        message = "The backend refused the request."
    return ApiError(status, "backend_error", message)
