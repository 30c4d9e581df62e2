"""Signed results: making one, checking one, and saying what a good signature shows."""

import hashlib
import json
import time
from collections.abc import Sequence
from datetime import UTC, datetime
from importlib.metadata import version
from typing import Any, ClassVar, Literal, NamedTuple

import msgspec
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from dandyroll_gateway.attribution.result import PublicResult, Result, as_dict
from dandyroll_gateway.ledger import signing
from dandyroll_gateway.ledger.signing import PublicKeys, SigningError

VERSION = 2
"""Version 1 did not sign a result's `source`."""


class Claims(msgspec.Struct):
    """The payload of a signature."""

    TYP: ClassVar = "JWT"

    iat: int
    detector: str
    sha256: str
    result: dict[str, Any]
    version: int = 1


class SignedResult(NamedTuple):
    """A result whose signature is good."""

    result: Result | PublicResult
    time: datetime
    """When it was signed, by the signer's clock."""
    claims: Claims

    def matches(self, data: bytes) -> Literal["same", "resaved", "other"]:
        """Whether the result is about these bytes. `resaved` bytes differ only in a BOM or in their line ends."""
        if hashlib.sha256(data).hexdigest() == self.claims.sha256:
            return "same"
        bare = data.removeprefix(b"\xef\xbb\xbf").replace(b"\r\n", b"\n")
        texts = {bare, bare.rstrip(b"\n"), bare.rstrip(b"\n") + b"\n"}
        saved = (
            bom + text.replace(b"\n", end)
            for text in texts
            for bom in (b"", b"\xef\xbb\xbf")
            for end in (b"\n", b"\r\n")
        )
        return "resaved" if any(hashlib.sha256(each).hexdigest() == self.claims.sha256 for each in saved) else "other"


def signature(answer: Result | PublicResult, sha256: str, key: Ed25519PrivateKey) -> str:
    """Sign all the fields of an answer, with the hash of its text."""
    claims = Claims(int(time.time()), f"dandyroll {version('dandyroll')}", sha256, as_dict(answer), VERSION)
    return signing.sign(claims, key).decode()


def read_signed(data: bytes, keys: PublicKeys) -> list[SignedResult]:
    """Check saved results: one JSON object, or a result or a bare signature on each line. Raises SigningError."""
    if not (results := [_verified(saved, keys) for saved in _saved(data)]):
        raise SigningError("the file holds no signed result")
    return results


def about(results: Sequence[SignedResult], data: bytes) -> list[SignedResult]:
    """Return the results that were signed for these bytes, or raise SigningError if there is none."""
    kinds = [signed.matches(data) for signed in results]
    if "same" in kinds:
        return [signed for signed, kind in zip(results, kinds, strict=True) if kind == "same"]
    hint = ". This one differs only in its line ends or byte order mark: bring the file as it was checked"
    raise SigningError(f"the signature is good, but it is for another text{hint * ('resaved' in kinds)}")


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
    """A reader would see the first of two fields with one name, and a parser the last."""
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
