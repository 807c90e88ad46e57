"""Replaces a file only once the new one is whole, and lets no more people read it than before."""

import contextlib
import errno
import os
import secrets
import stat
from collections.abc import Iterator
from typing import BinaryIO

_ACCESS_LIST = "system.posix_acl_access"


@contextlib.contextmanager
def _if_there_is_a_list() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENODATA, errno.ENOTSUP):
            raise


def _copy_permissions(source: str, descriptor: int) -> None:
    old = os.stat(source)
    for owner, group in ((-1, old.st_gid), (old.st_uid, -1)):
        with contextlib.suppress(OSError):  # Not everyone may give a file away.
            os.fchown(descriptor, owner, group)
    mode = stat.S_IMODE(old.st_mode)
    with _if_there_is_a_list():
        os.removexattr(descriptor, _ACCESS_LIST)  # What it has inherited from its folder.
    if os.fstat(descriptor).st_gid == old.st_gid:
        with _if_there_is_a_list():
            os.setxattr(descriptor, _ACCESS_LIST, os.getxattr(source, _ACCESS_LIST))
    else:  # Anyone may have moved between the group and the others.
        mode = (mode & stat.S_IRWXU) | (mode >> 3 & mode & stat.S_IRWXO) * 0o11
    # Some file systems have one mode for all files, and refuse to be given any.
    if stat.S_IMODE(os.fstat(descriptor).st_mode) != mode:
        os.fchmod(descriptor, mode)


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """The old file is never written, since a running process may have it mapped."""
    final = os.path.realpath(os.fsdecode(path))
    if os.path.exists(final) and not os.path.isfile(final):
        raise ValueError(f"cannot write a package to {final}, which is not a regular file")
    partial = os.path.join(os.path.dirname(final), f".lazuli-{secrets.token_hex(8)}")
    mode = 0o600 if os.path.exists(final) else 0o666
    try:
        descriptor = os.open(partial, os.O_RDWR | os.O_CREAT | os.O_EXCL, mode)
    except OSError as error:
        raise OSError(error.errno, error.strerror, final) from None
    try:
        with open(descriptor, "r+b") as file:
            yield file
            if os.path.exists(final):
                _copy_permissions(final, descriptor)
        os.replace(partial, final)
    except BaseException:
        os.unlink(partial)
        raise
