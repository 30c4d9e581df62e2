"""Old records and their seals, in a folder or a bucket. pyarrow is slow to import, so that waits until it is needed.

_id/RANDOM                               an empty file that tells this archive from a bare mount point, or from another
TENANT/DATE/FROM-TO.DIGEST.parquet       records of those hours of that day
TENANT/DATE/FROM-TO.DIGEST.seals         their seals, one a line, compressed

A pair of files is never changed, only replaced by a new pair. The digest covers both, and is unlike any other pair's.
"""

import base64
import hashlib
import io
import re
import secrets
import shutil
import tempfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from datetime import UTC, date, datetime
from functools import cached_property
from pathlib import Path
from typing import IO, Any, NamedTuple

from dandyroll_engine import ExplainedError
from dandyroll_engine.files import atomic_write
from dandyroll_gateway.ledger.records.record import Page, Stored
from dandyroll_gateway.ledger.seals import sha256

_ID_FOLDER = "_id"
_SALT = 8
# Version 0.2 named a file HOUR-CHECKPOINT-DIGEST.
_NAME = re.compile(r"[^/]+/(\d{4}-\d\d-\d\d)/([01]\d|2[0-3])-(?:([01]\d|2[0-3])\.|\d+-)(.+)")


class ArchiveError(ExplainedError):
    """The archive cannot be reached, which says nothing about what it holds."""


class DamagedFileError(Exception):
    """A file cannot be read to its end, or its columns disagree."""


def not_mounted(archive_id: str, tenant: str = "") -> str:
    """Return the message for an archive that lacks its id. Version 0.2 gave none, so the tenant's files stand in."""
    lacking = f"{_ID_FOLDER}/{archive_id}" if archive_id else f"the files of {tenant}"
    return f"archive: it lacks {lacking}, so it is not mounted, or is another archive"


@dataclass(slots=True)
class FilePair:
    """A Parquet file and the file of its seals. Either may be absent."""

    stem: str
    size: int | None = None
    """The bytes of the Parquet file, or None if it is absent."""
    has_seals: bool = False
    modified: float = 0
    hours: range = field(init=False)
    """The hours that it covers, counted from 1970. Empty if its name is not one of ours."""

    def __post_init__(self) -> None:
        self.hours = range(0)
        with suppress(ValueError):
            if match := _NAME.fullmatch(self.stem):
                start = 24 * (date.fromisoformat(match[1]) - date(1970, 1, 1)).days
                self.hours = range(start + int(match[2]), start + int(match[3] or match[2]) + 1)

    @property
    def name(self) -> str:
        return f"{self.stem}.parquet"

    @property
    def version(self) -> tuple[str, int | None, bool]:
        return self.stem, self.size, self.has_seals


def day_folder(tenant: str, day: int) -> str:
    return f"{tenant}/{datetime.fromtimestamp(86_400 * day, UTC):%Y-%m-%d}"


def unpack(blob: bytes | None) -> bytes:
    """Return the content of a blob, which is a random salt and then a zlib stream. Empty if it is damaged."""
    try:
        return zlib.decompress((blob or b"")[_SALT:])
    except zlib.error:
        return b""


def _pack_seals(tokens: Iterable[bytes]) -> bytes:
    """Write a token on each line, with its payload decoded between tabs, since JSON compresses better than base64."""

    def line(token: bytes) -> bytes:
        with suppress(ValueError):
            header, payload, signature = token.split(b".")
            plain = b"\t".join((header, base64.urlsafe_b64decode(payload + b"=="), signature))
            return plain if b"\n" not in plain and _token_of(plain) == token else token
        return token

    return secrets.token_bytes(_SALT) + zlib.compress(b"\n".join(map(line, tokens)), 9)


def _token_of(line: bytes) -> bytes:
    parts = line.split(b"\t")
    return b".".join((parts[0], base64.urlsafe_b64encode(parts[1]).rstrip(b"="), parts[2])) if len(parts) == 3 else line


def unpack_seals(blob: bytes) -> list[bytes]:
    return [_token_of(line) for line in unpack(blob).split(b"\n") if line]


class ArchiveContents(NamedTuple):
    """What an archive held at one moment."""

    files: dict[str, list[FilePair]]
    """Each tenant's files."""
    ids: set[str]
    error: str | None = None


def _pair_digest(records_sha256: str, seals: bytes) -> str:
    return sha256(records_sha256.encode() + seals)[:12]


