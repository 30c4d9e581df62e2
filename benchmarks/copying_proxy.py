"""The floor for a proxy on aiohttp: it copies bytes. python -m benchmarks.copying_proxy PORT BACKEND"""

import sys

import aiohttp
import uvloop
from aiohttp import web


async def copying_app(backend):
    session = aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0))

    async def relay(request):
        data, kind = await request.read(), {"Content-Type": "application/json"}
        async with session.post(backend + request.path, data=data, headers=kind) as upstream:
            if upstream.content_length is not None:
                return web.Response(body=await upstream.read(), status=upstream.status, headers=kind)
            reply = web.StreamResponse(headers={"Content-Type": upstream.content_type})
            await reply.prepare(request)
            async for chunk in upstream.content.iter_any():
                await reply.write(chunk)
            return reply

    app = web.Application(client_max_size=2**25)
    app.router.add_post("/{path:.*}", relay)
    return app


if __name__ == "__main__":
    options = {"access_log": None, "backlog": 4096, "loop": uvloop.new_event_loop()}
    web.run_app(copying_app(sys.argv[2]), host="127.0.0.1", port=int(sys.argv[1]), **options)
