"""A browser's form, read into memory in pieces. Nothing of it reaches a disk."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field

from aiohttp import BodyPartReader, web
from aiohttp.http import HttpProcessingError

from dandyroll_gateway.attribution.documents import File
from dandyroll_gateway.gateway import GATEWAY
from dandyroll_gateway.wire.errors import ApiError

MAX_FILES = 50
_MAX_PARTS, _PIECE = MAX_FILES + 20, 2**16


@dataclass
class Form:
    fields: dict[str, bytes] = field(default_factory=dict)
    files: dict[str, list[File]] = field(default_factory=dict)

    def text(self, name: str) -> str:
        """A browser sends every line end as CRLF, whatever was typed."""
        return self.fields.get(name, b"").decode(errors="replace").replace("\r\n", "\n")

    def file(self, name: str) -> File | None:
        return next(iter(self.files.get(name, ())), None)


async def read_form(request: web.Request, limit: int, hold: Callable[[int], None] = lambda size: None) -> Form:
    """`hold` is told of each piece, to count it against a tenant's memory."""
    timeouts, form, size = request.app[GATEWAY].config.settings.timeouts, Form(), 0
    too_large = ApiError(413, "body_too_large", f"That is too much at once. The limit is {limit / 10**6:g} MB in all.")
    if (request.content_length or 0) > limit:
        raise too_large
    try:
        # Strangers get no longer for the whole form than others do for a pause.
        async with asyncio.timeout(timeouts.idle if limit > 10**6 else timeouts.stall):
            reader = await request.multipart()
            for _ in range(_MAX_PARTS):
                if (part := await asyncio.wait_for(reader.next(), timeouts.stall)) is None:
                    return form
                if not isinstance(part, BodyPartReader) or not part.name:
                    raise ValueError
                content = bytearray()
                while not part.at_eof():
                    content += (piece := await asyncio.wait_for(part.read_chunk(_PIECE), timeouts.stall))
                    if (size := size + len(piece)) > limit:
                        raise too_large
                    hold(len(piece))
                if part.filename:
                    name = part.filename.encode(errors="replace").decode()
                    form.files.setdefault(part.name, []).append(File(name, bytes(content)))
                elif part.filename is None:  # an empty name is a file field with nothing chosen
                    form.fields[part.name] = bytes(content)
    except TimeoutError:
        raise ApiError(408, "client_timeout", "The upload stalled.", headers={"Connection": "close"}) from None
    except (ValueError, KeyError, AssertionError, HttpProcessingError):
        raise ApiError(400, "invalid_form", "The form could not be read.") from None
    raise ApiError(413, "too_many_files", f"That is too many files at once. The limit is {MAX_FILES}.")
