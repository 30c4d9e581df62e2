"""A transformers model that reads the new tokens of many sequences in one pass, packed without padding."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numba
import numpy as np
import torch
from transformers import AttentionInterface, AutoModelForCausalLM

from dandyroll_engine.kernels.cpu import Logits, f32

_ATTENTION = "dandyroll_packed"


class Feed(NamedTuple):
    """A whole prompt from position 0, or one token after it."""

    tokens: list[int]
    start: int
    cache: Logits
    """(layers, keys and values, heads, positions, head size)"""


class Model:
    def __init__(self, name: str) -> None:
        AttentionInterface.register(_ATTENTION, _attend)
        self._network: Any = AutoModelForCausalLM.from_pretrained(
            name, dtype=torch.float32, attn_implementation=_ATTENTION
        )
        self._config = self._network.config
        self.vocabulary: int = self._config.vocab_size
        # Attention here sees a whole sequence, which is the same as a sliding window only until that is full.
        self.max_length: int = getattr(self._config, "sliding_window", None) or self._config.max_position_embeddings
        self.generation_defaults: dict[str, Any] = self._network.generation_config.to_diff_dict()

    def new_cache(self, positions: int) -> Logits:
        """Return an empty cache for one sequence. The system gives it memory only as it fills."""
        config = self._config
        head_size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        heads = getattr(config, "num_key_value_heads", config.num_attention_heads)
        return np.empty((config.num_hidden_layers, 2, heads, positions, head_size), f32)

    @torch.inference_mode()
    def read(self, feeds: Sequence[Feed]) -> torch.Tensor:
        """Return the hidden state after each token fed, in order."""
        tokens = [token for feed in feeds for token in feed.tokens]
        positions = [feed.start + offset for feed in feeds for offset in range(len(feed.tokens))]
        output = self._network.base_model(
            torch.tensor([tokens]), position_ids=torch.tensor([positions]), use_cache=False, feeds=feeds
        )
        hidden: torch.Tensor = output.last_hidden_state[0]
        return hidden

    @torch.inference_mode()
    def logits(self, hidden: torch.Tensor) -> Logits:
        logits: Logits = self._network.get_output_embeddings()(hidden).numpy()
        return logits


def _attend(
    module: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: None,
    *, scaling: float, feeds: Sequence[Feed], **_: Any,
) -> tuple[torch.Tensor, None]:  # fmt: skip
    """Attend within each feed. Takes (1, heads, tokens, head size), and gives (1, tokens, heads, head size)."""
    queries, keys, values = (part[0].transpose(0, 1).contiguous().numpy() for part in (query, key, value))
    output, at = np.empty_like(queries), 0
    for tokens, start, cache in feeds:
        layer, span = cache[module.layer_idx], slice(at, at + len(tokens))
        if len(tokens) == 1:
            _attend_one(queries[at], keys[at], values[at], layer, start, scaling, output[at])
        else:
            layer[0, :, : len(tokens)], layer[1, :, : len(tokens)] = key[0, :, span], value[0, :, span]
            attended = torch.nn.functional.scaled_dot_product_attention(
                query[:, :, span], key[:, :, span], value[:, :, span], is_causal=True, scale=scaling, enable_gqa=True
            )
            output[span] = attended[0].transpose(0, 1)
        at = span.stop
    return torch.from_numpy(output)[None], None


# Compiled because a call into torch for each sequence and layer costs more than the arithmetic.
@numba.njit(cache=True, nogil=True, error_model="numpy", fastmath={"reassoc", "contract"})  # type: ignore[untyped-decorator]
def _attend_one(
    query: Logits, key: Logits, value: Logits, layer: Logits, position: int, scaling: float, output: Logits
) -> None:
    layer[0, :, position], layer[1, :, position] = key, value
    heads, size = query.shape
    scores = np.empty(position + 1, f32)
    for head in range(heads):
        shared = head // (heads // len(key))
        keys, values, asked, mixed = layer[0, shared], layer[1, shared], query[head], output[head]
        for past in range(position + 1):
            score = f32(0)
            for i in range(size):
                score += asked[i] * keys[past, i]
            scores[past] = score * f32(scaling)
        top, total = scores.max(), f32(0)
        for past in range(position + 1):
            scores[past] = np.exp(scores[past] - top)
            total += scores[past]
        mixed[:] = 0
        for past in range(position + 1):
            share = scores[past] / total
            for i in range(size):
                mixed[i] += share * values[past, i]
