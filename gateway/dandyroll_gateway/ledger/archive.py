"""Old records in a folder or a bucket. pyarrow, an extra, is imported only once a file is needed.

TENANT/DATE/HOUR-CHECKPOINT-DIGEST.parquet    records of one hour; a late delivery adds another file
TENANT/DATE/HOUR-CHECKPOINT-DIGEST.seals      the blob of their seals
TENANT/DATE/index                             a copy of the day's blob, in case Redis loses it
"""

import hashlib
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from functools import cached_property
from pathlib import Path
from typing import IO, Any

from dandyroll_engine.files import atomic_write
from dandyroll_gateway.ledger.checkpoint import File
from dandyroll_gateway.ledger.page import Page, Stored
from dandyroll_gateway.ledger.seals import sha256


class ArchiveError(Exception):
    """It cannot be reached, which says nothing about what it holds."""


class UnreadableFileError(Exception):
    pass


def day_folder(tenant: str, day: int) -> str:
    return f"{tenant}/{datetime.fromtimestamp(86_400 * day, UTC):%Y-%m-%d}"


def index_name(tenant: str, day: int) -> str:
    return f"{day_folder(tenant, day)}/index"


def hour_prefix(tenant: str, hour: int) -> str:
    return f"{day_folder(tenant, hour // 24)}/{hour % 24:02}-"


def seals_name(file: File) -> str:
    return file.name.removesuffix(".parquet") + ".seals"


def start_of(name: str) -> float | None:
    """Of the hour that the name claims."""
    with suppress(ValueError):
        return datetime.strptime(name.partition("/")[2][:13], "%Y-%m-%d/%H").replace(tzinfo=UTC).timestamp()
    return None


def checkpoint_of(name: str) -> int:
    """The number of the checkpoint for which the file was written, or 0."""
    parts = name.rpartition("/")[2].split("-")
    return int(parts[1]) if len(parts) == 3 and parts[1].isdecimal() else 0


class Archive:
    def __init__(self, url: str, config_folder: Path) -> None:
        self._url = url
        self._folder = None if "://" in url else (config_folder / url).absolute()

    @cached_property
    def _place(self) -> tuple[Any, str]:
        try:
            from pyarrow import fs
        except ImportError:
            raise ArchiveError("archive: it needs pyarrow; install Dandyroll's `archive` extra") from None
        try:
            return (fs.LocalFileSystem(), str(self._folder)) if self._folder else fs.FileSystem.from_uri(self._url)
        except (OSError, ValueError) as error:
            raise ArchiveError(f"archive: {error}") from None

    @contextmanager
    def _at(self, name: str) -> Iterator[tuple[Any, str]]:
        files, root = self._place
        try:
            yield files, f"{root.rstrip('/')}/{name}"
        except FileNotFoundError:
            raise
        except OSError as error:
            raise ArchiveError(f"archive: {name}: {error}") from None

    def _write(self, name: str, content: IO[bytes]) -> None:
        with self._at(name) as (files, path):
            if self._folder:
                Path(path).parent.mkdir(parents=True, exist_ok=True)
            with atomic_write(Path(path)) if self._folder else files.open_output_stream(path, compression=None) as file:
                shutil.copyfileobj(content, file, 2**20)

    def write(self, name: str, content: bytes) -> None:
        with tempfile.SpooledTemporaryFile() as file:
            file.write(content)
            file.seek(0)
            self._write(name, file)

    def read(self, name: str) -> bytes | None:
        with suppress(FileNotFoundError), self._at(name) as (files, path), files.open_input_file(path) as file:
            return bytes(file.read())
        return None

    def sha256(self, name: str) -> str | None:
        with suppress(FileNotFoundError), self._at(name) as (files, path), files.open_input_file(path) as file:
            digest = hashlib.sha256()
            while part := file.read(2**23):
                digest.update(part)
            return digest.hexdigest()
        return None

    def delete(self, name: str) -> None:
        with suppress(FileNotFoundError), self._at(name) as (files, path):
            files.delete_file(path)

    def names(self, folder: str) -> list[str]:
        """Of all files below it."""
        with self._at(folder) as (files, path):
            from pyarrow import fs

            found = files.get_file_info(fs.FileSelector(path, allow_not_found=True, recursive=True))
            return [folder + info.path.removeprefix(path) for info in found if info.is_file]

    def check_reachable(self) -> None:
        with self._at("") as (files, path):
            from pyarrow import fs

            if self._folder:
                self._folder.mkdir(parents=True, exist_ok=True)
            elif files.get_file_info(path.partition("/")[0]).type == fs.FileType.NotFound:
                raise ArchiveError("archive: there is no such bucket")

    def add(self, tenant: str, hour: int, checkpoint: int, pages: Iterable[Page], seals: bytes) -> File:
        """The name tells what the file holds, so no replica can overwrite another's."""
        with self._at(tenant), tempfile.TemporaryFile() as draft:
            from dandyroll_gateway.ledger import parquet

            records = parquet.write(draft, pages)
            draft.seek(0)
            digest = hashlib.file_digest(draft, "sha256").hexdigest()
            name = f"{hour_prefix(tenant, hour)}{checkpoint}-{sha256(digest.encode() + seals)[:12]}.parquet"
            file = File(name, digest, records, sha256(seals))
            self.write(seals_name(file), seals)
            if records:
                draft.seek(0)
                self._write(name, draft)
        return file

    def records(self, name: str, since: float, until: float) -> Iterator[Stored]:
        """Those of that time, and perhaps others."""
        try:
            with self._at(name) as (files, path), files.open_input_file(path) as file:
                from dandyroll_gateway.ledger import parquet

                yield from parquet.read(file, since, until)
        except (FileNotFoundError, ValueError) as error:
            raise UnreadableFileError(name) from error
