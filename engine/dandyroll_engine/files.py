"""Write a file whole or not at all."""

import errno
import os
import secrets
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@contextmanager
def atomic_write(path: Path, *, private: bool = False, replace: bool = True) -> Iterator[BinaryIO]:
    """Open a file that appears at `path`, whole and on disk, when the block ends. An OSError names `path`.

    A replaced file keeps its owner and permissions, and a link to it stays a link. Without `replace`, an existing
    file is a FileExistsError. A new file that is `private` is readable by its owner only.
    """
    target = Path(os.path.realpath(path))
    draft = target.with_name(f".{secrets.token_hex(8)}.draft")
    try:
        with open(draft, "xb", opener=lambda name, flags: os.open(name, flags, 0o600 if private else 0o666)) as file:
            with suppress(FileNotFoundError, PermissionError):  # only root can give a file away
                old = target.stat()
                os.fchmod(file.fileno(), stat.S_IMODE(old.st_mode))
                os.fchown(file.fileno(), old.st_uid, old.st_gid)
            yield file
            file.flush()
            os.fsync(file.fileno())
        (os.replace if replace else os.link)(draft, target)
        _sync_folder(target.parent)
    except OSError as error:
        if str(error.filename) == str(draft) or (error.filename is None and error.errno in _NO_ROOM):
            raise OSError(error.errno, error.strerror, str(path)) from None
        raise
    finally:
        with suppress(OSError):
            draft.unlink()


def _sync_folder(folder: Path) -> None:
    with suppress(OSError):  # some file systems cannot, and the file is in place by now
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
