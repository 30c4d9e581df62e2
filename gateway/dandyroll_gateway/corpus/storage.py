"""Where a run reads and writes: files, folders, standard input, buckets and git histories."""

import io
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import lru_cache
from pathlib import Path, PurePosixPath
from typing import IO, Any, NamedTuple
from urllib.parse import urlsplit

from dandyroll_engine.detect import DetectionError
from dandyroll_engine.files import atomic_write
from dandyroll_gateway.corpus import git
from dandyroll_gateway.documents import UnreadableError
from dandyroll_gateway.documents.parts import MAX_BYTES, decode
from dandyroll_gateway.documents.rows import Row, rows_in


class Input(NamedTuple):
    """One file, or one history."""

    name: str
    size: int | None = None
    """In bytes. None for what can be read only once, such as a pipe."""
    version: object = None
    """Changes when the content does."""
    url: str | None = None
    """For an object in a bucket: the URL under which it was found, with that URL's options."""
    revisions: str | None = None
    """For a git repository: the range of commits."""

    def open(self) -> IO[bytes]:
        if self.url:
            return io.BufferedReader(_bucket(self.url)[0].open_input_file(self.name.partition("://")[2]))
        return sys.stdin.buffer if self.name == "-" else Path(self.name).open("rb")

    def rows(self, text_field: str | None, jsonl: bool) -> Iterator[Row]:
        """Read the rows. What is wrong with a file comes as a row with an error."""
        if self.revisions:
            yield from git.history_rows(Path(self.name), self.revisions)
            return
        name = self.name.encode(errors="replace").decode()
        try:
            with self.open() as file:
                if suffix_of(name) in (".diff", ".patch"):
                    yield from git.patch_rows(name, _patch_lines(file), set())
                else:
                    yield from rows_in(name, file, text_field=text_field, jsonl=jsonl)
        except OSError as error:
            yield Row(source=name, error=error.strerror or str(error))
        except UnreadableError as error:
            yield Row(source=name, error=str(error))


def inputs_at(place: str) -> list[Input]:
    """List the file at a path or URL, or the files in that folder but for hidden ones. `-` is standard input."""
    if is_url(place):
        return _objects_at(place)
    path = Path(place)
    if path == Path("-") or (path.exists() and not (path.is_file() or path.is_dir())):
        return [Input(str(path))]
    if not path.exists():
        raise FileNotFoundError(f"{place} does not exist")
    inside = (each for each in path.rglob("*") if each.is_file() and "/." not in f"/{each.relative_to(path)}")
    found = sorted(inside) if path.is_dir() else [path]
    return [Input(str(each), each.stat().st_size, each.stat().st_mtime_ns) for each in found]


def history_at(repository: Path, revisions: str) -> Input:
    return Input(str(repository), 0, git.resolved(repository, revisions), revisions=revisions)


@contextmanager
def writing(place: str | None) -> Iterator[IO[bytes]]:
    """Open a file that appears at a path or URL only once it is whole. Without a place it is standard output."""
    if not (place and is_url(place)):
        with atomic_write(Path(place)) if place else nullcontext(sys.stdout.buffer) as file:
            yield file
        return
    bucket, path = _bucket(place)
    with tempfile.TemporaryFile() as draft:
        yield draft
        draft.seek(0)
        with _explained(place), bucket.open_output_stream(path, compression=None) as upload:
            shutil.copyfileobj(draft, upload, 2**22)


def is_url(place: str) -> bool:
    return place.startswith(("s3://", "gs://"))


def suffix_of(place: str) -> str:
    return PurePosixPath(urlsplit(place).path if is_url(place) else place).suffix.lower()


def _patch_lines(file: IO[bytes]) -> IO[str]:
    if len(data := file.read(MAX_BYTES + 1)) > MAX_BYTES:
        raise UnreadableError(f"larger than {MAX_BYTES // 10**6} MB; use --git")
    return io.StringIO(decode(data).removeprefix("\ufeff").replace("\r\n", "\n"))


def _objects_at(url: str) -> list[Input]:
    """List a bucket's objects. Names that start with an underscore, such as Spark's `_SUCCESS`, are hidden too."""
    from pyarrow import fs

    bucket, path = _bucket(url)
    with _explained(url):
        found = [bucket.get_file_info(path)]
        if found[0].type == fs.FileType.NotFound:
            raise OSError("there is no such object or folder")
        if not found[0].is_file:
            listed = bucket.get_file_info(fs.FileSelector(path, recursive=True))
            found = [each for each in listed if not any(mark in each.path[len(path) :] for mark in ("/.", "/_"))]
    return sorted(Input(f"{url[:5]}{each.path}", each.size, each.mtime_ns, url) for each in found if each.is_file)


@lru_cache(maxsize=16)
def _bucket(url: str) -> tuple[Any, str]:
    from pyarrow import fs

    with _explained(url):
        bucket, path = fs.FileSystem.from_uri(url)
    return bucket, path.rstrip("/")


@contextmanager
def _explained(url: str) -> Iterator[None]:
    """Turn a bucket's error into ours, which names the place without the credentials or options in its URL."""
    name = url[:5] + url[5:].partition("?")[0].rpartition("@")[2]
    try:
        yield
    except (OSError, ValueError) as error:
        raise DetectionError(f"{name}: {str(error).replace(url, name)}") from None
