"""The engine behind vLLM's routes, as a plugin backend: each request names its mark in `vllm_xargs`."""

import asyncio
import logging
import secrets
import time
from collections.abc import AsyncIterator, Iterable
from functools import cache
from http import HTTPStatus
from pathlib import Path

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler
from jinja2 import TemplateError
from pydantic import ValidationError

from dandyroll_engine.keys import read_key
from dandyroll_engine.local import api
from dandyroll_engine.local.choice import GenerationParams, GrowingChoice
from dandyroll_engine.local.engine import Engine
from dandyroll_engine.watermark import Watermark

log = logging.getLogger(__name__)


class UnknownModelError(Exception):
    pass


class Server:
    def __init__(self, engine: Engine, keys: Path) -> None:
        self._engine, self._keys, self._started = engine, keys, int(time.time())
        self._spell = cache(lambda token: engine.tokenizer.backend_tokenizer.decode([token], False))
        self._work, self._stepped = asyncio.Event(), asyncio.Event()

    def application(self) -> web.Application:
        application = web.Application(middlewares=[_errors], client_max_size=4 << 20)
        application.cleanup_ctx.append(self._stepping)
        application.router.add_get("/health", self._health)
        application.router.add_get("/load", self._load)
        application.router.add_get("/v1/models", self._models)
        application.router.add_post("/tokenize", self._tokenize)
        application.router.add_post("/v1/chat/completions", self._chat)
        application.router.add_post("/v1/completions", self._completion)
        application.router.add_post("/v1/completions/render", self._render)
        return application

    async def _stepping(self, _: web.Application) -> AsyncIterator[None]:
        task = asyncio.create_task(self._step_forever())
        yield
        task.cancel()

    async def _step_forever(self) -> None:
        while await self._work.wait():
            try:
                await asyncio.to_thread(self._engine.step)
            except Exception:
                log.exception("a step failed")
                raise web.GracefulExit from None  # as in vLLM: nobody is left waiting on a dead engine
            self._stepped.set()
            self._stepped = asyncio.Event()
            if not self._engine.load:
                self._work.clear()

    async def _health(self, _: web.Request) -> web.Response:
        return web.Response()

    async def _load(self, _: web.Request) -> web.Response:
        return _json({"server_load": self._engine.load})

    async def _models(self, _: web.Request) -> web.Response:
        name = self._engine.name
        card = {"id": name, "object": "model", "created": self._started, "owned_by": "dandyroll", "root": name}
        rest = {"parent": None, "max_model_len": self._engine.model.max_length, "permission": ()}
        return _json({"object": "list", "data": [card | rest]})

    async def _tokenize(self, request: web.Request) -> web.Response:
        given = msgspec.json.decode(await request.read(), type=api.Json)
        body = (api.ChatPrompt if "messages" in given else api.TextPrompt).model_validate(given)
        self._check_model(body)
        tokens, limit = body.prompts(self._engine)[0], self._engine.model.max_length
        return _json({"count": len(tokens), "max_model_len": limit, "tokens": tokens, "token_strs": None})

    async def _chat(self, request: web.Request) -> web.StreamResponse:
        return await self._generate(request, api.ChatBody.model_validate_json(await request.read()), api.ChatReply)

    async def _completion(self, request: web.Request) -> web.StreamResponse:
        return await self._generate(
            request, api.CompletionBody.model_validate_json(await request.read()), api.CompletionReply
        )

    async def _render(self, request: web.Request) -> web.Response:
        """Answer with the settings that a request would be sampled with, the model's defaults included."""
        body = api.CompletionBody.model_validate_json(await request.read())
        self._check_model(body)
        return _json([_rendered(each) for each in body.requests(self._engine, None, 0)])

    def _check_model(self, body: api.Prompted) -> None:
        if body.model not in ("", self._engine.name):
            raise UnknownModelError(f"The model `{body.model}` does not exist.")

    def _start(self, body: api.GenerationBody) -> list[GrowingChoice]:
        self._check_model(body)
        mark = Watermark.from_xargs(body.vllm_xargs)
        requests = body.requests(self._engine, mark, read_key(self._keys, mark.key) if mark else 0)
        for request in requests:
            self._engine.check(request)
        self._work.set()
        return [self._engine.add(request) for request in requests]

    async def _generate(
        self, request: web.Request, body: api.GenerationBody, shape: type[api.ReplyWriter]
    ) -> web.StreamResponse:
        choices = self._start(body)
        try:
            name = request.headers.get("X-Request-Id") or secrets.token_hex(8)
            reply = shape(name, body, self._engine.name, choices, self._spell)
            if body.stream:
                return await self._stream(request, reply)
            while not all(choice.steps and choice.steps[-1].finish_reason for choice in choices):
                await self._stepped.wait()
            return _json(reply.whole())
        finally:  # a client that leaves cancels this handler
            for choice in choices:
                choice.finish_reason = choice.finish_reason or "abort"

    async def _stream(self, request: web.Request, reply: api.ReplyWriter) -> web.StreamResponse:
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream; charset=utf-8"})
        await response.prepare(request)
        await response.write(_events(reply.opening_chunks()))
        while not reply.all_sent:
            if chunks := reply.new_chunks():
                await response.write(_events(chunks))
            else:
                await self._stepped.wait()
        await response.write_eof(_events(reply.closing_chunks()) + b"data: [DONE]\n\n")
        return response


def _events(chunks: Iterable[api.Json]) -> bytes:
    return b"".join(b"data: %s\n\n" % msgspec.json.encode(chunk) for chunk in chunks)


def _rendered(request: GenerationParams) -> api.Json:
    penalties = {
        name: getattr(request, name) for name in ("repetition_penalty", "presence_penalty", "frequency_penalty")
    }
    return {"token_ids": request.prompt, "sampling_params": request.sampling._asdict() | penalties}


def _json(content: api.Json | list[api.Json], status: int = 200) -> web.Response:
    return web.Response(body=msgspec.json.encode(content), status=status, content_type="application/json")


def _error(status: int, message: str) -> web.Response:
    kind = HTTPStatus(status).phrase.replace(" ", "") + "Error"
    return _json({"error": {"message": message, "type": kind, "param": None, "code": status}}, status)


@web.middleware
async def _errors(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except ValidationError as error:
        causes = (filter(None, (".".join(map(str, each["loc"])), each["msg"])) for each in error.errors()[:5])
        return _error(400, "; ".join(map(": ".join, causes)))
    except (ValueError, msgspec.DecodeError, TemplateError) as error:
        return _error(400, str(error))
    except UnknownModelError as error:
        return _error(404, str(error))
    except web.HTTPClientError as error:
        return _error(error.status, error.reason)
