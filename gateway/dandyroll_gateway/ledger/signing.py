"""The gateway's Ed25519 keys, and statements signed with them as compact JSON Web Signatures (RFC 7515, RFC 8037)."""

import base64
import hashlib
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import ClassVar, NamedTuple, Protocol, Self, TypeVar

import jwt
import msgspec
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat, PublicFormat

from dandyroll_engine import ExplainedError
from dandyroll_engine.files import atomic_write

PRIVATE_FILE, PUBLIC_FILE = "signing.pem", "signing.pub"

PublicKeys = Mapping[str, Ed25519PublicKey]
"""Public keys by their `key_id`, newest first."""


class SigningError(ExplainedError, ValueError):
    """A key cannot be used, or a token is not what it should be."""


def create_signing_key(keys_folder: Path) -> None:
    """Write a key pair, unless the folder has one."""
    if not (keys_folder / PRIVATE_FILE).exists():
        rotate_signing_key(keys_folder)


def rotate_signing_key(keys_folder: Path) -> None:
    """Replace the private key. The public file keeps every earlier key, so that what they signed stays good."""
    key = Ed25519PrivateKey.generate()
    with atomic_write(keys_folder / PUBLIC_FILE) as file:
        file.write(public_pem({key_id(key.public_key()): key.public_key(), **trusted_keys(keys_folder)}))
    with atomic_write(keys_folder / PRIVATE_FILE, private=True) as file:
        file.write(key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()))


def read_signing_key(keys_folder: Path) -> Ed25519PrivateKey:
    path = keys_folder / PRIVATE_FILE
    try:
        if isinstance(key := serialization.load_pem_private_key(path.read_bytes(), None), Ed25519PrivateKey):
            return key
    except OSError as error:
        remedy = f"`openssl genpkey -algorithm ed25519 -out {path}` makes a signing key"
        raise SigningError(f"{path}: {error.strerror}; {remedy}") from None
    except (ValueError, TypeError, UnsupportedAlgorithm):
        pass
    raise SigningError(f"{path}: expected an Ed25519 private key in PEM, without a password")


def signing_key(keys_folder: Path) -> Ed25519PrivateKey | None:
    """Return the private key, or None if the folder has no such file. A file that cannot be used is an error."""
    return read_signing_key(keys_folder) if (keys_folder / PRIVATE_FILE).exists() else None


def read_public_keys(pem: bytes) -> PublicKeys:
    blocks = re.findall(rb"-----BEGIN PUBLIC KEY-----.*?-----END PUBLIC KEY-----", pem, re.DOTALL)
    with suppress(ValueError, UnsupportedAlgorithm):
        keys = [serialization.load_pem_public_key(block) for block in blocks]
        if found := {key_id(key): key for key in keys if isinstance(key, Ed25519PublicKey)}:
            return found
    raise SigningError(f"expected an Ed25519 public key in PEM, such as keys/{PUBLIC_FILE}")


def trusted_keys(keys_folder: Path) -> PublicKeys:
    """Return the keys of the public file, and that of the private file where it can be read."""
    with suppress(SigningError):
        own = read_signing_key(keys_folder).public_key()
        return {key_id(own): own, **_listed_keys(keys_folder)}
    return _listed_keys(keys_folder)


def _listed_keys(keys_folder: Path) -> PublicKeys:
    try:
        return read_public_keys((keys_folder / PUBLIC_FILE).read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except SigningError:
        raise SigningError(f"{keys_folder / PUBLIC_FILE}: expected Ed25519 public keys in PEM") from None


def public_pem(keys: PublicKeys) -> bytes:
    return b"".join(key.public_bytes(Encoding.PEM, PublicFormat.SubjectPublicKeyInfo) for key in keys.values())


def key_id(key: Ed25519PublicKey) -> str:
    return hashlib.sha256(key.public_bytes_raw()).hexdigest()[:16]


class OwnKey(NamedTuple):
    """A replica's signing key, if it has one."""

    key: Ed25519PrivateKey | None = None
    id: str = ""
    is_newest: bool = False
    """False while a rotation has brought this replica the new public key, but not yet the private one."""

    @classmethod
    def read(cls, keys_folder: Path) -> Self:
        if not (key := signing_key(keys_folder)):
            return cls()
        own = key_id(key.public_key())
        return cls(key, own, own not in list(_listed_keys(keys_folder))[1:])

    def supersedes(self, signers: set[str]) -> bool:
        """Return whether only earlier keys signed something, so it must be signed again before they are distrusted."""
        return self.is_newest and self.id not in signers


class Signable(Protocol):
    TYP: ClassVar[str]
    """The `typ` in the signed header, which keeps a statement from passing for one of another kind. It is stored."""


Statement = TypeVar("Statement", bound=Signable)


class _Header(msgspec.Struct):
    alg: str = ""
    typ: str = ""
    kid: str = ""


def sign(statement: Signable, key: Ed25519PrivateKey | None) -> bytes:
    """Return the statement as a token. Without a key it has the same form, and the algorithm `none`."""
    payload, headers = msgspec.json.encode(statement), {"typ": statement.TYP}
    if not key:
        return jwt.api_jws.encode(payload, "", "none", headers).encode()
    headers["kid"] = key_id(key.public_key())
    return jwt.api_jws.encode(payload, jwt.Key.load(key, "EdDSA"), "EdDSA", headers).encode()


def is_signed(token: bytes) -> bool:
    return not token.endswith(b".")


def signer(token: bytes) -> str:
    """Return the id of the key that a token names, which proves nothing by itself. Empty if it names none."""
    return _header_of(token).kid


def parse(token: bytes, kind: type[Statement]) -> Statement | None:
    """Return the statement in a token, or None if it has another form. The signature is not checked."""
    with suppress(ValueError, RecursionError, msgspec.DecodeError):
        _, payload, _ = token.split(b".")
        return msgspec.json.decode(_decoded(payload), type=kind)
    return None


def parse_trusted(token: bytes, kind: type[Statement], keys: PublicKeys) -> Statement | None:
    """Return the statement, if one of the keys signed it. Where there are no keys, any signature is taken on trust."""
    return parse(token, kind) if (_is_signed_by(token, kind.TYP, keys) if keys else is_signed(token)) else None


def read_unverified(token: bytes, kind: type[Statement]) -> Statement:
    if (statement := parse(token, kind)) is None:
        raise SigningError(f"not a {kind.__name__.lower()}")
    return statement


def read_verified(token: bytes, kind: type[Statement], keys: PublicKeys) -> Statement:
    statement = read_unverified(token, kind)
    if not _is_signed_by(token, kind.TYP, keys):
        raise SigningError("the signature does not match: it was changed, or another key signed it")
    return statement


def _is_signed_by(token: bytes, typ: str, keys: PublicKeys) -> bool:
    """PyJWT is not used here, since its check of the base64 would take most of a report's time."""
    header, (signed, _, signature) = _header_of(token), token.rpartition(b".")
    for name, key in keys.items():
        if (header.alg, header.typ) == ("EdDSA", typ) and header.kid in (name, ""):  # 0.1 and 0.2 named no key
            with suppress(InvalidSignature, ValueError):
                key.verify(_decoded(signature), signed)
                return base64.urlsafe_b64encode(_decoded(signature)).rstrip(b"=") == signature  # the one spelling
    return False


def _header_of(token: bytes) -> _Header:
    with suppress(ValueError, RecursionError, msgspec.DecodeError):
        return msgspec.json.decode(_decoded(token.partition(b".")[0]), type=_Header)
    return _Header()


def _decoded(part: bytes) -> bytes:
    return base64.urlsafe_b64decode(part + b"==")
