"""Signed results: a JSON Web Signature in compact form, under an Ed25519 key (RFC 7515, RFC 8037)."""

import os
import time
from importlib.metadata import version
from pathlib import Path
from typing import Any

import jwt
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

VERSION = 1
PRIVATE_FILE, PUBLIC_FILE = "signing.pem", "signing.pub"


class SigningError(ValueError):
    pass


def create_signing_key(keys_folder: Path) -> None:
    """Write the pair, unless the folder has one."""
    if (keys_folder / PRIVATE_FILE).exists():
        return
    key = Ed25519PrivateKey.generate()
    pem = key.private_bytes(serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    with os.fdopen(os.open(keys_folder / PRIVATE_FILE, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
        file.write(pem)
    (keys_folder / PUBLIC_FILE).write_bytes(public_pem(key))


def public_pem(key: Ed25519PrivateKey) -> bytes:
    return key.public_key().public_bytes(serialization.Encoding.PEM, serialization.PublicFormat.SubjectPublicKeyInfo)


def read_signing_key(keys_folder: Path) -> Ed25519PrivateKey:
    path = keys_folder / PRIVATE_FILE
    try:
        key = serialization.load_pem_private_key(path.read_bytes(), None)
    except OSError as error:
        raise SigningError(
            f"{path}: {error.strerror}; `openssl genpkey -algorithm ed25519 -out {path}` makes a signing key"
        ) from None
    except (ValueError, TypeError, UnsupportedAlgorithm):
        key = None
    if not isinstance(key, Ed25519PrivateKey):
        raise SigningError(f"{path}: expected an Ed25519 private key in PEM, without a password")
    return key


def read_public_key(pem: bytes) -> Ed25519PublicKey:
    try:
        key = serialization.load_pem_public_key(pem)
    except (ValueError, UnsupportedAlgorithm):
        key = None
    if not isinstance(key, Ed25519PublicKey):
        raise SigningError(f"expected an Ed25519 public key in PEM, such as keys/{PUBLIC_FILE}")
    return key


def sign(result: dict[str, Any], sha256: str, key: Ed25519PrivateKey) -> str:
    detector = f"dandyroll {version('dandyroll')}"
    claims = {"version": VERSION, "iat": int(time.time()), "detector": detector, "sha256": sha256, "result": result}
    return jwt.encode(claims, key, "EdDSA")


def verify(signed: str, key: Ed25519PublicKey) -> dict[str, Any]:
    """The claims. The signer's clock may be ahead of this one."""
    try:
        required = ["iat", "detector", "sha256", "result"]
        return jwt.decode(signed, key, ["EdDSA"], {"require": required, "verify_iat": False})
    except jwt.InvalidSignatureError:
        raise SigningError("the signature does not match: the result was changed, or another key signed it") from None
    except jwt.InvalidTokenError:
        raise SigningError("not a signed detection result") from None


def verify_saved(saved: object, key: Ed25519PublicKey) -> dict[str, Any]:
    """A bare signature, or a result that holds one; then its readable fields must be the signed ones."""
    if not isinstance(saved, dict):
        return verify(str(saved), key)
    claims = verify(str(saved.get("signed")), key)
    if {name: saved[name] for name in saved.keys() - {"signed", "source"}} != claims["result"]:
        raise SigningError("the result was changed: it differs from its signed copy")
    return claims