class Archive:
    """A folder or a bucket. Any failure to reach it is an ArchiveError."""

    def __init__(self, url: str, config_folder: Path) -> None:
        self.url = url
        self._folder = None if "://" in url else (config_folder / url).absolute()

    @cached_property
    def _place(self) -> tuple[Any, str]:
        from pyarrow import fs

        try:
            return (fs.LocalFileSystem(), str(self._folder)) if self._folder else fs.FileSystem.from_uri(self.url)
        except (OSError, ValueError) as error:
            raise ArchiveError(f"archive: {error}") from None

    @contextmanager
    def _at(self, name: str) -> Iterator[tuple[Any, str]]:
        """Yield pyarrow's file system and the name's path in it."""
        files, root = self._place
        try:
            yield files, f"{root.rstrip('/')}/{name}"
        except FileNotFoundError:
            raise
        except OSError as error:
            raise ArchiveError(f"archive: {name}: {error}") from None

    def write(self, name: str, content: bytes | IO[bytes]) -> None:
        with self._at(name) as (files, path):
            if self._folder:
                Path(path).parent.mkdir(parents=True, exist_ok=True)
            with atomic_write(Path(path)) if self._folder else files.open_output_stream(path, compression=None) as file:
                shutil.copyfileobj(io.BytesIO(content) if isinstance(content, bytes) else content, file, 2**20)

    def read(self, name: str) -> bytes | None:
        with suppress(FileNotFoundError), self._at(name) as (files, path), files.open_input_file(path) as file:
            return bytes(file.read())
        return None

    def delete(self, name: str) -> None:
        with suppress(FileNotFoundError), self._at(name) as (files, path):
            files.delete_file(path)

    def _list(self, folder: str) -> Iterator[tuple[str, Any]]:
        from pyarrow import fs

        with self._at(folder) as (files, path):
            for info in files.get_file_info(fs.FileSelector(path, allow_not_found=True, recursive=True)):
                if info.is_file:
                    yield (folder + info.path.removeprefix(path)).lstrip("/"), info

    def names(self, folder: str) -> list[str]:
        """Return the names of all files below a folder."""
        return [name for name, _ in self._list(folder)]

    def ids(self) -> set[str]:
        """Return the archive's ids. It has several if replicas started together on a new archive."""
        return {name.rpartition("/")[2] for name in self.names(_ID_FOLDER) if "/." not in name}

    def create_id(self) -> None:
        self.write(f"{_ID_FOLDER}/{secrets.token_hex(8)}", b"")

    def files(self, folder: str = "") -> list[FilePair]:
        """Return the pairs below a folder, in the order of their names."""
        found: dict[str, FilePair] = {}
        for name, info in self._list(folder):
            stem, _, ending = name.rpartition(".")
            if ending in ("parquet", "seals") and "/" in stem and (ending == "parquet" or stem[0] != "_"):
                file = found[stem] = found.get(stem) or FilePair(stem)
                file.modified = max(file.modified, (info.mtime_ns or 0) / 1e9)
                if ending == "seals":
                    file.has_seals = True
                else:
                    file.size = info.size
        return [found[stem] for stem in sorted(found)]

    def listing(self, tenants: Iterable[str] = ()) -> ArchiveContents:
        """Return the files of these tenants, or of all."""
        try:
            found = ArchiveContents({}, self.ids())
            for file in (file for tenant in list(tenants) or [""] for file in self.files(tenant)):
                found.files.setdefault(file.stem.partition("/")[0], []).append(file)
        except ArchiveError as error:
            return ArchiveContents({}, set(), str(error))
        return found

    def add(self, tenant: str, hours: range, pages: Iterable[Page], tokens: Iterable[bytes]) -> None:
        """Write a new pair for some hours of one day, and read it back."""
        from dandyroll_gateway.ledger.records import parquet

        seals = _pack_seals(tokens)
        with tempfile.TemporaryFile() as draft:
            parquet.write(draft, pages)
            size = draft.tell()
            draft.seek(0)
            digest = _pair_digest(hashlib.file_digest(draft, "sha256").hexdigest(), seals)
            stem = f"{day_folder(tenant, hours[0] // 24)}/{hours[0] % 24:02}-{hours[-1] % 24:02}.{digest}"
            self.write(f"{stem}.seals", seals)  # first, so that no record is ever there without its seal
            if size:
                draft.seek(0)
                self.write(f"{stem}.parquet", draft)
        if self.damage(file := FilePair(stem, size or None, has_seals=True)):
            self.remove(file)
            raise ArchiveError(f"archive: {file.name} does not read back as it was written")

    def remove(self, file: FilePair) -> None:
        if file.size is not None:
            self.delete(file.name)
        self.delete(f"{file.stem}.seals")
        self.delete(f"{file.stem.rpartition('/')[0]}/index")  # version 0.2 kept a copy of its index here

    def seals(self, file: FilePair) -> bytes:
        return self.read(f"{file.stem}.seals") or b""

    def damage(self, file: FilePair) -> str | None:
        """Return the digest that the pair has now, or None if that is the one in its name."""
        digest = hashlib.sha256()
        if file.size is not None:  # a pair may hold only seals, or be listed before its records are written
            with suppress(FileNotFoundError), self._at(file.name) as (files, path), files.open_input_file(path) as own:
                while part := own.read(2**23):
                    digest.update(part)
        found = _pair_digest(digest.hexdigest(), self.seals(file))
        return None if (match := _NAME.fullmatch(file.stem)) and match[4] == found else found

    def records(self, file: FilePair, since: float, until: float) -> Iterator[Stored]:
        """Yield the file's records of that time. Raises DamagedFileError, after the readable ones, if it is unsound."""
        from dandyroll_gateway.ledger.records import parquet

        if not file.size:
            return
        try:
            with self._at(file.name) as (files, path), files.open_input_file(path) as content:
                yield from parquet.read(content, file.stem.partition("/")[0], file.hours, since, until)
        except (FileNotFoundError, ValueError):
            raise DamagedFileError from None
        except ArchiveError:  # pyarrow reports some kinds of damage as errors of I/O
            if self.damage(file):
                raise DamagedFileError from None
            raise
