"""Signed detection results: a JSON Web Signature in compact form, under the gateway's signing key."""

import json
import time
from contextlib import suppress
from importlib.metadata import version
from typing import Any

import jwt
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from dandyroll_gateway.ledger.signing import PublicKeys, SigningError, for_jwt

VERSION = 1


def sign(result: dict[str, Any], sha256: str, key: Ed25519PrivateKey) -> str:
    detector = f"dandyroll {version('dandyroll')}"
    claims = {"version": VERSION, "iat": int(time.time()), "detector": detector, "sha256": sha256, "result": result}
    return jwt.encode(claims, for_jwt(key))


def verify(signed: str, keys: PublicKeys) -> dict[str, Any]:
    """The claims. The signer's clock may be ahead of this one."""
    required = ["iat", "detector", "sha256", "result"]
    try:
        for key in keys.values():
            with suppress(jwt.InvalidSignatureError):
                return jwt.decode(signed, for_jwt(key), options={"require": required, "verify_iat": False})
    except (jwt.InvalidTokenError, UnicodeError, RecursionError):
        raise SigningError("not a signed detection result") from None
    raise SigningError("the signature does not match: the result was changed, or another key signed it")


def verify_saved(saved: object, keys: PublicKeys) -> dict[str, Any]:
    """A bare signature, or a result that holds one; then its readable fields must be the signed ones."""
    if not isinstance(saved, dict):
        return verify(str(saved), keys)
    claims = verify(str(saved.get("signed")), keys)
    if {name: saved[name] for name in saved.keys() - {"signed", "source"}} != claims["result"]:
        raise SigningError("the result was changed: it differs from its signed copy")
    return claims


def saved_results(data: bytes) -> list[Any]:
    """One JSON object, however it is laid out, or one result a line."""
    try:
        content = data.decode("utf-8-sig")
        try:
            return [json.loads(content)]
        except ValueError:
            lines = filter(None, map(str.strip, content.split("\n")))
            return [json.loads(line) if line[0] == "{" else line for line in lines]
    except (ValueError, RecursionError):
        raise SigningError("expected JSON Lines or signatures, in UTF-8") from None
