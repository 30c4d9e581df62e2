"""The report, the list and the bundle as files."""

import asyncio
import tempfile
from contextlib import suppress
from pathlib import Path

from aiohttp import web

from dandyroll_gateway.console.pages import for_auditors
from dandyroll_gateway.console.records import selected
from dandyroll_gateway.console.rendering import write_download
from dandyroll_gateway.proxy.transport import write
from dandyroll_gateway.routes.audit import ask_ledger
from dandyroll_policies.config import Caller

_PIECE = 2**20

routes = web.RouteTableDef()


@routes.get(r"/console/download/{name:report\.(html|csv|json)|requests\.(csv|jsonl)|bundle\.zip}", allow_head=False)
@for_auditors
async def download(request: web.Request, caller: Caller) -> web.StreamResponse:
    """Through a temporary file, since it may be larger than memory."""
    name = request.match_info["name"]
    with tempfile.NamedTemporaryFile(prefix="dandyroll-download-") as file:
        await ask_ledger(request, caller, write_download, selected(request, caller), name, Path(file.name))
        reply = web.StreamResponse(headers={"Content-Disposition": f'attachment; filename="dandyroll-{name}"'})
        reply.content_length = Path(file.name).stat().st_size
        with suppress(ConnectionError):  # the browser has left
            await reply.prepare(request)
            while piece := await asyncio.to_thread(file.read, _PIECE):
                await write(request, reply, piece)
    return reply
