"""The cache of prices and executables."""

import contextlib
import pickle
import resource
import sqlite3
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from byways.cluster.config.schema import CacheConfig
from byways.programs.compiler.cache import open_cache

MISS = ("miss", None)


def opened(folder, **settings):
    return open_cache(CacheConfig(dir=str(folder), **settings))


def size_bytes(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


@pytest.fixture
def cache(tmp_path):
    cache = opened(tmp_path / "cache")
    cache.put({"price": 1}, b"code", 8)
    return cache


def test_an_entry_is_found_by_its_whole_key(cache):
    assert pickle.loads(pickle.dumps(cache)).get(b"code", 8) == ("hit", {"price": 1})
    assert cache.get(b"code", 4) == cache.get(b"code") == MISS
    assert cache.folder.stat().st_mode & 0o777 == 0o700


@pytest.mark.skipif(sys.platform != "linux", reason="other systems have their own folder")
def test_the_default_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "xdg"))
    assert open_cache(CacheConfig()).folder == tmp_path / "xdg/byways"
    monkeypatch.delenv("XDG_CACHE_HOME")
    assert open_cache(CacheConfig()).folder == tmp_path / ".cache/byways"
    assert opened("~/mine").folder == tmp_path / "mine"


def test_no_bytes_means_no_cache(tmp_path):
    cache = opened(tmp_path, max_bytes=0)
    cache.put(1, "key")
    assert (cache.folder, cache.get("key"), list(tmp_path.iterdir())) == (None, MISS, [])


@pytest.mark.parametrize("pattern", ["*.val", "cache.db"])
@pytest.mark.parametrize("damage", [lambda data: data[::-1], lambda data: data[: len(data) // 4]])
def test_damage_is_reported_and_rebuilt(cache, pattern, damage):
    (path,) = cache.folder.rglob(pattern)
    damaged = damage(path.read_bytes())
    path.unlink()
    path.write_bytes(damaged)
    cache = opened(cache.folder)
    assert cache.get(b"code", 8) == ("damaged", None)
    cache.put(2, b"code", 8)
    assert cache.get(b"code", 8) == ("hit", 2)


def test_a_database_that_is_damaged_while_open(cache):
    next(cache.folder.rglob("cache.db")).write_bytes(b"")
    assert cache.get(b"code", 8) == ("damaged", None)
    cache.put(2, b"code", 8)
    assert cache.get(b"code", 8) == ("hit", 2)


def test_a_folder_that_cannot_be_made(tmp_path):
    (tmp_path / "file").touch()
    cache = opened(tmp_path / "file/cache")
    cache.put(1, "key")
    assert cache.get("key") == MISS


def test_a_full_disk_loses_no_entry(cache):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
    try:
        cache.put(bytes(1000), "large")
        cache.put(1, "small")
        lookup, _ = cache.get(b"code", 8)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert lookup != "damaged"
    assert cache.get("large") == MISS
    assert cache.get(b"code", 8) == ("hit", {"price": 1})


def test_a_locked_database_is_a_miss(cache):
    with contextlib.closing(sqlite3.connect(next(cache.folder.rglob("cache.db")))) as other:
        other.execute("BEGIN EXCLUSIVE")
        assert cache.get(b"code", 8) == MISS
    assert cache.get(b"code", 8) == ("hit", {"price": 1})


def test_the_entries_used_longest_ago_make_room(tmp_path):
    cache = opened(tmp_path, max_bytes=10**6)
    for key in range(100):
        cache.put(bytes(20_000), key)
        assert cache.get(0)[0] == "hit"
    assert size_bytes(tmp_path) <= 10**6
    assert (cache.get(1), cache.get(99)[0]) == (MISS, "hit")
    next(tmp_path.rglob("*.val")).with_name("unfinished.val").write_bytes(bytes(10**6))
    opened(tmp_path, max_bytes=500_000)
    assert size_bytes(tmp_path) <= 500_000


def test_old_entries_go_and_the_users_files_stay(tmp_path):
    for name in ("0" * 64 + ".entry", "tmpab_d1234.entry", "diary.entry"):
        (tmp_path / name).touch()
    opened(tmp_path)
    assert [path.name for path in tmp_path.glob("*.entry")] == ["diary.entry"]


def test_runs_and_threads_share_a_new_folder(tmp_path):
    script = """
import sys
from pathlib import Path
from byways.programs.compiler.cache import Cache
cache = Cache(Path(sys.argv[1]))
for key in range(30):
    cache.put(key, key)
    assert cache.get(key) == ("hit", key)
"""
    runs = [subprocess.Popen([sys.executable, "-c", script, tmp_path]) for _ in range(2)]
    cache = opened(tmp_path)

    def use(key):
        cache.put(key, key)
        return cache.get(key)

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(use, range(100))) == [("hit", key) for key in range(100)]
    assert [run.wait() for run in runs] == [0, 0]
