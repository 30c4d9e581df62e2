"""Results as evidence: signing one, checking its signature, and the expert's check that repeats its find offline."""

import hashlib
import json
import re
import time
from codecs import BOM_UTF8
from collections.abc import Sequence
from datetime import UTC, datetime
from importlib.metadata import version
from typing import Any, ClassVar, Literal, NamedTuple

import msgspec
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from dandyroll_engine.detect import Candidate, DetectionError, Detector, Scorer, Watermark
from dandyroll_engine.detect.verdict import MAX_ALPHA
from dandyroll_engine.keys import commitment_of
from dandyroll_gateway.attribution.result import PublicResult, Result, as_dict
from dandyroll_gateway.attribution.wording import chance
from dandyroll_gateway.audit.words import counted
from dandyroll_gateway.documents.files import read_document
from dandyroll_gateway.ledger import signing
from dandyroll_gateway.ledger.signing import PublicKeys, SigningError
from dandyroll_gateway.ledger.storage.key_history import Commitment

VERSION = 2
"""Version 1 did not sign a result's `source`."""

Subject = bytes | str | list[Any]
"""What a result is signed for: a file's bytes, a text in UTF-8, or ids or a group's texts as JSON without spaces."""


class Claims(msgspec.Struct):
    """The payload of a signature."""

    TYP: ClassVar = "JWT"

    iat: int
    detector: str
    sha256: str
    result: dict[str, Any]
    version: int = 1
    of_text: bool = False
    """True if the hash is of the very text that was examined, rather than of a file that was read, or of ids."""


class SignedResult(NamedTuple):
    """A result whose signature is good."""

    result: Result | PublicResult
    time: datetime
    """When it was signed, by the signer's clock."""
    claims: Claims

    def matches(self, data: bytes) -> Literal["same", "resaved", "other"]:
        """Return whether the result is about these bytes. `resaved` bytes differ only in a BOM or in line ends."""
        if hashlib.sha256(data).hexdigest() == self.claims.sha256:
            return "same"
        bare = data.removeprefix(BOM_UTF8).replace(b"\r\n", b"\n")
        texts, boms = {bare, bare.rstrip(b"\n"), bare.rstrip(b"\n") + b"\n"}, (b"", BOM_UTF8)
        saved = (bom + each.replace(b"\n", end) for each in texts for bom in boms for end in (b"\n", b"\r\n"))
        return "resaved" if any(hashlib.sha256(each).hexdigest() == self.claims.sha256 for each in saved) else "other"


class Check(NamedTuple):
    """One thing that an expert checked, and what came of it."""

    holds: bool
    finding: str


def signature(answer: Result | PublicResult, subject: Subject, key: Ed25519PrivateKey) -> str:
    """Sign all the fields of an answer, with the hash of its subject."""
    of_text = isinstance(subject, str)
    if not isinstance(subject, bytes):
        subject = subject.encode() if isinstance(subject, str) else msgspec.json.encode(subject)
    detector, digest = f"dandyroll {version('dandyroll')}", hashlib.sha256(subject).hexdigest()
    return signing.sign(Claims(int(time.time()), detector, digest, as_dict(answer), VERSION, of_text), key).decode()


def read_signed(data: bytes, keys: PublicKeys) -> list[SignedResult]:
    """Check saved results: one JSON object, or a result or a bare signature on each line. Raises SigningError."""
    if not (results := [_verified(saved, keys) for saved in _saved(data)]):
        raise SigningError("the file holds no signed result")
    return results


def _saved(data: bytes) -> list[Any]:
    try:
        content = data.decode("utf-8-sig")
        try:
            return [json.loads(content, object_pairs_hook=_each_field_once)]
        except json.JSONDecodeError:
            lines = filter(None, map(str.strip, content.split("\n")))
            return [json.loads(line, object_pairs_hook=_each_field_once) if line[0] == "{" else line for line in lines]
    except SigningError:
        raise
    except (ValueError, RecursionError):
        raise SigningError("expected JSON Lines or signatures, in UTF-8") from None


