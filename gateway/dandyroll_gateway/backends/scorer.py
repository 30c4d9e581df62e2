"""A vLLM server as the scorer, through `prompt_logprobs`. These are raw in every logprobs mode."""

import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from typing import Any, ClassVar, TypeVar

import httpx
import msgspec
import numpy as np

from dandyroll_engine.detect import DetectionError, Reading, Scorer
from dandyroll_engine.detect.scorer import RIVALS, Messages
from dandyroll_gateway.backends.protocol import Access, Card, Completion, ModelList, tokenizer_of
from dandyroll_policies.config import Config

Reply = TypeVar("Reply")

_LISTING_SECONDS = 3


class ScorerError(DetectionError):
    """The backend failed to score. Its own message is left out, as that may quote the text."""


class _RefusedError(ScorerError):
    """The backend answered 400."""


class _Tokenized(msgspec.Struct):
    tokens: list[int]


class BackendScorer(Scorer):
    """One model of a vLLM server."""

    turns: ClassVar[AbstractContextManager[object]] = nullcontext()
    """Held while a backend reads. Processes that work side by side put a semaphore here."""

    def __init__(self, client: httpx.Client, card: Card, tokenizer: str) -> None:
        self._client, self.name, self.tokenizer = client, card["id"], tokenizer
        self.window = (length if isinstance(length := card.get("max_model_len"), int) and length else 2048) - 1

    def chat_tokens(self, messages: Messages) -> list[int] | None:
        try:
            return self._tokenize(messages=messages, add_generation_prompt=True)
        except _RefusedError:
            return None

    def plain_tokens(self, prompt: str) -> list[int]:
        return self._tokenize(prompt=prompt)

    def read_window(self, context: list[int], tokens: list[int]) -> Reading:
        body = {"model": self.name, "prompt": context + tokens, "max_tokens": 1, "prompt_logprobs": RIVALS}
        with self.turns:
            reply = _call(self._client, "/v1/completions", body, Completion)
        rows = [row or {} for row in reply.choices[0].prompt_logprobs or ()][len(context) :]
        if len(rows) != len(tokens) or not all(token in row for token, row in zip(tokens, rows, strict=True)):
            raise ScorerError("the scorer's prompt_logprobs do not match the text")
        shape = len(tokens), RIVALS
        reading = Reading(np.empty(len(tokens)), np.zeros(shape, np.int64), np.full(shape, -np.inf))
        for position, (token, row) in enumerate(zip(tokens, rows, strict=True)):
            odds = {other: entry.logprob for other, entry in row.items()}
            reading.logprobs[position] = odds.pop(token)
            rivals = sorted(odds, key=odds.__getitem__, reverse=True)[:RIVALS]
            reading.rivals[position, : len(rivals)] = rivals
            reading.rival_logprobs[position, : len(rivals)] = [odds[rival] for rival in rivals]
        return reading

    def _tokenize(self, **fields: Any) -> list[int]:
        return _call(self._client, "/tokenize", {"model": self.name} | fields, _Tokenized).tokens


def _call(client: httpx.Client, path: str, body: object, shape: type[Reply]) -> Reply:
    try:
        timeout = httpx.Timeout(120, connect=5) if body else _LISTING_SECONDS
        response = client.request("POST" if body else "GET", path, json=body, timeout=timeout)
        if not response.is_success:
            kind = _RefusedError if response.status_code == 400 else ScorerError
            raise kind(f"the scorer answered {path} with status {response.status_code}")
        return msgspec.json.decode(response.content, type=shape)
    except (httpx.HTTPError, msgspec.DecodeError) as error:
        raise ScorerError(f"the scorer failed on {path}: {type(error).__name__}") from None


def scorers_at(url: str, config: Config | None = None) -> dict[str, BackendScorer]:
    """Return a scorer for each model at this url. One of `config`'s backends is called as the gateway calls it."""
    url = url.rstrip("/").removesuffix("/v1")
    declared = next((each.tokenizer for each in config.settings.backends if each.url == url), None) if config else None
    client = httpx.Client(**Access.of(url, config).httpx_options)
    cards = {card["id"]: card for card in _call(client, "/v1/models", None, ModelList).data}
    return {name: BackendScorer(client, card, declared or tokenizer_of(name, cards)) for name, card in cards.items()}


def scorers_of(config: Config) -> dict[str, BackendScorer]:
    """Return a scorer for each model that is served now. Each call may choose other backends, to spread the work."""

    def answering(url: str) -> dict[str, BackendScorer]:
        try:
            return scorers_at(url, config)
        except ScorerError:
            return {}

    urls = [backend.url for backend in config.settings.backends]
    with ThreadPoolExecutor(16) as threads:
        found = threads.map(answering, random.sample(urls, len(urls)))
        return dict(sorted({name: scorer for scorers in found for name, scorer in scorers.items()}.items()))
