"""A backend for faults and load: vLLM's wire format around replayed, really marked tokens.

    python -m dandyroll_harness.scripted_backend --port N --keys DIR [--mark JSON|plugin|off] [--raw]

A request's `script` field, which the gateway passes on like any unknown field, picks a fault.
POST /control changes the backend itself, and GET /control tells what it has seen. Its setting `probes`
holds fields, such as a script, that it adds to the gateway's probes.
With --responses it serves the Responses API too; `scripted_responses` has that API's scripts.
"""

import argparse
import asyncio
import json
import ssl
import sys
import time
import uuid
import zlib
from array import array
from contextlib import contextmanager, suppress
from functools import lru_cache
from itertools import accumulate, pairwise
from pathlib import Path

import httpx
import msgspec
import numpy as np
import uvloop
from aiohttp import web
from scipy.special import log_softmax

from dandyroll_engine import side_channel
from dandyroll_engine.contexts import is_keyed
from dandyroll_engine.kernels.cpu import Draw, draw
from dandyroll_engine.keys import read_key
from dandyroll_engine.watermark import Watermark
from dandyroll_harness import scripted_responses
from dandyroll_harness.processes import free_port, running, wait_until
from dandyroll_harness.scripted_responses import word

MODEL = "scripted"
VOCABULARY, VARIANTS = 2000, 4
FINGERPRINT, REPLY_ID = "scripted-1", "chatcmpl-0123456789abcdef"
STARTED = time.time()
encode = msgspec.json.encode


@lru_cache(maxsize=256)
def generate(mark, key, variant, count, temperature, top_k, raw):
    """For each token, (id, logprob) of itself and then of the likeliest others. About as free as a story."""
    rng, steps, tokens = np.random.default_rng(variant), [], np.zeros(count, np.int64)
    for position in range(count):
        logits = rng.gumbel(size=VOCABULARY) * (4 if rng.random() < 0.7 else 1.6)
        ranked = np.argsort(-logits)[:21]
        tempered = logits / (temperature or 1)
        if top_k > 0:
            tempered[tempered < tempered[ranked[min(top_k, 21) - 1]]] = -np.inf
        keyed = mark and is_keyed(tokens[:0], tokens[:position], mark.context_width, mark.dedup)
        context = tokens[position - mark.context_width : position] if keyed else None
        row = Draw(variant, position, mark, key, context, greedy=temperature == 0)
        tokens[position] = token = int(draw(tempered[None].astype(np.float32), [row])[0])
        logprobs = np.maximum(log_softmax(logits if raw else tempered), -9999).astype(np.float32)
        steps.append([(int(other), float(logprobs[other])) for other in (token, *ranked[ranked != token])])
    return steps


def chat_logprobs(steps, count):
    def entry(token, logprob):
        return {"token": word(token), "logprob": logprob, "bytes": list(word(token).encode())}

    return {"content": [entry(*step[0]) | {"top_logprobs": [entry(*top) for top in step[:count]]} for step in steps]}


def completion_logprobs(steps, count):
    return {
        "text_offset": [0] * len(steps),
        "token_logprobs": [step[0][1] for step in steps],
        "tokens": [word(step[0][0]) for step in steps],
        "top_logprobs": [{word(token): logprob for token, logprob in step[: count + 1]} for step in steps],
    }


@lru_cache(maxsize=256)
def pieces_of(drawn, choices, stream, prompt_tokens=100):
    """The plugin's comments, by the number of tokens after which they are sent."""
    tokens, logprobs = zip(*(step[0] for step in generate(*drawn)), strict=True)
    texts, pieces = [*map(word, tokens)], {}
    numbers = array("i", tokens), array("f", logprobs), array("i", accumulate(map(len, texts)))
    cuts = range(side_channel.FIRST_PIECE_TOKENS, len(tokens) * stream, side_channel.PIECE_TOKENS)
    for start, end in pairwise([0, *cuts, len(tokens)]):
        ids, values, ends = (each[start:end].tobytes() for each in numbers)
        news = {"prompt_tokens": None if start else prompt_tokens, "closing_tokens": 0 if end == len(tokens) else None}
        each = (
            side_channel.Piece(index, ids, values, "".join(texts[start:end]), ends, **news) for index in range(choices)
        )
        pieces[end] = b"".join(piece.as_comment() for piece in each)
    return pieces


