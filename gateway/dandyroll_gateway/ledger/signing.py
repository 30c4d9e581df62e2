"""The gateway's Ed25519 keys, and statements signed with them as compact JSON Web Signatures (RFC 7515, RFC 8037)."""

import base64
import hashlib
import re
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import ClassVar, Protocol, TypeVar

import jwt
import msgspec
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

from dandyroll_engine.files import atomic_write

PRIVATE_FILE, PUBLIC_FILE = "signing.pem", "signing.pub"

PublicKeys = Mapping[str, Ed25519PublicKey]
"""Public keys by their `key_id`, newest first."""


class Signable(Protocol):
    TYP: ClassVar[str]
    """The `typ` in the signed header, which keeps a statement from passing for one of another kind. It is stored."""


Statement = TypeVar("Statement", bound=Signable)


class SigningError(ValueError):
    pass


def create_signing_key(keys_folder: Path) -> None:
    """Write the pair, unless the folder has one."""
    if not (keys_folder / PRIVATE_FILE).exists():
        rotate_signing_key(keys_folder)


def rotate_signing_key(keys_folder: Path) -> None:
    """Replace the private key. The public file keeps every earlier key, so that what they signed stays good."""
    key = Ed25519PrivateKey.generate()
    public = public_pem({key_id(key.public_key()): key.public_key(), **trusted_keys(keys_folder)})
    with atomic_write(keys_folder / PUBLIC_FILE) as file:
        file.write(public)
    with atomic_write(keys_folder / PRIVATE_FILE, private=True) as file:
        plain = serialization.NoEncryption()
        file.write(key.private_bytes(serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, plain))


def read_signing_key(keys_folder: Path) -> Ed25519PrivateKey:
    path = keys_folder / PRIVATE_FILE
    try:
        key = _private_key(path.read_bytes())
    except OSError as error:
        raise SigningError(
            f"{path}: {error.strerror}; `openssl genpkey -algorithm ed25519 -out {path}` makes a signing key"
        ) from None
    if key is None:
        raise SigningError(f"{path}: expected an Ed25519 private key in PEM, without a password")
    return key


@lru_cache(maxsize=2)
def _private_key(pem: bytes) -> Ed25519PrivateKey | None:
    with suppress(ValueError, TypeError, UnsupportedAlgorithm):
        if isinstance(key := serialization.load_pem_private_key(pem, None), Ed25519PrivateKey):
            return key
    return None


def signing_key(keys_folder: Path) -> Ed25519PrivateKey | None:
    """The private key, or None if the folder has no such file. One that cannot be used is an error."""
    return read_signing_key(keys_folder) if (keys_folder / PRIVATE_FILE).exists() else None


def read_public_keys(pem: bytes) -> PublicKeys:
    blocks = re.findall(rb"-----BEGIN PUBLIC KEY-----.*?-----END PUBLIC KEY-----", pem, re.DOTALL)
    with suppress(ValueError, UnsupportedAlgorithm):
        keys = [serialization.load_pem_public_key(block) for block in blocks]
        if found := {key_id(key): key for key in keys if isinstance(key, Ed25519PublicKey)}:
            return found
    raise SigningError(f"expected an Ed25519 public key in PEM, such as keys/{PUBLIC_FILE}")


def trusted_keys(keys_folder: Path) -> PublicKeys:
    """The keys of the public file, and that of the private file where it can be read."""
    keys: dict[str, Ed25519PublicKey] = {}
    with suppress(SigningError):
        own = read_signing_key(keys_folder).public_key()
        keys[key_id(own)] = own
    try:
        return keys | dict(read_public_keys((keys_folder / PUBLIC_FILE).read_bytes()))
    except (FileNotFoundError, NotADirectoryError):
        return keys
    except SigningError:
        raise SigningError(f"{keys_folder / PUBLIC_FILE}: expected Ed25519 public keys in PEM") from None


def newest_key_id(keys_folder: Path) -> str | None:
    """The id of the newest key that this folder knows: the first of the public file, unless its own is not there."""
    own, listed = signing_key(keys_folder), []
    with suppress(FileNotFoundError):
        listed = list(read_public_keys((keys_folder / PUBLIC_FILE).read_bytes()))
    return key_id(own.public_key()) if own and key_id(own.public_key()) not in listed else next(iter(listed), None)


def public_pem(keys: PublicKeys) -> bytes:
    encoding, layout = serialization.Encoding.PEM, serialization.PublicFormat.SubjectPublicKeyInfo
    return b"".join(key.public_bytes(encoding, layout) for key in keys.values())


def key_id(key: Ed25519PublicKey) -> str:
    return hashlib.sha256(key.public_bytes_raw()).hexdigest()[:16]


def for_jwt(key: Ed25519PrivateKey | Ed25519PublicKey) -> jwt.Key:
    """The key, bound to its algorithm, so that a token cannot name another."""
    return jwt.Key.load(key, "EdDSA")


def sign(statement: Signable, key: Ed25519PrivateKey | None) -> bytes:
    """The statement as a token. Without a key it has the same form, and the algorithm `none`."""
    headers = {"typ": statement.TYP} | ({"kid": key_id(key.public_key())} if key else {})
    payload = msgspec.json.encode(statement)
    return jwt.api_jws.encode(payload, for_jwt(key) if key else "", "EdDSA" if key else "none", headers).encode()


def is_signed(token: bytes) -> bool:
    return not token.endswith(b".")


def _decoded(part: bytes) -> bytes:
    return base64.urlsafe_b64decode(part + b"==")


class _Header(msgspec.Struct):
    alg: str = ""
    typ: str = ""
    kid: str = ""


def _header_of(token: bytes) -> _Header:
    with suppress(ValueError, RecursionError, msgspec.DecodeError):
        return msgspec.json.decode(_decoded(token.partition(b".")[0]), type=_Header)
    return _Header()


def signer(token: bytes) -> str:
    """The id of the key that a token names, which proves nothing by itself. Empty if it names none."""
    return _header_of(token).kid


def read_unverified(token: bytes, kind: type[Statement]) -> Statement:
    try:
        _, payload, _ = token.split(b".")
        return msgspec.json.decode(_decoded(payload), type=kind)
    except (ValueError, RecursionError, msgspec.DecodeError):
        raise SigningError(f"not a {kind.__name__.lower()}") from None


def read_verified(token: bytes, kind: type[Statement], keys: PublicKeys) -> Statement:
    """The statement, if one of the keys signed it. PyJWT would take most of a report's time to check its base64."""
    statement, header = read_unverified(token, kind), _header_of(token)
    signed, _, signature = token.rpartition(b".")
    for name, key in keys.items() if (header.alg, header.typ) == ("EdDSA", kind.TYP) else ():
        with suppress(InvalidSignature, ValueError):
            is_canonical = base64.urlsafe_b64encode(_decoded(signature)).rstrip(b"=") == signature
            if is_canonical and header.kid in (name, ""):  # results of 0.1 and 0.2 name no key
                key.verify(_decoded(signature), signed)
                return statement
    raise SigningError("the signature does not match: it was changed, or another key signed it")
