"""The Marker of a GPU and that of a CPU."""

from typing import TYPE_CHECKING

import numpy as np
import torch
from vllm.v1.worker.gpu.buffer_utils import UvaBackedTensor

from dandyroll_engine.arrays import Ints
from dandyroll_engine.kernels import cpu, gpu
from dandyroll_engine.kernels.batch import Batch, Requests
from dandyroll_engine.kernels.gpu import GpuDraw

if TYPE_CHECKING:
    from dandyroll_engine.watermark import Watermark


class GpuMarker:
    kernels = "Triton"

    def __init__(self, slots: int, device: torch.device) -> None:
        self._table = UvaBackedTensor((slots, gpu.COLUMNS.value), dtype=torch.int64)
        self._synthid = np.zeros(slots, bool)
        self._draw = GpuDraw(device)

    def assign(self, slot: int, mark: "Watermark | None", key: int, near_ties: bool) -> None:
        self._table.np[slot] = 0 if mark is None else gpu.table_row(mark, key, near_ties)
        self._synthid[slot] = mark is not None and mark.scheme == "synthid"

    def upload(self) -> None:
        self._table.copy_to_uva()

    def draw(self, drawn: torch.Tensor, batch: Batch, requests: Requests, slots: Ints | None) -> None:
        self._draw(drawn, batch, requests, self._table.gpu, synthid=slots is None or bool(self._synthid[slots].any()))


class CpuMarker:
    kernels = "numba"

    def __init__(self) -> None:
        self._marks: dict[int, tuple[Watermark | None, int, bool]] = {}

    def assign(self, slot: int, mark: "Watermark | None", key: int, near_ties: bool) -> None:
        self._marks[slot] = mark, key, near_ties

    def upload(self) -> None:
        pass

    def draw(self, drawn: torch.Tensor, batch: Batch, requests: Requests, slots: Ints | None) -> None:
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
            how = cpu.next_row(prompt, output, int(seeds[slot]), mark, key, near_ties)
            drawn[row] = int(cpu.draw(batch.logits[row : row + 1].float().numpy(), [how])[0])