@lru_cache(maxsize=256)
def render(drawn, chat, stream, choices, alternatives, ids, usage, prompt_tokens, interval, with_pieces):
    """A stream's events, or a whole reply in a list of one."""
    steps = generate(*drawn)
    head = {"id": REPLY_ID, "object": "chat.completion", "created": 1798868575, "model": MODEL}
    head["object"] += ".chunk" if stream else ""
    prompt = [100 + index % 50_000 for index in range(prompt_tokens)] if ids else None
    counts = {"prompt_tokens": prompt_tokens, "completion_tokens": len(steps) * choices}
    counts["total_tokens"] = sum(counts.values())

    def choice(index, part, last):
        text = "".join(word(step[0][0]) for step in part)
        body = {"delta": {"content": text}} if stream else {"message": {"role": "assistant", "content": text}}
        logprobs = (
            None if alternatives is None else (chat_logprobs if chat else completion_logprobs)(part, alternatives)
        )
        ending = {"finish_reason": "length", "stop_reason": None} if last else {"finish_reason": None}
        own_ids = {"token_ids": [step[0][0] for step in part] if ids else None}
        return {"index": index, **(body if chat else {"text": text}), "logprobs": logprobs, **ending, **own_ids}

    pieces = dict(pieces_of(drawn, choices, stream, prompt_tokens)) if with_pieces else {}
    stamp = {"system_fingerprint": FINGERPRINT}
    if not stream:
        every = [choice(index, steps, True) for index in range(choices)]
        for holder in [head] if chat else every:
            holder["prompt_token_ids"] = prompt
        return [b"".join(pieces.values()) + encode(head | {"choices": every, **stamp, "usage": counts})]
    role = {"delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}
    chunks = [{"choices": [{"index": index, **role}], "prompt_token_ids": prompt} for index in range(choices * chat)]
    comments = {}
    for start in range(0, len(steps), interval):
        comments[len(chunks)] = b"".join(pieces.pop(end) for end in list(pieces) if end <= start + interval)
        last = start + interval >= len(steps)
        for index in range(choices):
            chunks.append({"choices": [choice(index, steps[start : start + interval], last)]})
            chunks[-1] |= stamp if last and not usage else {}
    chunks += [{"choices": [], "usage": counts, **stamp}] * usage
    events = [comments.get(number, b"") + b"data: %b\n\n" % encode(head | chunk) for number, chunk in enumerate(chunks)]
    return [*events, b"data: [DONE]\n\n"]


def coin_tosses(body, mark, key, raw, rng):
    """A choice in which only two tokens are allowed, and the model takes them for a bent coin's."""
    pair, prompt = body["allowed_token_ids"], np.array(body["prompt"])
    tokens, steps = np.zeros(0, np.int64), []
    for position in range(body["max_tokens"]):
        logits = np.full(VOCABULARY, -np.inf)
        logits[pair] = rng.normal(size=2)
        keyed = mark and is_keyed(prompt, tokens, mark.context_width, mark.dedup)
        row = Draw(int(rng.integers(2**63)), position, mark, key, tokens[-mark.context_width :] if keyed else None)
        tokens = np.append(tokens, draw(logits[None] / body["temperature"], [row]))
        logprobs = log_softmax(logits / (1 if raw else body["temperature"]))
        steps.append({f"token_id:{token}": float(logprobs[token]) for token in (tokens[-1], *pair)})
    own = [next(iter(step.values())) for step in steps]
    return {"token_ids": tokens.tolist(), "logprobs": {"token_logprobs": own, "top_logprobs": steps}}


def refusal(message, param=None):
    error = {"message": message, "type": "BadRequestError", "param": param, "code": 400}
    return web.HTTPBadRequest(text=json.dumps({"error": error}), content_type="application/json")


class ScriptedBackend:
    def __init__(self, options):
        self.keys, self.raw, self.api_key = options.keys, options.raw, options.api_key
        self.settings = {"mark": options.mark, "pace": options.pace, "temperature": 1.0, "enforce": False, "force": {}}
        self.settings |= {
            "models": json.loads(options.models),
            "responses": options.responses,
            "side_channel": options.side_channel,
        }
        self.settings |= {"render": True, "refuses": [], "max_logprobs": 20, "probes": {}, "wrong_keys": []}
        self.settings |= {"tokenizes": False, "off_at_ports": [], "system_first": False, "names_replies": False}
        self.stored, self.rng = set(), np.random.default_rng(0)
        self.seen = {"served": 0, "open": 0, "aborted": 0, "probes": 0, "headers": {}, "body": None, "peak": 0}
        self.fields, self.generated = {}, {"one": 0, "more": 0}
        self.released = asyncio.Event()
        self.used_connections = set()

    @lru_cache(maxsize=4096)  # noqa: B019
    def keyed(self, text):
        mark = Watermark.model_validate_json(text)
        return mark, read_key(self.keys, mark.key)

    async def control(self, request):
        if request.method == "POST":
            self.settings |= await request.json()
            if self.settings.pop("release", False):
                self.released.set()
                self.released = asyncio.Event()
        return web.Response(body=encode(self.seen | {"body": self.fields}), content_type="application/json")

    async def models(self, request):
        if self.api_key and request.headers.get("Authorization") != f"Bearer {self.api_key}":
            return web.json_response({"error": "Unauthorized"}, status=401)
        cards = [
            {"id": name, "object": "model"} | (card if isinstance(card, dict) else {"root": card})
            for name, card in self.settings["models"].items()
        ]
        return web.json_response({"object": "list", "data": cards})

    async def complete(self, request):
        responses = request.path == "/v1/responses"
        if not self.settings.get("generates", True) or (responses and not self.settings["responses"]):
            raise web.HTTPNotFound
        fields = msgspec.json.decode(raw := await request.read(), type=dict[str, msgspec.Raw])
        body = {name: msgspec.json.decode(value) for name, value in fields.items() if name != "messages"}
        probe = body.get("priority") == -(2**31) or "Some random words" in str(body.get("input"))
        self.seen["probes" if probe else "served"] += 1
        length = body.get("max_tokens") or body.get("max_output_tokens") or 60
        self.generated["one" if length == 1 else "more"] += length * (body.get("n") or 1)
        if probe:
            body |= self.settings["probes"]
        else:
            self.seen["headers"], self.fields = dict(request.headers), fields
            body |= self.settings["force"]
        self.seen["open"] += 1
        self.seen["peak"] = max(self.seen["peak"], self.seen["open"])
        try:
            if self.settings["system_first"] and bytes(fields.get("messages", b"")).rfind(b'"system"') > 20:
                raise refusal("System message must be at the beginning.")
            return await self.play(request, body, self.events(request, body, len(raw)), body.get("script", {}))
        except (asyncio.CancelledError, ConnectionError):
            self.seen["aborted"] += 1
            raise
        finally:
            self.seen["open"] -= 1

    async def metrics(self, request):
        return web.Response(
            text=f'vllm:generation_tokens_total{{engine="0"}} {sum(self.generated.values())}.0\n'
            f'vllm:request_generation_tokens_bucket{{engine="0",le="1.0"}} {self.generated["one"]}.0\n'
            f"process_start_time_seconds {STARTED}\n"
        )

    async def render(self, request):
        defaults = [{"sampling_params": {"temperature": self.settings["temperature"]}}]
        return web.json_response(defaults, status=200 if self.settings["render"] else 403)

    async def tokenize(self, request):
        if not self.settings["tokenizes"]:
            return await anything(request)
        return web.json_response({"tokens": [int(each[1:]) for each in (await request.json())["prompt"].split()]})

    def events(self, request, body, size):
        for name in self.settings["refuses"]:
            if body.get(name) or (name in body and request.path == "/v1/responses"):
                raise refusal(f"{name} is not supported by this frontend.", name)
        if max(int(body.get("logprobs") or 0), body.get("top_logprobs") or 0) > self.settings["max_logprobs"]:
            raise refusal("Requested sample logprobs, which is greater than max allowed", "logprobs")
        text = self.settings["mark"]
        if text == "plugin":
            text = (body.get("vllm_xargs") or {}).get("dandyroll", "off")
        elif body.get("watermarking") is False and not self.settings["enforce"]:
            text = "off"
        if request.transport and request.transport.get_extra_info("sockname")[1] in self.settings["off_at_ports"]:
            text = "off"
        try:
            mark, key = (None, 0) if text == "off" else self.keyed(text)
        except ValueError:
            raise refusal("unknown key") from None
        key += bool(mark and mark.key in self.settings["wrong_keys"])
        if len(body.get("allowed_token_ids") or ()) == 2 and request.path == "/v1/completions":
            choices = [coin_tosses(body, mark, key, self.raw, self.rng) for _ in range(body.get("n") or 1)]
            return [encode({"choices": choices})]
        variant = body.get("seed", zlib.crc32(str(body.get("prompt", self.seen["served"])).encode()) % VARIANTS)
        temperature = float(self.settings["temperature"] if body.get("temperature") is None else body["temperature"])
        count = body.get("max_tokens") or body.get("max_output_tokens") or 60
        drawn = mark, key, variant, count, temperature, body.get("top_k") or 0, self.raw
        with_pieces = self.settings["side_channel"] and side_channel.HEADER in request.headers
        if request.path == "/v1/responses":
            *events, last = self.respond(body, generate(*drawn), temperature)
            return [*events, b"".join(pieces_of(drawn, 1, bool(body.get("stream"))).values()) * with_pieces + last]
        chat, usage = "chat" in request.path, bool((body.get("stream_options") or {}).get("include_usage"))
        alternatives = (
            (body.get("top_logprobs") or 0 if body.get("logprobs") else None) if chat else body.get("logprobs")
        )
        prompt_tokens = 100 if size < 10_000 else int(round(size / 4, -3))
        wishes = bool(body.get("stream")), body.get("n") or 1, alternatives, bool(body.get("return_token_ids")), usage
        return render(drawn, chat, *wishes, prompt_tokens, body.get("stream_interval", 1), with_pieces)

    def respond(self, body, steps, temperature):
        if body.get("previous_response_id") not in (None, *self.stored):
            raise web.HTTPNotFound(text='{"error":{"message":"no such response"}}', content_type="application/json")
        self.stored.add(response_id := f"resp_{body.get('request_id') or uuid.uuid4().hex}")
        return scripted_responses.render(response_id, body, steps, temperature)

    async def play(self, request, body, events, script):
        if script.get("drop_reused_connection"):
            if request.transport in self.used_connections:
                request.transport.abort()
                return web.Response()
            self.used_connections.add(request.transport)
        if script.get("hold"):
            await self.released.wait()
        if "delay" in script:
            await asyncio.sleep(script["delay"])
        if "status" in script and (body.get("logprobs") or not script.get("only_with_logprobs")):
            text = script.get("text", '{"error":{"message":"scripted","type":"Scripted","param":null,"code":0}}')
            return web.Response(status=script["status"], text=text, content_type=script.get("type", "application/json"))
        own_id = [(REPLY_ID, f"chatcmpl-{request.headers.get('X-Request-Id')}")] * self.settings["names_replies"]
        for old, new in (*script.get("replace", ()), *own_id):
            events = [event.replace(old.encode(), new.encode()) for event in events]
        if not body.get("stream"):
            response = web.Response(body=events[0], content_type="application/json")
            if script.get("gzip"):
                response.enable_compression(web.ContentCoding.gzip)
            return response

        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        writes = events[: script.get("events")]
        if size := script.get("write_size"):
            whole = b"".join(writes)
            writes = [whole[start : start + size] for start in range(0, len(whole), size)]
        pace = script.get("pace", self.settings["pace"]) * body.get("stream_interval", 1)
        for index, data in enumerate(writes):
            await response.write(data)
            if index == script.get("hold_after"):
                await self.released.wait()
            if pace and index < len(writes) - 3:
                await asyncio.sleep(pace)
        if script.get("end") == "reset":
            await asyncio.sleep(0.1)
            request.transport.abort()
        return response


async def anything(request):
    """Routes that the gateway must keep closed answer here, and so does /v1/embeddings."""
    return web.json_response({"path": request.path})


async def serve(options):
    backend, app = ScriptedBackend(options), web.Application(client_max_size=2**30)
    generate(Watermark(key="a"), 1, 0, 8, 1.0, 0, False)  # compiles
    generating = ("completions", "chat/completions", "responses")
    app.add_routes([web.post(f"/v1/{path}", backend.complete) for path in generating])
    app.add_routes([web.get("/v1/models", backend.models), web.route("*", "/control", backend.control)])
    app.add_routes([web.post("/v1/completions/render", backend.render), web.post("/tokenize", backend.tokenize)])
    app.add_routes([web.get("/metrics", backend.metrics), web.route("*", "/{path:.*}", anything)])
    runner = web.AppRunner(app, access_log=None, handler_cancellation=True)
    await runner.setup()
    context = None
    if options.certificate:
        context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        context.load_cert_chain(options.certificate)
    for port in (*options.more_ports, options.port):
        await web.TCPSite(runner, "127.0.0.1", port, ssl_context=context, backlog=4096).start()
    await asyncio.Event().wait()


class Handle:
    def __init__(self, url, process):
        self.url, self.port, self.process = url, httpx.URL(url).port, process

    def seen(self):
        return httpx.get(f"{self.url}/control", verify=False).json()

    def change(self, **settings):
        httpx.post(f"{self.url}/control", json=settings, verify=False).raise_for_status()


@contextmanager
def scripted_backend(keys, mark="plugin", *flags, port=None):
    """`mark` is plugin, off, or a stock engine's watermark as a dict."""
    port = port or free_port()
    keys.mkdir(parents=True, exist_ok=True)
    mark = mark if isinstance(mark, str) else json.dumps(mark)
    command = [sys.executable, "-m", __name__, "--port", port, "--keys", keys, "--mark", mark, *flags]
    log = keys.parent / f"backend-{port}.log"
    with running(command, log) as process:
        handle = Handle(f"{'https' if '--certificate' in flags else 'http'}://127.0.0.1:{port}", process)

        def answers():
            assert process.poll() is None, log.read_text()
            with suppress(httpx.TransportError):
                return handle.seen()

        wait_until(answers, 300)
        yield handle


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--port", type=int, required=True)
    parser.add_argument("--more-ports", type=int, nargs="*", default=[], help="each stands for another engine")
    parser.add_argument("--keys", type=Path, required=True)
    parser.add_argument("--mark", default="plugin")
    parser.add_argument("--raw", action="store_true", help="report raw log-probabilities")
    parser.add_argument("--pace", type=float, default=0, help="seconds between tokens")
    parser.add_argument("--models", default=json.dumps({MODEL: MODEL}), help="JSON: a name's root, or its whole card")
    parser.add_argument("--responses", action="store_true")
    parser.add_argument(
        "--side-channel", action="store_true", help="use the plugin's side channel where it is asked for"
    )
    parser.add_argument("--api-key")
    parser.add_argument("--certificate")
    uvloop.run(serve(parser.parse_args()))
