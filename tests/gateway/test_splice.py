"""The splice leans on how aiohttp buffers and frames, so these run it with real aiohttp on both sides."""

import asyncio
import gzip
import socket
from collections import defaultdict
from contextlib import asynccontextmanager, closing, suppress
from types import SimpleNamespace

import aiohttp
import pytest
from aiohttp import web
from aiohttp.client_proto import ResponseHandler
from yarl import URL

from dandyroll_gateway.proxy import splice
from dandyroll_gateway.proxy.splice import ClientStalledError, Splice
from dandyroll_gateway.proxy.transport import post

pytestmark = pytest.mark.timeout(120)

HEAD = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n"
EVENTS = [b"data: %d\n\n" % number for number in range(20)]
LAST = b"0\r\n\r\n"


def chunk(data):
    return b"%x\r\n%b\r\n" % (len(data), data)


@asynccontextmanager
async def spliced(backend, idle=60):
    """`backend(write)` answers each request; `write` waits until the filter has had something, unless told not to."""
    seen = SimpleNamespace(fed=asyncio.Queue(), ended=asyncio.Queue(), connections=0)

    async def answer(reader, writer):
        async def write(data, wait=True):
            writer.write(data)
            await writer.drain()
            await (seen.fed.get() if wait else asyncio.sleep(0.002))

        seen.connections += 1
        with suppress(asyncio.IncompleteReadError, ConnectionError, asyncio.CancelledError):
            while await reader.readuntil(b"\r\n\r\n") and not await backend(write):
                pass
        writer.close()

    def feed(data):
        seen.fed.put_nowait(data)
        return data

    async def relay(request):
        url = URL(f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}")
        target = aiohttp.ClientRequest("POST", url, loop=asyncio.get_running_loop())
        with closing(await post(upstream, target, [b""], {})) as response:
            await (reply := web.StreamResponse()).prepare(request)
            try:
                seen.ended.put_nowait(await Splice(response, request, feed).run(idle))
            except Exception as error:
                seen.ended.put_nowait(error)
            return reply

    (app := web.Application()).router.add_get("/", relay)
    await (runner := web.AppRunner(app, shutdown_timeout=0.1)).setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    server, seen.port = await asyncio.start_server(answer, "127.0.0.1", 0), runner.addresses[0][1]

    async def get(**options):
        connector = aiohttp.TCPConnector(force_close=True)
        async with (
            aiohttp.ClientSession(connector=connector, **options) as client,
            client.get(f"http://127.0.0.1:{seen.port}") as reply,
        ):
            return await reply.read()

    seen.get = get
    async with aiohttp.ClientSession() as upstream:
        try:
            yield seen
        finally:
            await runner.cleanup()
            server.close()


async def event_by_event(write):
    await write(HEAD + b"\r\n" + chunk(EVENTS[0]))
    for event in EVENTS[1:]:
        await write(chunk(event))
    await write(LAST, wait=False)


@pytest.mark.parametrize("version", [aiohttp.HttpVersion10, aiohttp.HttpVersion11])
async def test_whole_chunks_skip_the_parser_and_leave_the_connection_fit_for_another_request(monkeypatch, version):
    parsed, parse = defaultdict(list), ResponseHandler.data_received

    def spy(protocol, data):
        parsed[protocol.transport.get_extra_info("peername")[1]].append(data)
        parse(protocol, data)

    monkeypatch.setattr(ResponseHandler, "data_received", spy)
    async with spliced(event_by_event) as seen:
        assert [await seen.get(version=version) for _ in range(2)] == [b"".join(EVENTS)] * 2
        assert seen.connections == 1
    (from_backend,) = (reads for port, reads in parsed.items() if port != seen.port)
    assert [read for read in from_backend if read and not read.startswith(HEAD)] == [chunk(EVENTS[1]), LAST] * 2


@pytest.mark.parametrize("size", [1, 2, 7, 15, 16, 31, 1000])
async def test_reads_may_fall_anywhere(size):
    stream = b"".join(map(chunk, EVENTS[:6])) + LAST

    async def backend(write):
        await write(HEAD + b"\r\n", wait=False)
        for start in range(0, len(stream), size):
            await write(stream[start : start + size], wait=False)

    async with spliced(backend) as seen:
        assert await seen.get() == b"".join(EVENTS[:6])


async def test_a_compressed_stream_is_always_parsed():
    async def backend(write):
        await write(HEAD + b"Content-Encoding: gzip\r\n\r\n" + chunk(gzip.compress(EVENTS[0])))
        for event in EVENTS[1:]:
            await write(chunk(gzip.compress(event)))
        await write(LAST, wait=False)

    async with spliced(backend) as seen:
        assert await seen.get() == b"".join(EVENTS)


async def test_a_backend_that_breaks_off_is_an_error_and_not_an_end():
    async def backend(write):
        await write(HEAD + b"\r\n" + chunk(EVENTS[0]))
        await write(chunk(EVENTS[1]))
        return "close"

    async with spliced(backend) as seen:
        assert await seen.get() == b"".join(EVENTS[:2])
        assert isinstance(await seen.ended.get(), aiohttp.ClientError)


async def test_a_silent_backend_gets_comments_sent_for_it_and_then_times_out(monkeypatch):
    async def backend(write):
        await write(HEAD + b"\r\n" + chunk(EVENTS[0]))
        await asyncio.Event().wait()

    monkeypatch.setattr(splice, "KEEP_ALIVE_SECONDS", 0.375)
    async with spliced(backend, idle=1) as seen:
        assert await seen.get() == EVENTS[0] + b": keep-alive\n\n" * 2
        assert isinstance(await seen.ended.get(), TimeoutError)


FLOOD = b"data: %b\n\n" % (b"x" * 50_000)


def flooding(count, sent):
    async def backend(write):
        await write(HEAD + b"\r\n", wait=False)
        for _ in range(count):
            await write(chunk(FLOOD), wait=False)
            sent.append(None)
        await write(LAST, wait=False)

    return backend


async def test_a_client_that_stops_reading_holds_the_backend_back_and_is_cut_off():
    sent = []
    async with spliced(flooding(2000, sent), idle=1) as seen:
        with socket.create_connection(("127.0.0.1", seen.port)) as client:
            client.sendall(b"GET / HTTP/1.1\r\nHost: a\r\n\r\n")
            assert isinstance(await seen.ended.get(), ClientStalledError)
    assert seen.fed.qsize() and len(sent) * len(FLOOD) < 50e6


async def test_a_client_that_falls_behind_and_catches_up_gets_everything():
    sent = []
    async with spliced(flooding(600, sent)) as seen, aiohttp.ClientSession() as client:
        reply, before = await client.get(f"http://127.0.0.1:{seen.port}"), -1
        while len(sent) > before:
            before = len(sent)
            await asyncio.sleep(0.2)
        assert len(sent) < 600
        assert await reply.read() == FLOOD * 600


async def test_an_informational_reply_is_skipped():
    async def backend(write):
        await write(b"HTTP/1.1 103 Early Hints\r\n\r\n", wait=False)
        await event_by_event(write)

    async with spliced(backend) as seen:
        assert await seen.get() == b"".join(EVENTS)
