"""The hooks in vLLM's sampler. Marked requests are drawn by our kernels, all others by vLLM as ever.

The logits go back as they came, truncated and without noise, so log-probabilities stay those of the
unmarked distribution.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor
from vllm.v1.sample.ops.topk_topp_sampler import apply_top_k_top_p
from vllm.v1.worker.gpu.buffer_utils import UvaBackedTensor

from dandyroll_engine.arrays import Ints
from dandyroll_engine.kernels import cpu, gpu
from dandyroll_engine.kernels.batch import Batch, Marker, Requests
from dandyroll_engine.sampling import NEAR_TIES_XARG

if TYPE_CHECKING:
    from dandyroll_engine.watermark import Watermark

_NOT_OURS = -2  # -1 is a placeholder among drafts


class GpuMarker:
    """Keeps the marks in a table on the device, and draws a whole batch with one launch."""

    kernels = "Triton"

    def __init__(self, slots: int, device: torch.device) -> None:
        self._table = UvaBackedTensor((slots, gpu.COLUMNS.value), dtype=torch.int64)
        self._synthid = np.zeros(slots, bool)
        self._draw = gpu.GpuDraw(device)

    def assign(self, slot: int, mark: "Watermark | None", key: int, near_ties: bool) -> None:
        self._table.np[slot] = 0 if mark is None else gpu.table_row(mark, key, near_ties)
        self._synthid[slot] = mark is not None and mark.scheme == "synthid"

    def upload(self) -> None:
        self._table.copy_to_uva()

    def draw(self, drawn: Tensor, batch: Batch, requests: Requests, slots: Ints | None) -> None:
        self._draw(drawn, batch, requests, self._table.gpu, synthid=slots is None or bool(self._synthid[slots].any()))


class CpuMarker:
    """Keeps the marks as they are, and draws row by row."""

    kernels = "numba"

    def __init__(self) -> None:
        self._marks: dict[int, tuple[Watermark | None, int, bool]] = {}

    def assign(self, slot: int, mark: "Watermark | None", key: int, near_ties: bool) -> None:
        self._marks[slot] = mark, key, near_ties

    def upload(self) -> None:
        pass

    def draw(self, drawn: Tensor, batch: Batch, requests: Requests, slots: Ints | None) -> None:
        seeds, histories, lengths, prompt_lengths = (tensor.numpy() for tensor in requests)
        for row, (slot, position) in enumerate(zip(batch.slots.tolist(), batch.positions.tolist(), strict=True)):
            mark, key, near_ties = self._marks.get(slot, (None, 0, False))
            if mark is None:
                continue
            text = histories[slot, : min(position + 1, lengths[slot])].astype(np.int64)
            if batch.inputs is not None:
                drafts = position + 1 - len(text)
                text = np.append(text, batch.inputs[row + 1 - drafts : row + 1].numpy())
            prompt, output = text[: prompt_lengths[slot]], text[prompt_lengths[slot] :]
            how = cpu.next_draw(prompt, output, int(seeds[slot]), mark, key, near_ties)
            drawn[row] = int(cpu.draw(batch.logits[row : row + 1].float().numpy(), [how])[0])


class SamplerHooks:
    """Wraps the methods of vLLM's sampler that add a request, draw a token and verify drafts."""

    warming_up = True
    """vLLM's warm-up requests are unmarked. Until they are over, our kernels run too, and so get compiled."""

    def __init__(
        self,
        sampler: Any,
        rejection_sampler: Any,
        marker: Marker,
        look_up: "Callable[[Any], tuple[Any, Watermark | None, int]]",
    ) -> None:
        self._sampler, self._marker, self._look_up = sampler, marker, look_up
        self._marked = np.zeros(sampler.sampling_states.max_num_reqs, bool)
        self._stock_add_request, sampler.add_request = sampler.add_request, self._add_request
        self._stock_upload, sampler.apply_staged_writes = sampler.apply_staged_writes, self._upload
        self._stock_sample, sampler._sample_random = sampler._sample_random, self._sample
        if rejection_sampler is not None:
            from vllm.v1.worker.gpu.spec_decode import rejection_sampler as module

            self._stock_verify, rejection_sampler._verify = rejection_sampler._verify, self._verify
            self._stock_reject, module.rejection_sample = module.rejection_sample, self._reject

    def _add_request(self, slot: int, *rest: Any) -> None:
        params, mark, key = self._look_up(rest[-1])
        self._marked[slot] = mark is not None
        self._marker.assign(slot, mark, key, bool((params.extra_args or {}).get(NEAR_TIES_XARG)))
        self._stock_add_request(slot, *rest[:-1], params)

    def _upload(self) -> None:
        self._stock_upload()
        self._marker.upload()

    def _draw(self, drawn: Tensor, batch: Batch, slots: Ints) -> None:
        # vLLM rotates these buffers, so they are looked up afresh.
        states, seeds = self._sampler.req_states, self._sampler.sampling_states.seeds
        requests = Requests(seeds.gpu, states.all_token_ids.gpu, states.total_len.gpu, states.prompt_len.gpu)
        self._marker.draw(drawn, batch, requests, None if self.warming_up else slots)

    def _sample(
        self, logits: Tensor, row_slots: Tensor, slots: Ints, positions: Tensor,
        top_k: Tensor | None, top_p: Tensor | None, fused: bool,
    ) -> tuple[Tensor, Tensor]:  # fmt: skip
        marked = np.count_nonzero(self._marked[slots])
        if marked == len(slots):
            logits = apply_top_k_top_p(logits, top_k, top_p)
            drawn = torch.empty(len(logits), dtype=torch.int64, device=logits.device)
        else:
            # vLLM's fused draw does not hand back the truncated logits.
            drawn, logits = self._stock_sample(logits, row_slots, slots, positions, top_k, top_p, fused and not marked)
        if marked or self.warming_up:
            self._draw(drawn, Batch(logits, row_slots, positions), slots)
        return drawn, logits

    def _verify(self, *arguments: Any, **options: Any) -> Any:
        self._verifying: Ints = arguments[6]  # the batch's slots on the host, which `_reject` is not given
        return self._stock_verify(*arguments, **options)

    def _reject(self, *arguments: Any, **options: Any) -> tuple[Tensor, Tensor]:
        """Verify a step's drafts. Each row draws the token that it would have drawn without them."""
        logits, _, inputs, row_bounds, positions, _, row_slots, _, _, _, most_drafts = arguments[:11]
        marked = np.count_nonzero(self._marked[self._verifying])
        if not marked and not self.warming_up:
            return self._stock_reject(*arguments, **options)  # type: ignore[no-any-return]

        drawn = torch.full((len(logits),), _NOT_OURS, dtype=torch.int64, device=logits.device)
        self._draw(drawn, Batch(logits, row_slots, positions, inputs), self._verifying)
        tokens, counts = _up_to_the_first_wrong_draft(drawn, inputs, row_bounds, most_drafts)
        if marked == len(self._verifying):
            return tokens, counts
        stock_tokens, stock_counts = self._stock_reject(*arguments, **options)
        ours = tokens[:, 0] != _NOT_OURS
        return torch.where(ours[:, None], tokens, stock_tokens), torch.where(ours, counts, stock_counts)


def _up_to_the_first_wrong_draft(
    drawn: Tensor, inputs: Tensor, row_bounds: Tensor, most_drafts: int
) -> tuple[Tensor, Tensor]:
    """Return each request's tokens and how many of them stand. A row's draft is the next row's input."""
    last = row_bounds[1:, None] - 1
    rows = torch.minimum(row_bounds[:-1, None] + torch.arange(most_drafts + 1, device=drawn.device), last)
    tokens = drawn[rows]
    right = (tokens[:, :-1] == inputs[rows[:, 1:]]) & (rows[:, :-1] < last)
    return tokens, right.cumprod(dim=1).sum(dim=1, dtype=torch.int32) + 1
