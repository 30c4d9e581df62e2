"""What a detection says, and the one rule that decides its verdict."""

from collections.abc import Callable
from typing import Literal, NamedTuple

import msgspec

from dandyroll_engine import DetectionError

Verdict = Literal["watermarked", "not_watermarked", "uncertain"]
Doubt = Literal["unread", "untried", "odd_form", "near_miss", "too_little", "screened"]
Test = Literal["text", "spans", "rescored", "informed", "rescored_spans", "mixture"]
"""`text`, `spans` and a group's `mixture` need no scorer. `informed` is `rescored` with prompt and sampling known."""

DEFAULT_ALPHA = 0.001
MAX_ALPHA = 0.05
"""The highest false-positive rate that is accepted. A p-value up to this is a near miss, and clears no text."""

_FOUND = (
    "A model wrote some or all of this under the key that was found. "
    "That does not show who asked for it, or that nobody edited it."
)


class Span(msgspec.Struct):
    """A run of sentences that each show the mark. Spans of one marked passage have the same outer bounds."""

    key: str
    p_value: float
    """The passage's p-value after every correction. It vouches for a mark there, not for the exact ends."""
    token_start: int
    token_end: int
    start: int | None = None
    end: int | None = None
    """The sure part, in Unicode code points of the text as given. Empty if no single sentence shows the mark."""
    outer_start: int | None = None
    outer_end: int | None = None
    """The passage may reach this far."""

    @property
    def bounds(self) -> tuple[int, int]:
        return (self.token_start, self.token_end) if self.start is None or self.end is None else (self.start, self.end)


class Detection(msgspec.Struct):
    """The verdict on one text, with the statistics behind it."""

    verdict: Verdict
    reason: str
    alpha: float
    """The false-positive rate that the verdict was held to."""
    doubt: Doubt | None = None
    """With `uncertain`: the kind of cause."""
    p_value: float = 1
    """After every correction: unmarked text gets this or less at most this often."""
    key: str | None = None
    """The id of the key that was found. This and the next five fields are empty unless one was."""
    scheme: str | None = None
    parameters: dict[str, int | float | bool] = {}
    """The context width and the scheme's own parameters."""
    tokenizer: str | None = None
    tenants: tuple[str, ...] = ()
    models: tuple[str, ...] = ()
    scored_tokens: int = 0
    tokens: int = 0
    test: Test = "text"
    """The test that gave the strongest evidence."""
    p_value_uncorrected: float = 1
    candidates: int = 0
    windows: int = 0
    """The stretches that the search for spans tried, over all candidates."""
    correction: float = 1
    """The factor between the two p-values: the cost of all candidates, tests and windows, and of calibration."""
    calibrated: bool = False
    spans: list[Span] = []
    scorer: str | None = None
    """The model that re-scored the text, if one did."""
    restored: bool = False
    """Whether the text looked copied, so that guesses at its original form were tested too."""
    missable_tokens: int | None = None
    """With `not_watermarked`: a marked passage shorter than this could have been missed."""
    untested: list[str] = []
    """The parts of the input that were not read, and the keys that could not be tried."""


class Power(NamedTuple):
    """The finding that the tests were strong enough to find a mark."""

    claim: str
    """Sentences that say which marks they would have found, and which not."""
    missable_tokens: int | None = None


class Grounds(NamedTuple):
    """What a denial, the verdict `not_watermarked`, rests on. No field has a default, so none can be left out."""

    unread: tuple[str, ...]
    """The parts of the input that were not examined."""
    odd_form: str | None
    """Why the text is not in a form that a model writes, if it is not."""
    untried: tuple[str, ...]
    """The keys that the asker may know of and that were not ruled out."""
    power: Power | str
    """Which marks the tests would have found, or a clause that says why they could have missed one."""


def decide(p_value: float, alpha: float, grounds: Callable[[], Grounds]) -> Detection:
    """Give the verdict on a text or a group, without the statistics behind it. Nothing else grants `not_watermarked`.

    `grounds` is called only if no mark was found.
    """
    if p_value <= alpha:
        return Detection("watermarked", _FOUND, alpha, p_value=p_value)
    unread, odd_form, untried, power = grounds()
    p_value = min(p_value, 1.0)

    def uncertain(doubt: Doubt, cause: str) -> Detection:
        reason = f"No mark was found, but {cause}."
        return Detection("uncertain", reason, alpha, doubt, p_value, untested=[*unread, *untried])

    if unread:
        return uncertain("unread", f"not all of the input could be read: {unread[0]}")
    if untried:  # their ids are left out, since a reason is also shown to outsiders
        return uncertain("untried", "not every key could be ruled out")
    if odd_form:
        return uncertain("odd_form", odd_form)
    if not p_value > MAX_ALPHA:
        return uncertain("near_miss", "it was a near miss")
    if isinstance(power, str):
        return uncertain("too_little", power)
    reason = f"{power.claim} That does not show that a person wrote it."
    return Detection("not_watermarked", reason, alpha, p_value=p_value, missable_tokens=power.missable_tokens)


def check_alpha(alpha: float) -> float:
    """Return a false-positive rate, or refuse one that would make a verdict meaningless."""
    if not 1e-30 <= alpha <= MAX_ALPHA:
        raise DetectionError(
            f"the false-positive rate must be from 1e-30 to {MAX_ALPHA} (1 in {1 / MAX_ALPHA:.0f}), since a higher one "
            f"would accuse too many unmarked texts; the default is {DEFAULT_ALPHA}",
            "alpha",
        )
    return alpha
