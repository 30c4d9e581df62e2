"""One sampling step of an engine, as tensors on its device."""

from typing import NamedTuple

from torch import Tensor


class Batch(NamedTuple):
    """One row a token to draw. Under speculation a request has several, in order."""

    logits: Tensor
    """(rows, vocabulary), with temperature and truncation applied. Never written to."""
    slots: Tensor
    """(rows,): each row's request, or a negative number for padding."""
    positions: Tensor
    """(rows,): the index, in prompt plus output, of the last token before the one to draw."""
    inputs: Tensor | None = None
    """(rows,): that token, if it may be a draft and so not yet in the history."""


class Requests(NamedTuple):
    """By slot."""

    seeds: Tensor
    histories: Tensor
    """(slots, longest): the prompt, then the output."""
    lengths: Tensor
    prompt_lengths: Tensor
