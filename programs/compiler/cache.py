"""A folder of results that are slow to make. Any number of runs may use it at once."""

import contextlib
import hashlib
import importlib.metadata
import os
import pickle
import tempfile
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, Literal

Lookup = Literal["hit", "miss", "damaged"]

_HEADER = b"byways cache 1\n"  # then the SHA-256 of the rest, which is a pickle
_SUFFIX = ".entry"


@dataclass(frozen=True)
class Cache:
    """An entry is found only by the same Byways and jaxlib. With no `folder`, none is kept."""

    folder: Path | None

    def get(self, *key: object) -> tuple[Lookup, Any]:
        try:
            if (path := self._path(key)) is None:
                return "miss", None
            data = path.read_bytes()
        except OSError:
            return "miss", None
        payload = data[len(_HEADER) + 32 :]
        if not data.startswith(_HEADER + hashlib.sha256(payload).digest()):
            return "damaged", None
        with contextlib.suppress(OSError):
            path.touch()  # for `prune`
        return "hit", pickle.loads(payload)

    def put(self, value: object, *key: object) -> None:
        """A folder that cannot be written to costs only time."""
        if (path := self._path(key)) is None:
            return
        payload = pickle.dumps(value)
        with contextlib.suppress(OSError):
            path.parent.mkdir(0o700, parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile(dir=path.parent, suffix=_SUFFIX, delete=False) as file:
                file.write(_HEADER + hashlib.sha256(payload).digest() + payload)
            os.replace(file.name, path)

    def prune(self, most_bytes: int) -> None:
        """Deletes the entries that were used longest ago."""
        with contextlib.suppress(OSError):  # another run is pruning too
            paths = self.folder.glob(f"*{_SUFFIX}") if self.folder else ()
            entries = [(path.stat(), path) for path in paths]
            for stat, path in sorted(entries, key=lambda entry: -entry[0].st_mtime):
                if (most_bytes := most_bytes - stat.st_size) < 0:
                    path.unlink()

    def _path(self, key: tuple[object, ...]) -> Path | None:
        digest = hashlib.sha256(_software())
        for part in key:
            digest.update(
                hashlib.sha256(part if isinstance(part, bytes) else repr(part).encode()).digest()
            )
        return self.folder and self.folder / f"{digest.hexdigest()}{_SUFFIX}"


@cache
def _software() -> bytes:
    """Byways' source stands for its version, so that a changed price model finds no old price."""
    from byways import cluster, programs

    digest = hashlib.sha256(importlib.metadata.version("jaxlib").encode())
    for package in (cluster, programs):
        for path in sorted(Path(package.__path__[0]).rglob("*.py")):
            digest.update(path.read_bytes())
    return digest.digest()
