"""In vLLM's API server: refuse a request whose mark cannot be applied, and send the side channel if asked."""

import json
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from functools import wraps
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from vllm.exceptions import VLLMValidationError
from vllm.v1.engine.input_processor import InputProcessor

from dandyroll_engine.keys import KeyFileError, read_key
from dandyroll_engine.side_channel import HEADER, TOKENS, WITH_PROMPT
from dandyroll_engine.vllm import collectors
from dandyroll_engine.vllm.compatibility import has_side_channel_hooks, keys_folder
from dandyroll_engine.watermark import XARG, Watermark

Message = dict[str, Any]
Send = Callable[[Message], Awaitable[None]]

_PARAMETER = f"vllm_xargs.{XARG}"
_LENGTH = b"content-length"
_OPENING_EVENTS = (b"event: response.created\n", b"event: response.in_progress\n")


def objection(params: Any, keys: Path) -> str | None:
    """Say why these sampling parameters cannot be served, if so, without repeating a client's value or a path."""
    try:
        mark = Watermark.from_xargs(getattr(params, "extra_args", None))
    except ValidationError as error:
        return "; ".join(": ".join([*map(str, fault["loc"]), fault["msg"]]) for fault in error.errors()[:3])[:500]
    if mark is None:
        return None
    if getattr(params, "trace_decode_token_ids", None):
        return "a replayed trace cannot be marked"
    try:
        read_key(keys, mark.key)
    except KeyFileError as error:
        return f"this engine has no usable key {mark.key!r}: {str(error).rpartition(': ')[2]}"
    return None


class Admission:
    """ASGI middleware, which is the one way into the API server that every supported vLLM has."""

    def __init__(self, app: Callable[[Message, Any, Send], Awaitable[None]]) -> None:
        self._app = app
        validate = InputProcessor._validate_params

        @wraps(validate)
        def validate_with_the_mark(processor: Any, params: Any, *rest: Any, **options: Any) -> Any:
            marked = XARG in (getattr(params, "extra_args", None) or ())
            if marked and (reason := objection(params, keys_folder(processor.vllm_config))):
                if reply := _reply.get():
                    reply.refuse(f"Dandyroll: {reason}")
                raise VLLMValidationError(f"Dandyroll: {reason}", parameter=_PARAMETER)
            return validate(processor, params, *rest, **options)

        InputProcessor._validate_params = validate_with_the_mark
        self._has_side_channel = has_side_channel_hooks()
        if self._has_side_channel:
            collectors.install()

    async def __call__(self, scope: Message, receive: Any, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        asked = dict(scope["headers"]).get(HEADER.encode(), b"").decode("latin-1") if self._has_side_channel else ""
        collector = collectors.Collector(with_prompt=asked == WITH_PROMPT) if asked in (TOKENS, WITH_PROMPT) else None
        collectors.current.set(collector)
        _reply.set(reply := _Reply(send, collector))
        try:
            await self._app(scope, receive, reply.send)
        except Exception:
            if not await reply.break_off():
                raise


class _Reply:
    """Passes one reply on, with the side channel added, and turns a refusal into a 400.

    vLLM validates a streamed request after it has sent 200, and on Responses after its opening events too.
    So those are held back until the first frame that came from the engine.
    """

    def __init__(self, send: Send, collector: collectors.Collector | None) -> None:
        self._send, self._collector = send, collector
        self._start: Message | None = None
        self._opening = b""
        self._error: bytes | None = None
        self._streaming = self._refused = False

    def refuse(self, reason: str) -> None:
        error = {"message": reason, "type": "BadRequestError", "param": _PARAMETER, "code": 400}
        self._error = json.dumps({"error": error}).encode()

    async def send(self, message: Message) -> None:
        if self._streaming:
            if (collector := self._collector) and (collector.due or not message.get("more_body")):
                pieces = collector.take(everything=not message.get("more_body"))
                message = message | {"body": pieces + message.get("body", b"")}
            await self._send(message)
        elif message["type"] == "http.response.start":
            await self._begin(message)
        elif self._start is not None:
            await self._hold_or_open(self._start, message)
        elif not self._refused:
            opening, self._opening = self._opening, b""
            await self._send(message | {"body": opening + message.get("body", b"")} if opening else message)

    async def break_off(self) -> bool:
        """End a reply whose application has raised. Return True if the client got a refusal, which says it all."""
        if self._start is not None and self._error:
            await self._send_refusal(self._start, self._error)
        elif self._start is not None:
            await self._send(self._start)
        elif self._streaming:
            pieces = self._collector.take(everything=True) if self._collector else b""
            await self._send({"type": "http.response.body", "body": pieces, "more_body": True})
        return self._refused

    async def _begin(self, start: Message) -> None:
        headers = start.get("headers", ())
        if dict(headers).get(b"content-type", b"").startswith(b"text/event-stream"):
            self._start = start
            return
        if self._collector and start["status"] == 200:
            self._opening = self._collector.take(everything=True)
            longer = ((name, b"%d" % (int(value) + len(self._opening))) for name, value in headers if name == _LENGTH)
            start = start | {"headers": [*longer, *(header for header in headers if header[0] != _LENGTH)]}
        await self._send(start)

    async def _hold_or_open(self, start: Message, message: Message) -> None:
        frame = message.get("body", b"")
        if error := self._error or _refusal(frame):
            await self._send_refusal(start, error)
        elif frame.startswith(_OPENING_EVENTS) and message.get("more_body"):
            self._opening += frame
        else:
            self._start, self._streaming = None, True
            await self._send(start)
            await self.send(message | {"body": self._opening + frame})

    async def _send_refusal(self, start: Message, error: bytes) -> None:
        self._start, self._refused = None, True
        headers = [(name, value) for name, value in start["headers"] if name != b"content-type"]
        await self._send(start | {"status": 400, "headers": [*headers, (b"content-type", b"application/json")]})
        await self._send({"type": "http.response.body", "body": error})


_reply: ContextVar[_Reply | None] = ContextVar("dandyroll_reply", default=None)


def _refusal(frame: bytes) -> bytes | None:
    """Return the error's body if the first frame of a chat or completion is a 400 from vLLM itself."""
    if not frame.startswith(b'data: {"error"'):
        return None
    error = frame.partition(b"\n")[0].removeprefix(b"data: ")
    return error if json.loads(error)["error"].get("code") == 400 else None
