"""The marked draw on a GPU: one launch for a batch, a second if it holds SynthID, and nothing read back."""

import torch

from dandyroll_engine.kernels.batch import Batch, Requests
from dandyroll_engine.kernels.gpu_race import race_kernel
from dandyroll_engine.kernels.gpu_tournament import tournament_kernel

BLOCK = 4096
RACE_OPTIONS = {"num_warps": 8, "maxnreg": 128}  # two programs fit on a multiprocessor
TOURNAMENT_OPTIONS = {"num_warps": 16}

_PROGRAMS = 128  # about one a multiprocessor
_MOST_PROGRAMS_A_ROW = 16  # each repeats the row's dedup


class GpuDraw:
    """Owns the kernels' scratch memory, so it serves one stream."""

    def __init__(self, device: torch.device, block: int = BLOCK) -> None:
        self._block = block
        self._boards = torch.zeros(0, dtype=torch.int64, device=device)
        self._lists = torch.empty(0, dtype=torch.int32, device=device)

    def __call__(
        self, drawn: torch.Tensor, batch: Batch, requests: Requests, marks: torch.Tensor, *, synthid: bool
    ) -> None:
        """Write the token of each marked row into `drawn`, and leave the other rows as they are.

        `marks` holds a `gpu_rows.table_row` for each slot. `synthid` says whether any row may use that scheme.
        """
        logits, slots, positions, inputs = batch
        if logits.stride(1) != 1:
            logits = logits.contiguous()
        rows, vocabulary = logits.shape
        shared = (
            drawn, logits, logits.stride(0), vocabulary, slots.contiguous(), positions.contiguous(), inputs,
            marks, requests.seeds, requests.histories, requests.histories.stride(0), requests.lengths,
        )  # fmt: skip

        if self._boards.numel() < 2 * rows:
            self._boards = self._boards.new_zeros(2 * rows)
        grid = rows, max(1, min(_PROGRAMS // rows, _MOST_PROGRAMS_A_ROW, -(-vocabulary // self._block)))
        race_kernel[grid](*shared, requests.prompt_lengths, self._boards, BLOCK=self._block, **RACE_OPTIONS)

        if synthid:
            programs = min(rows, _PROGRAMS)
            if self._lists.numel() < 3 * programs * vocabulary:
                self._lists = self._lists.new_empty(3 * programs * vocabulary)
            tournament_kernel[(programs,)](*shared, self._lists, rows, BLOCK=self._block, **TOURNAMENT_OPTIONS)
