"""A vLLM server as the scorer, through `prompt_logprobs`. These are raw in every logprobs mode."""

import ssl
from typing import Any, TypeVar

import httpx
import msgspec
import numpy as np

from dandyroll_engine.detect import DetectionError, Reading, Scorer
from dandyroll_engine.detect.scorer import RIVALS, Messages
from dandyroll_policies.config import Config

Reply = TypeVar("Reply")


class ScorerError(DetectionError):
    """The backend's fault, not the question's. Its own message is left out, as that may quote the text."""


class _RefusedError(ScorerError):
    pass


class _Model(msgspec.Struct):
    id: str
    root: str | None = None
    max_model_len: int | None = None


class _Models(msgspec.Struct):
    data: list[_Model]


class _Tokenized(msgspec.Struct):
    tokens: list[int]


class _Odds(msgspec.Struct):
    logprob: float


class _Choice(msgspec.Struct):
    prompt_logprobs: list[dict[int, _Odds] | None]


class _Completion(msgspec.Struct):
    choices: tuple[_Choice]


class BackendScorer(Scorer):
    def __init__(self, url: str, model: str | None = None, config: Config | None = None) -> None:
        """Without `model`, the first that it serves. One of `config`'s backends is called as the gateway calls it."""
        url = url.rstrip("/").removesuffix("/v1")
        backend = next((each for each in config.settings.backends if each.url == url), None) if config else None
        api_key = config.backend_api_keys.get(url) if config else None
        ca_file = config.folder / backend.ca_file if config and backend and backend.ca_file else None
        self._client = httpx.Client(
            base_url=url,
            headers={"authorization": f"Bearer {api_key}"} if api_key else {},
            verify=url.startswith("https") and ssl.create_default_context(cafile=ca_file),
            timeout=httpx.Timeout(120, connect=5),
            trust_env=False,
        )
        served = [each for each in self._call("/v1/models", None, _Models).data if model in (None, each.id)]
        if not served:
            raise DetectionError("the scorer's backend does not serve that model")
        self.name, self.window = served[0].id, (served[0].max_model_len or 2048) - 1
        self.tokenizer = (backend and backend.tokenizer) or served[0].root or self.name

    def chat_tokens(self, messages: Messages) -> list[int] | None:
        try:
            return self._tokenize(messages=messages, add_generation_prompt=True)
        except _RefusedError:
            return None

    def plain_tokens(self, prompt: str) -> list[int]:
        return self._tokenize(prompt=prompt)

    def read_window(self, context: list[int], tokens: list[int]) -> Reading:
        body = {"model": self.name, "prompt": context + tokens, "max_tokens": 1, "prompt_logprobs": RIVALS}
        rows = self._call("/v1/completions", body, _Completion).choices[0].prompt_logprobs[len(context) :]
        if len(rows) != len(tokens) or not all(row and token in row for token, row in zip(tokens, rows, strict=True)):
            raise ScorerError("the scorer's prompt_logprobs do not match the text")
        shape = len(tokens), RIVALS
        reading = Reading(np.empty(len(tokens)), np.zeros(shape, np.int64), np.full(shape, -np.inf))
        for position, (token, row) in enumerate(zip(tokens, rows, strict=True)):
            odds = {other: entry.logprob for other, entry in (row or {}).items()}
            reading.logprobs[position] = odds.pop(token)
            rivals = sorted(odds, key=odds.__getitem__, reverse=True)[:RIVALS]
            reading.rivals[position, : len(rivals)] = rivals
            reading.rival_logprobs[position, : len(rivals)] = [odds[rival] for rival in rivals]
        return reading

    def _tokenize(self, **fields: Any) -> list[int]:
        return self._call("/tokenize", {"model": self.name} | fields, _Tokenized).tokens

    def _call(self, path: str, body: object, shape: type[Reply]) -> Reply:
        try:
            response = self._client.request("GET" if body is None else "POST", path, json=body)
            if not response.is_success:
                kind = _RefusedError if response.status_code == 400 else ScorerError
                raise kind(f"the scorer answered {path} with status {response.status_code}")
            return msgspec.json.decode(response.content, type=shape)
        except (httpx.HTTPError, msgspec.DecodeError) as error:
            raise ScorerError(f"the scorer failed on {path}: {type(error).__name__}") from None


def backend_serving(model: str, config: Config) -> BackendScorer:
    failure = DetectionError("scorer: no backend serves that model")
    for backend in config.settings.backends:
        try:
            return BackendScorer(backend.url, model, config)
        except ScorerError as error:
            failure = error
        except DetectionError:
            continue
    raise failure
