"""The expert's check: with the key, repeat a signed find offline and compare the key with its commitment."""

import re
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import NamedTuple

import msgspec

from dandyroll_engine.detect import Candidate, DetectionError, Detector, Scorer, Watermark
from dandyroll_engine.detect.tokens import Content
from dandyroll_engine.detect.verdict import MAX_ALPHA
from dandyroll_engine.keys import commitment_of
from dandyroll_gateway.attribution.result import Result
from dandyroll_gateway.attribution.signed import SignedResult, about
from dandyroll_gateway.attribution.wording import chance
from dandyroll_gateway.audit.words import counted
from dandyroll_gateway.documents.files import read_document
from dandyroll_gateway.ledger.key_history import Commitment


class Check(NamedTuple):
    """One thing that was checked, and what came of it."""

    holds: bool
    finding: str


def check_commitment(signed: SignedResult, commitments: Sequence[Commitment]) -> Check:
    """Look for the result's commitment in an older bundle or list. This needs no key."""
    if not (history := signed.result.key_history):
        return Check(False, "The result names no commitment.")
    return _among(history.commitment, commitments)


def reproduce(
    signed: SignedResult,
    text: bytes,
    secret: int,
    commitments: Sequence[Commitment] | None = None,
    *,
    tokenizer: str | None = None,
    scorer: Scorer | None = None,
) -> list[Check]:
    """Check that `secret` is the committed key, and that the text carries its mark. The find stands if all checks hold.

    `commitments` are those of an older bundle. `tokenizer` replaces the one that the result names.
    """
    about([signed], text)
    result = signed.result
    if not isinstance(result, Result):
        raise DetectionError("this result has only a verdict; ask for an auditor's, which names the key and the scheme")
    if not result.key or result.group:
        raise DetectionError("only a find in one text can be repeated here; for others use `dandyroll detect --keys`")
    value, checks = commitment_of(result.key, secret), []
    if result.key_history:
        same = value == result.key_history.commitment
        checks.append(Check(same, f"The key {'is' if same else 'is not'} the one whose commitment the result names."))
    if commitments is not None:
        checks.append(_among(value, commitments))

    mark = Watermark.model_validate({"key": result.key, "scheme": result.scheme, **result.parameters})
    tokenizer = tokenizer or result.tokenizer or next(iter(result.searched.tokenizers), None)
    detector = Detector([Candidate(mark, secret, tokenizer)], scorer=scorer, spans=result.windows > 0)
    alone = detector.p_values(_content(result, text)).item()
    p_value = min(1, alone * max(1, result.candidates))
    figures = f"p = {chance(p_value)}, allowing for the {counted(result.candidates, 'candidate')} of the signed search"
    if commitments:  # the signer could have picked the best of all the keys that it had committed to
        among_all = min(1, alone * max(result.candidates, len(commitments)))
        figures += f", and {chance(among_all)} allowing for all {counted(len(commitments), 'commitment')}"
    if p_value <= min(result.alpha, MAX_ALPHA):
        return [*checks, Check(True, f"The verdict follows from the text: {figures}.")]
    hint = f" The signer re-scored it with {result.scorer}, so give that scorer." * bool(result.scorer and not scorer)
    return [*checks, Check(False, f"The verdict does not follow from the text under this key: {figures}.{hint}")]


def _among(value: str, commitments: Sequence[Commitment]) -> Check:
    if not (found := [commitment for commitment in commitments if commitment.value == value]):
        return Check(False, "The key's commitment is not among those that you gave, so the key may be newer than they.")
    first = min(found, key=lambda commitment: commitment.time)
    sealed = f"{datetime.fromtimestamp(first.time, UTC):%Y-%m-%d}"
    when = "when the key was already in use" if first.after_first_use else "before the key's first use"
    return Check(
        True,
        f"The key's commitment is among those that you gave. It was sealed on {sealed}, {when}. "
        "If you have had that copy since before the text appeared, the key cannot have been chosen to fit the text.",
    )


def _content(result: Result, data: bytes) -> Content:
    """Read the bytes as the signer did: as token ids, as a plain text, or as a file."""
    if result.format == "text" and re.fullmatch(rb"\[\d[\d,]*\]", data):
        return msgspec.json.decode(data, type=list[int])
    return read_document("text.txt" if result.format == "text" else f"text.{result.format}", data).text
