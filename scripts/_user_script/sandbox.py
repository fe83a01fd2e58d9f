"""A sandbox of Linux namespaces, in which a script changes none of the user's files.

What the script writes under the working folder and the temporary folders goes to overlays, which
vanish with it. Everything else is read-only, and the only network is loopback.

A process with threads cannot enter a user namespace, so a fresh fork does.
"""

import ctypes
import fcntl
import os
import socket
import struct
import tempfile
from pathlib import Path

from parallel_state import ArgumentError

_NEW_NAMESPACES = 0x10000000 | 0x00020000 | 0x40000000  # CLONE_NEWUSER, _NEWNS and _NEWNET
_MS_BIND = 0x1000
_MS_PRIVATE = 0x40000
_SYS_MOUNT_SETATTR = 442  # on every architecture
_AT_FDCWD = -100
_AT_RECURSIVE = 0x8000
_MOUNT_ATTR_RDONLY = 1
_SIOCSIFFLAGS = 0x8914
_IFF_UP = 1
_LIBC = ctypes.CDLL(None, use_errno=True)


def enter(writable: Path) -> None:
    """Put this process, which must have one thread, into a new sandbox.

    Args:
        writable: A folder whose changes are real.
    """
    try:
        _enter_namespaces()
        _protect_files(writable)
        _start_loopback()
    except OSError as error:
        raise ArgumentError(
            "The script is kept from changing your files through Linux's user namespaces, but here "
            f"{error.filename or 'that'} failed: {error.strerror}. Pass --allow-writes to run it "
            "anyway. Whatever it then writes or uploads is real, and under dry-run may hold "
            "guessed values."
        ) from None


def _enter_namespaces() -> None:
    user, group = os.geteuid(), os.getegid()
    _check(_LIBC.unshare(_NEW_NAMESPACES), "unshare")
    Path("/proc/self/setgroups").write_text("deny")
    Path("/proc/self/uid_map").write_text(f"{user} {user} 1")
    Path("/proc/self/gid_map").write_text(f"{group} {group} 1")


def _protect_files(writable: Path) -> None:
    working = Path.cwd()
    folders = {Path(name).resolve() for name in (working, tempfile.gettempdir(), "/dev/shm")}
    outermost = [one for one in folders if one.is_dir() and not folders.intersection(one.parents)]
    # Folders are named through descriptors: an overlay may hide them, and their own names may have
    # characters that mean something in a mount's options.
    real = _open(writable)
    _set_attributes("/", _AT_RECURSIVE, add=_MOUNT_ATTR_RDONLY)
    _mount("tmpfs", writable, "tmpfs")
    changes = _open(writable)
    for number, folder in enumerate(outermost):
        upper, work = (changes / f"{name}{number}" for name in ("upper", "work"))
        upper.mkdir()
        work.mkdir()
        options = f"lowerdir={_open(folder)},upperdir={upper},workdir={work},userxattr"
        _mount("overlay", folder, "overlay", options=options)
    _mount(real, writable, flags=_MS_BIND)
    _set_attributes(writable, remove=_MOUNT_ATTR_RDONLY)
    os.chdir(working)  # into its overlay


def _start_loopback() -> None:
    with socket.socket() as handle:
        fcntl.ioctl(handle, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))


def _open(folder: Path) -> Path:
    return Path(f"/proc/self/fd/{os.open(folder, os.O_PATH)}")


def _mount(
    source: str | Path, target: Path, kind: str = "", flags: int = 0, options: str = ""
) -> None:
    result = _LIBC.mount(
        *map(os.fsencode, (source, target, kind)), ctypes.c_ulong(flags), options.encode()
    )
    _check(result, f"mounting over {target}")


def _set_attributes(path: str | Path, flags: int = 0, add: int = 0, remove: int = 0) -> None:
    attributes = struct.pack("4Q", add, remove, _MS_PRIVATE, 0)
    size = ctypes.c_size_t(len(attributes))
    result = _LIBC.syscall(
        _SYS_MOUNT_SETATTR, _AT_FDCWD, os.fsencode(path), flags, attributes, size
    )
    _check(result, "mount_setattr")


def _check(result: int, what: str) -> None:
    if result:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), what)
