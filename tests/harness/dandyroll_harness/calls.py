"""Requests to a gateway in front of the scripted backend."""

import asyncio
import json
from collections import Counter

import aiohttp
import httpx
from prometheus_client.parser import text_string_to_metric_families

from dandyroll_harness.gateway import api_token
from dandyroll_harness.scripted_backend import MODEL

CHAT = "/v1/chat/completions"


def body(**fields):
    return {"model": MODEL, "messages": [{"role": "user", "content": "Tell me a story."}], **fields}


def headers(tenant="acme"):
    return {"Authorization": f"Bearer {api_token(tenant)}"}


_client = httpx.Client(timeout=60, limits=httpx.Limits(max_keepalive_connections=0))


def chat(gateway, tenant="acme", extra_headers=None, **fields):
    return _client.post(gateway.url + CHAT, json=body(**fields), headers=headers(tenant) | (extra_headers or {}))


def receipt(gateway, reply, tenant="acme"):
    return gateway.receipt(tenant, reply.headers["x-request-id"])


def events(reply):
    """Parsed, but for the closing [DONE]."""
    data = [line[6:] for line in reply.text.split("\n") if line.startswith("data: ")]
    return [line if line == "[DONE]" else json.loads(line) for line in data]


def session():
    return aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), timeout=aiohttp.ClientTimeout(total=300))


async def many(urls, count, concurrency, tenant="acme", until=lambda: False, **fields):
    """Sends `count` requests, taking the gateways in turn. Returns the statuses, and the ids of the 200s."""
    statuses, ids, numbers = Counter(), [], iter(range(count))

    async def client():
        for number in numbers:
            if until():
                return
            async with http.post(
                urls[number % len(urls)] + CHAT, json=body(**fields), headers=headers(tenant)
            ) as reply:
                await reply.read()
                statuses[reply.status] += 1
                if reply.status == 200:
                    ids.append(reply.headers["x-request-id"])

    async with session() as http:
        await asyncio.gather(*(client() for _ in range(concurrency)))
    return statuses, ids


def metric(port, name, **labels):
    """The sum of the samples that match."""
    families = text_string_to_metric_families(_client.get(f"http://127.0.0.1:{port}/metrics").text)
    samples = (sample for family in families for sample in family.samples)
    return sum(sample.value for sample in samples if sample.name == name and labels.items() <= sample.labels.items())