def _each_field_once(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Refuse two fields with one name, since a reader would see the first and a parser the last."""
    if len(fields := dict(pairs)) < len(pairs):
        raise SigningError("the result was changed: a field stands in it twice")
    return fields


def _verified(saved: object, keys: PublicKeys) -> SignedResult:
    token = str(saved.get("signed") if isinstance(saved, dict) else saved).encode(errors="replace")
    try:
        claims = signing.read_unverified(token, Claims)
        fields = claims.result
        result = msgspec.convert(fields, Result) if "p_value" in fields else msgspec.convert(fields, PublicResult)
        signed = SignedResult(result, datetime.fromtimestamp(claims.iat, UTC), claims)
    except (ValueError, OverflowError, OSError, msgspec.ValidationError):
        raise SigningError("not a signed detection result") from None
    signing.read_verified(token, Claims, keys)
    unsigned = {"signed", "source"} if claims.version == 1 else {"signed"}
    if isinstance(saved, dict) and {name: saved[name] for name in saved.keys() - unsigned} != claims.result:
        raise SigningError("the result was changed: it differs from its signed copy")
    return signed


def about(results: Sequence[SignedResult], data: bytes) -> list[SignedResult]:
    """Return the results that were signed for these bytes, or raise SigningError if there is none."""
    kinds = [signed.matches(data) for signed in results]
    if "same" in kinds:
        return [signed for signed, kind in zip(results, kinds, strict=True) if kind == "same"]
    hint = ". This one differs only in its line ends or byte order mark: bring the file as it was checked"
    raise SigningError(f"the signature is good, but it is for another text{hint if 'resaved' in kinds else ''}")


def what_is_shown(signed: SignedResult, *, with_text: bool, with_key: bool = False) -> list[str]:
    """Say in plain words what a good signature shows by itself, and what it does not."""
    history = signed.result.key_history
    shown = [
        f"The signature is good: {signed.claims.detector} gave this result on {signed.time:%Y-%m-%d at %H:%M} UTC, "
        "by its own clock, and the result has not been changed since.",
        "It is about the very text that you gave."
        if with_text
        else "You gave no text, so nothing shows which text it is about.",
    ]
    if with_key:
        return shown
    shown.append("A signature shows only that the signer said so, not that the verdict follows from the text.")
    if history and history.committed:
        shown.append(
            "An expert who is given the key and an auditor's result can check that, and that the key is the one "
            f"committed to on {history.committed:%Y-%m-%d}. Only a bundle or a list of commitments that you have kept "
            "since before the text appeared shows that this date is true."
        )
    elif signed.result.verdict == "watermarked":
        shown.append("It names no sealed commitment, so nothing in it shows that the key is older than the text.")
    return shown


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
    # The bytes are read as the signer read them: as the text itself, as token ids, or as a file.
    if signed.claims.of_text:
        content: str | list[int] = text.decode()
    elif re.fullmatch(rb"\[\d[\d,]*\]", text):
        content = msgspec.json.decode(text, type=list[int])
    else:
        content = read_document("text.txt" if result.format == "text" else f"text.{result.format}", text).text
    alone = detector.p_values(content).item()
    p_value = min(1, alone * max(1, result.candidates))
    figures = f"p = {chance(p_value)}, allowing for the {counted(result.candidates, 'candidate')} of the signed search"
    if commitments:  # the signer could have picked the best of all the keys that it had committed to
        among_all = min(1, alone * max(result.candidates, len(commitments)))
        figures += f", and {chance(among_all)} allowing for all {counted(len(commitments), 'commitment')}"
    if p_value <= min(result.alpha, MAX_ALPHA):
        return [*checks, Check(True, f"The verdict follows from the text: {figures}.")]
    hint = "" if scorer or not result.scorer else f" The signer re-scored it with {result.scorer}, so give that scorer."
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
