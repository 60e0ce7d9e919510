"""Keeps prices and executables on disk, for any number of runs and threads at once."""

import contextlib
import functools
import hashlib
import importlib.metadata
import os
import pickle
import re
import shutil
import sqlite3
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import diskcache
import platformdirs

from byways.cluster.config.schema import CacheConfig

Lookup = Literal["hit", "miss", "damaged"]

_STORE = "byways-entries"  # a subfolder, which can be discarded whatever else `cache.dir` holds
_OLD_ENTRY = re.compile(r"([0-9a-f]{64}|tmp\w{8})\.entry")  # from before there was a database
_CHECKSUM_BYTES = hashlib.sha256().digest_size
_LOCK_TIMEOUT_WALL_SECONDS = 2
# What diskcache lets through. Garbage in its tables comes out as one of the last two.
_STORE_ERRORS = (OSError, diskcache.Timeout, sqlite3.Error, ValueError, TypeError)
_UNAVAILABLE = (
    "SQLITE_BUSY",
    "SQLITE_CANTOPEN",
    "SQLITE_FULL",
    "SQLITE_IOERR",
    "SQLITE_LOCKED",
    "SQLITE_NOMEM",
    "SQLITE_PERM",
    "SQLITE_READONLY",
)


@dataclass(frozen=True)
class Cache:
    """A folder of results that are slow to make. With no `folder`, none is kept.

    An entry is found only by the same Byways and jaxlib. A folder that is full, locked or cannot
    be written to costs only time.
    """

    folder: Path | None
    max_bytes: int = CacheConfig().max_bytes

    def get(self, *key: object) -> tuple[Lookup, Any]:
        if self.folder is None:
            return "miss", None
        try:
            with _store(self.folder, self.max_bytes) as store:
                entry = store.get(_digest(key))
        except _STORE_ERRORS as error:
            if not _is_damage(error):
                return "miss", None
            _discard_store(self.folder)
            return "damaged", None
        if entry is None:
            return "miss", None
        payload = entry[_CHECKSUM_BYTES:]
        if entry[:_CHECKSUM_BYTES] != hashlib.sha256(payload).digest():
            return "damaged", None
        return "hit", pickle.loads(payload)

    def put(self, value: object, *key: object) -> None:
        """Past `max_bytes`, this evicts the entries that were used longest ago."""
        if self.folder is None:
            return
        payload = pickle.dumps(value)
        if len(payload) > self.max_bytes:
            return
        try:
            with _store(self.folder, self.max_bytes) as store:
                store.set(_digest(key), hashlib.sha256(payload).digest() + payload)
                store.cull()
        except _STORE_ERRORS as error:
            if _is_damage(error):
                _discard_store(self.folder)


def open_cache(config: CacheConfig) -> Cache:
    """Finds the folder and trims it to size. Call it before a private Ray changes `HOME`."""
    if not config.max_bytes:
        return Cache(None)
    folder = Path(os.path.expanduser(config.dir or platformdirs.user_cache_dir("byways")))
    folder = folder.absolute()
    with contextlib.suppress(OSError):
        for path in folder.iterdir():
            if _OLD_ENTRY.fullmatch(path.name):
                path.unlink(missing_ok=True)
    # Any damage is left for `get` to report and repair.
    with contextlib.suppress(*_STORE_ERRORS), _store(folder, config.max_bytes) as store:
        _trim(store)
    return Cache(folder, config.max_bytes)


def _trim(store: diskcache.Cache) -> None:
    store.cull()
    # A write that was killed, or met a full disk, leaves a file that the database does not count.
    if sum(path.stat().st_size for path in Path(store.directory).rglob("*.val")) > store.size_limit:
        with contextlib.suppress(Warning):  # raised under `-W error`
            store.check(fix=True)


def _store(folder: Path, max_bytes: int) -> diskcache.Cache:
    """Use it in a `with` block, whose end releases any lock that a failed commit still holds."""
    folder.mkdir(0o700, parents=True, exist_ok=True)
    (folder / _STORE).mkdir(0o700, exist_ok=True)
    database = folder / _STORE / diskcache.core.DBNAME
    if not database.exists():
        sqlite3.connect(database).close()
    return _connect(database, database.stat().st_ino, max_bytes)


@functools.lru_cache(maxsize=4)
def _connect(database: Path, inode: int, max_bytes: int) -> diskcache.Cache:
    """Keyed by `inode` too, so that a process follows when another has replaced the database."""
    # While it opens a locked database, diskcache ignores its timeout and retries for a minute.
    with contextlib.closing(sqlite3.connect(database, _LOCK_TIMEOUT_WALL_SECONDS)) as probe:
        probe.execute("BEGIN IMMEDIATE")
    return diskcache.Cache(
        database.parent,
        timeout=_LOCK_TIMEOUT_WALL_SECONDS,
        size_limit=max_bytes,
        eviction_policy="least-recently-used",
        cull_limit=0,  # `put` culls
        disk_min_file_size=0,
        sqlite_journal_mode="truncate",  # a write-ahead log does not work on a network disk
        sqlite_mmap_size=0,  # a mapped file that is cut short kills the process
        sqlite_synchronous=0,  # what a power cut damages is rebuilt
    )


def _is_damage(error: BaseException) -> bool:
    if isinstance(error, OSError | diskcache.Timeout):
        return False
    if isinstance(error.__context__, sqlite3.Error):  # diskcache's rollback failed in its turn
        return _is_damage(error.__context__)
    return not getattr(error, "sqlite_errorname", "").startswith(_UNAVAILABLE)


def _discard_store(folder: Path) -> None:
    shutil.rmtree(folder / _STORE, ignore_errors=True)
    _connect.cache_clear()


def _digest(key: tuple[object, ...]) -> str:
    digest = hashlib.sha256(_software())
    for part in key:
        data = part if isinstance(part, bytes) else repr(part).encode(errors="backslashreplace")
        digest.update(hashlib.sha256(data).digest())
    return digest.hexdigest()


@functools.cache
def _software() -> bytes:
    """Byways' source stands for its version, so that a changed price model finds no old price."""
    from byways import cluster, programs

    digest = hashlib.sha256(importlib.metadata.version("jaxlib").encode())
    for package in (cluster, programs):
        for path in sorted(Path(package.__path__[0]).rglob("*.py")):
            digest.update(path.read_bytes())
    return digest.digest()
