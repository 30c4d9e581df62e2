"""In vLLM's API server: a request whose mark cannot be applied gets a 400 and never reaches the engine."""

import json
from collections.abc import Awaitable, Callable
from functools import wraps
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from vllm.exceptions import VLLMValidationError
from vllm.v1.engine.input_processor import InputProcessor

from dandyroll_engine.keys import KeyFileError, read_key
from dandyroll_engine.vllm import keys_folder
from dandyroll_engine.watermark import XARG, Watermark

Message = dict[str, Any]
Send = Callable[[Message], Awaitable[None]]


def objection(params: Any, keys: Path) -> str | None:
    """Why these sampling parameters cannot be served. Repeats neither a value of the client's nor a path."""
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
            if reason := objection(params, keys_folder(processor.vllm_config)):
                raise VLLMValidationError(f"Dandyroll: {reason}", parameter=f"vllm_xargs.{XARG}")
            return validate(processor, params, *rest, **options)

        InputProcessor._validate_params = validate_with_the_mark

    async def __call__(self, scope: Message, receive: Any, send: Send) -> None:
        """vLLM validates a streamed request after it has sent 200. Hold that back until the first frame is known."""
        held: Message | None = None
        refused = False

        async def send_once_admitted(message: Message) -> None:
            nonlocal held, refused
            if message["type"] == "http.response.start" and _is_stream(message):
                held = message
                return
            if held is not None:
                start, held = held, None
                if refused := (error := _refusal(message.get("body", b""))) is not None:
                    headers = [(name, value) for name, value in start["headers"] if name != b"content-type"]
                    await send(start | {"status": 400, "headers": [*headers, (b"content-type", b"application/json")]})
                    await send({"type": "http.response.body", "body": error})
                else:
                    await send(start)
            if not refused:
                await send(message)

        await self._app(scope, receive, send_once_admitted)


def _is_stream(start: Message) -> bool:
    return bool(dict(start.get("headers", ())).get(b"content-type", b"").startswith(b"text/event-stream"))


def _refusal(frame: bytes) -> bytes | None:
    if not frame.startswith(b'data: {"error"'):
        return None
    error = frame.partition(b"\n")[0].removeprefix(b"data: ")
    return error if json.loads(error)["error"].get("code") == 400 else None
