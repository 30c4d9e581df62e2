"""What a detection says. Light to import: no compiler."""

from typing import Literal

import msgspec

Verdict = Literal["watermarked", "not_watermarked", "uncertain"]
Test = Literal["text", "spans", "rescored", "informed", "rescored_spans"]


class DetectionError(ValueError):
    """Names the cause, and never quotes a text or a key."""


class Span(msgspec.Struct):
    key: str
    p_value: float
    """After every correction. It vouches for a mark here, not for the exact ends."""
    token_start: int
    token_end: int
    start: int | None = None
    end: int | None = None
    """The part that is sure, in Unicode code points of the text as it was given."""
    outer_start: int | None = None
    outer_end: int | None = None
    """The mark may reach this far."""

    @property
    def bounds(self) -> tuple[int, int]:
        return (self.token_start, self.token_end) if self.start is None or self.end is None else (self.start, self.end)


class Detection(msgspec.Struct):
    verdict: Verdict
    p_value: float
    """After every correction: unmarked text gets this or less at most this often."""
    key: str | None
    """The id of the key that was found; None unless the verdict is `watermarked`."""
    scheme: str | None
    scored_tokens: int
    tokens: int
    reason: str
    alpha: float
    test: Test
    """The test that gave the strongest evidence."""
    p_value_uncorrected: float
    candidates: int
    windows: int
    """Stretches of the text that the search for spans tried, over all candidates."""
    correction: float
    """The factor between the two p-values: the cost of all candidates, tests and windows, and of calibration."""
    calibrated: bool
    spans: list[Span]
    tenants: tuple[str, ...] = ()
    models: tuple[str, ...] = ()
    """Who was served under the key that was found, where that is known."""
    scorer: str | None = None
    """The model that read the text, if one did."""
    restored: bool = False
    """Whether the text looked copied, so that guesses at its first form were tested too."""
    missable_tokens: int | None = None
    """With `not_watermarked`: a marked passage shorter than this could have been missed."""
