"""One sampling step of an engine, as tensors on its device, and what draws its marked rows."""

from typing import TYPE_CHECKING, NamedTuple, Protocol

from torch import Tensor

from dandyroll_engine.arrays import Ints

if TYPE_CHECKING:
    from dandyroll_engine.watermark import Watermark


class Batch(NamedTuple):
    """The tokens to draw, one in each row. Under speculation a request has several, in order."""

    logits: Tensor
    """(rows, vocabulary), with temperature and truncation applied. Never written to."""
    slots: Tensor
    """(rows,): each row's request, or a negative number for padding."""
    positions: Tensor
    """(rows,): the index, in prompt plus output, of the last token before the one to draw."""
    inputs: Tensor | None = None
    """(rows,): that token, if it may be a draft and so not yet in the history."""


class Requests(NamedTuple):
    """The running requests. Each tensor has a row for each slot."""

    seeds: Tensor
    histories: Tensor
    """(slots, longest): the prompt, then the output."""
    lengths: Tensor
    prompt_lengths: Tensor


class Marker(Protocol):
    """Keeps each request's mark and key in the form that a device's kernels want, and draws with them."""

    kernels: str

    def assign(self, slot: int, mark: "Watermark | None", key: int, near_ties: bool) -> None:
        """Give a slot its mark. With `near_ties`, positions that are not keyed take the likeliest token."""

    def upload(self) -> None:
        """Send a step's assignments to the device."""

    def draw(self, drawn: Tensor, batch: Batch, requests: Requests, slots: Ints | None) -> None:
        """Overwrite the tokens of the marked rows. `slots` is the batch's requests, or None to compile every kernel."""
