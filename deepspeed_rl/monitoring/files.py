"""Atomic writes of files and folders, which a crash cannot leave half done.

Anything unfinished has a name that ends in .partial, and is renamed once it is complete.
"""

import ctypes
import errno
import json
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from deepspeed_rl.errors import InputError, first_line

# This is the format version of run.json, checkpoint.json and the files that they describe.
FORMAT = 3

# torch and safetensors raise their own error types for a failed write, with one of these texts.
_WRITE_ERROR_TEXTS = ("PytorchStreamWriter", "inline_container", "os error", "write(): fd")
# An error without an errno is a short write, which also suggests a full disk.
_DISK_FULL_ERRNOS = (None, errno.ENOSPC, errno.EDQUOT, errno.EFBIG)

# These are Linux's values for `renameat2`.
_AT_FDCWD = -100
_RENAME_EXCHANGE = 2


class UnreadableRecordError(InputError):
    """Raised when a JSON record is missing or damaged."""


def get_partial_path(path: Path) -> Path:
    """Returns the temporary path under which `path` is written."""
    return path.with_name(f"{path.name}.partial")


def sync_path(path: Path) -> None:
    """Flushes a file, or a folder's list of entries, to the disk."""
    fd = os.open(path, os.O_RDONLY)
    try:
        os.fsync(fd)
    except OSError:
        # Some file systems cannot sync a folder.
        if not path.is_dir():
            raise
    finally:
        os.close(fd)


def sync_tree(folder: Path) -> None:
    """Flushes a folder and everything in it to the disk."""
    for path in [*folder.rglob("*"), folder]:
        if not path.is_symlink():
            sync_path(path)


def write_text(path: Path, text: str) -> None:
    """Replaces the file at `path` atomically."""
    write_lines(path, [text])


def write_lines(path: Path, lines: Iterable[str]) -> None:
    """Replaces the file at `path` atomically. The lines bring their own endings."""
    temporary = get_partial_path(path)
    try:
        with temporary.open("w", encoding="utf-8", errors="backslashreplace") as file:
            file.writelines(lines)
        sync_path(temporary)
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def write_record(path: Path, record: dict[str, Any]) -> None:
    """Writes a JSON object atomically, together with the format version."""
    write_text(path, json.dumps({"format": FORMAT} | record, indent=1) + "\n")


def read_record(path: Path) -> dict[str, Any]:
    """Reads a file that `write_record` has written, and refuses a newer format."""
    try:
        record = json.loads(path.read_bytes())
        version = int(record.pop("format"))
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise UnreadableRecordError(
            f"{path} is damaged, or is not a run's: {first_line(error)}. "
            f"Restore it, or remove {path.parent}."
        ) from error
    if version > FORMAT:
        raise InputError(
            f"{path} has format {version}, and this version reads up to {FORMAT}. "
            "Upgrade deepspeed_rl."
        )
    return record


def remove_folder(folder: Path) -> None:
    """Deletes a folder. It is renamed first, so that a half-deleted one never looks complete."""
    if folder.is_symlink():
        folder.unlink()
    elif folder.exists():
        trash = _get_trash_path(folder)
        shutil.rmtree(trash, ignore_errors=True)
        folder.rename(trash)
        shutil.rmtree(trash, ignore_errors=True)


def publish_folder(folder: Path) -> None:
    """Replaces `folder` with its finished .partial folder. The old one is deleted last."""
    temporary = get_partial_path(folder)
    trash = _get_trash_path(folder)
    sync_tree(temporary)
    if not os.path.lexists(folder):
        temporary.rename(folder)
    elif not _exchange(temporary, folder):
        # After a kill between these two renames, `recover_folder` does the second.
        _delete(trash)
        folder.rename(trash)
        try:
            temporary.rename(folder)
        except BaseException:
            if not os.path.lexists(folder):
                trash.rename(folder)
            raise
    sync_path(folder.parent)
    _delete(temporary)
    _delete(trash)


def recover_folder(folder: Path) -> None:
    """Finishes a `publish_folder` that was killed, or removes what it has left."""
    temporary = get_partial_path(folder)
    trash = _get_trash_path(folder)
    if not os.path.lexists(folder) and os.path.lexists(trash) and temporary.exists():
        # The old folder is moved away only once the new one is complete.
        temporary.rename(folder)
    _delete(temporary)
    _delete(trash)


def _get_trash_path(folder: Path) -> Path:
    return get_partial_path(folder.with_name(f"{folder.name}.old"))


def _delete(folder: Path) -> None:
    """Deletes a folder, or a link to one, if it exists."""
    if folder.is_symlink():
        folder.unlink()
    else:
        shutil.rmtree(folder, ignore_errors=True)


def _exchange(first: Path, second: Path) -> bool:
    """Swaps two paths atomically. Returns False where that cannot be done, as on NFS."""
    renameat2 = getattr(ctypes.CDLL(None), "renameat2", None)
    if renameat2 is None:
        return False
    return renameat2(_AT_FDCWD, bytes(first), _AT_FDCWD, bytes(second), _RENAME_EXCHANGE) == 0


@contextmanager
def explain_write_errors(path: Path, is_shared: bool = False) -> Iterator[None]:
    """Turns a failure to write `path` into an `InputError` with advice, and cleans up.

    Args:
        path: The file or folder that the block writes.
        is_shared: True if other ranks write there too. The .partial folder is then left alone.
    """
    try:
        yield
    except Exception as error:
        io_error = _find_io_error(error)
        if io_error is None:
            raise
        # The free space is measured before the clean-up frees some.
        advice = _suggest_remedy(io_error, path)
        if not is_shared:
            shutil.rmtree(get_partial_path(path), ignore_errors=True)
        reason = getattr(io_error, "strerror", None) or "a write fell short"
        raise InputError(
            f"Cannot write {path}: {reason}. {advice}, and run the same command. "
            "Earlier checkpoints are whole."
        ) from error


def _find_io_error(error: BaseException) -> BaseException | None:
    """Returns `error` or the error behind it, whichever comes from the file system."""
    for candidate in (error, error.__context__):
        if isinstance(candidate, ConnectionError | TimeoutError):
            continue
        if isinstance(candidate, OSError):
            return candidate
        if any(text in str(candidate) for text in _WRITE_ERROR_TEXTS):
            return candidate
    return None


def _suggest_remedy(io_error: BaseException, path: Path) -> str:
    if getattr(io_error, "errno", None) not in _DISK_FULL_ERRNOS:
        return "Mend that"
    existing_parent = next(parent for parent in path.absolute().parents if parent.exists())
    free_bytes = shutil.disk_usage(existing_parent).free
    return f"The disk had {free_bytes / 2**30:.2f} GiB free. Make room"
