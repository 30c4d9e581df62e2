"""Key files: `<id>.key` holds one decimal 64-bit integer, the format of vLLM's `key_file`."""

import hashlib
import re
import secrets
from functools import lru_cache
from pathlib import Path

from dandyroll_engine import ExplainedError
from dandyroll_engine.files import atomic_write
from dandyroll_engine.watermark import KEY_ID_PATTERN


class KeyFileError(ExplainedError, ValueError):
    """A key file cannot be used. The message names the file and the cause, never the content."""


def key_path(folder: Path, key_id: str) -> Path:
    if not re.fullmatch(KEY_ID_PATTERN, key_id):
        raise KeyFileError("a key id is a letter, then at most 47 letters, digits, '_', '.' or '-'")
    return folder / f"{key_id}.key"


def read_key(folder: Path, key_id: str) -> int:
    return read_key_file(key_path(folder, key_id))


def read_key_file(path: Path) -> int:
    try:
        digits = path.read_text(encoding="utf-8-sig", errors="replace").strip()
    except OSError as error:
        raise KeyFileError(f"{path}: {error.strerror}") from None
    if not re.fullmatch(r"[0-9]{1,20}", digits) or int(digits) >= 2**64:
        raise KeyFileError(f"{path}: expected one decimal integer from 0 to 2**64 - 1, in UTF-8")
    return int(digits)


def read_keys(folder: Path) -> dict[str, int]:
    return {path.stem: read_key(folder, path.stem) for path in sorted(folder.glob("[!.]*.key"))}


def create_key(folder: Path, key_id: str) -> Path:
    """Write a random key that only its owner can read. An existing key is never replaced."""
    path = key_path(folder, key_id)
    try:
        with atomic_write(path, private=True, replace=False) as file:
            file.write(b"%d\n" % secrets.randbits(64))
    except OSError as error:
        raise KeyFileError(f"{path}: {error.strerror}") from None
    return path


@lru_cache(maxsize=4096)
def commitment_of(key_id: str, secret: int) -> str:
    """Return a public value, in hex, that only this key gives.

    A key has only 64 bits, so a fast hash would be a short cut to it. A guess at this takes 4 MB and 131,000
    Salsa20/8 blocks, where a guess against marked text takes some dozen Philox blocks.
    """
    salt = f"dandyroll key commitment 1 {key_id}".encode()
    return hashlib.scrypt(secret.to_bytes(8), salt=salt, n=4096, r=8, p=1, dklen=32).hex()
