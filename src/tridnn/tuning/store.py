"""Where records are kept: a file each in the user's cache folder, above those that ship in the package.

A job never fails on account of them. A file is replaced whole or not at all, trouble with one leaves the others
alone, and however much of it there is, a process is warned once.
"""

from __future__ import annotations

import functools
import hashlib
import os
import uuid
import warnings
from contextlib import ExitStack, suppress
from pathlib import Path

import filelock
import platformdirs

from tridnn.core.errors import InvalidArgumentError
from tridnn.tuning.records import NewerFormatError, Record, decode, encode

SHIPPED = Path(__file__).with_name("shipped")
_LOCK_SECONDS = 5
_NAME_DIGITS = 32
_OUR_NAMES = "[0-9a-f]" * _NAME_DIGITS  # the folder may hold other files, which are left alone

_unsaved: dict[Path, Record] = {}  # what could not be written still serves this process
_warned_of: set[Path] = set()


def folder() -> Path:
    return Path(os.environ.get("TRIDNN_CACHE_DIR") or platformdirs.user_cache_dir("tridnn"), "records")


def own(arch: str, key: str) -> Record | None:
    path = _path(arch, key)
    found = [_unsaved[path]] if path in _unsaved else _read_or_warn(path)
    return next((record for record in found if (record.arch, record.key) == (arch, key)), None)


def own_or_shipped(arch: str, key: str) -> Record | None:
    return own(arch, key) or shipped().get((arch, key))


def all_own() -> list[Record]:
    found = [record for path in folder().glob(f"{_OUR_NAMES}.json") for record in _read_or_warn(path)]
    return sorted(found, key=lambda record: (record.arch, record.key))


@functools.cache
def shipped() -> dict[tuple[str, str], Record]:
    return {(each.arch, each.key): each for path in sorted(SHIPPED.glob("*.json")) for each in _read_or_warn(path)}


def remember(record: Record) -> None:
    """Saves it if that can be done, and else keeps it for this process."""
    try:
        save(record)
    except (OSError, NewerFormatError) as error:
        _unsaved[_path(record.arch, record.key)] = record.over(own(record.arch, record.key))
        _warn(f"tuning records last only as long as this process, since they cannot be saved: {error}")


def save(record: Record) -> None:
    """Lays it over the one on disk. A later version's is left as it is, with an error."""
    path = _path(record.arch, record.key)
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_suffix(f".{uuid.uuid4().hex}.draft")
    with ExitStack() as stack:
        # The lock only saves another writer's results from being laid aside, so the write goes on without it.
        with suppress(OSError, NotImplementedError):
            stack.enter_context(filelock.FileLock(path.parent / "lock", timeout=_LOCK_SECONDS))
        stack.callback(draft.unlink, missing_ok=True)
        draft.write_text(encode([record.over(_unsaved.get(path)).over(_replaceable(path))]), encoding="utf-8")
        draft.replace(path)
    _unsaved.pop(path, None)


def clear() -> int:
    """Deletes the user's records, damaged ones too, and returns how many there were."""
    records = list(folder().glob(f"{_OUR_NAMES}.json"))
    for path in (*records, *folder().glob(f"{_OUR_NAMES}.*.draft")):
        path.unlink(missing_ok=True)
    _unsaved.clear()
    return len(records)


def _path(arch: str, key: str) -> Path:
    return folder() / f"{hashlib.sha256(f'{arch} {key}'.encode()).hexdigest()[:_NAME_DIGITS]}.json"


def _replaceable(path: Path) -> Record | None:
    try:
        return next(iter(decode(path.read_bytes(), str(path))), None)
    except NewerFormatError:
        raise
    except (OSError, InvalidArgumentError):
        return None


def _read_or_warn(path: Path) -> list[Record]:
    try:
        return decode(path.read_bytes(), str(path))
    except (FileNotFoundError, NotADirectoryError):
        return []
    except (OSError, InvalidArgumentError) as error:
        _warn(f"a tuning record is ignored: {error}")
        return []


def _warn(message: str) -> None:
    if folder() not in _warned_of:
        _warned_of.add(folder())
        warnings.warn(f"tridnn: {message}", RuntimeWarning, stacklevel=2)
