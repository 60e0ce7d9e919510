"""Turns a run's events into the compact series that `report.html` draws."""

import base64
import gzip
from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

_BINS = 400
_MOST_POINTS = 4000  # of a metric
_MOST_METRICS = 40
_MOST_FAULTS = 2000
_SLICE_LANES = {"programs": ("compute", "aborted"), "transfers": ("transfer", "upload")}
_CLIENT_LANES = {"spans": ("span",), "waits": ("wait", "read", "store", "sleep", "restart")}

_Array = NDArray[Any]


def page_data(summary: Mapping[str, Any], events: pa.Table) -> dict[str, Any]:
    columns = _Columns(events)
    edges = np.linspace(0, summary["simulated_seconds"] or 1e-9, _BINS + 1)
    lanes = [
        columns.lane(f"client {title}", np.flatnonzero(columns.is_kind(*kinds)))
        for title, kinds in _CLIENT_LANES.items()
    ]
    hbm = []
    for index in range(len(summary["slices"])):
        rows = columns.rows_on(index)
        for title, kinds in _SLICE_LANES.items():
            lanes.append(
                columns.lane(f"slice {index} {title}", rows[columns.is_kind(*kinds)[rows]])
            )
        hbm.append(columns.hbm_gib(rows, edges))
    return {
        "seconds": edges[-1],
        "names": columns.names,
        "lanes": [lane for lane in lanes if lane["count"]],
        "faults": summary["faults"][:_MOST_FAULTS],
        "bins": ((edges[1:] + edges[:-1]) / 2).tolist(),
        "hbm": hbm,
        "hbmCapacity": summary["hbm_capacity_bytes"] / 2**30,
        "links": {link: columns.link_share(link, edges, len(hbm)) for link in ("ICI", "DCN")},
        "metrics": [_thinned(*item) for item in list(summary["metrics"].items())[:_MOST_METRICS]],
    }


class _Columns:
    """The events as NumPy arrays, from which each of the page's series is cut."""

    def __init__(self, events: pa.Table) -> None:
        self._events = events
        kinds = events["kind"].combine_chunks().dictionary_encode()
        self._kinds = kinds.dictionary.to_pylist()
        self._kind = kinds.indices.to_numpy()
        names = events["name"].combine_chunks().dictionary_encode()
        self.names = names.dictionary.to_pylist()
        self._name = names.indices.to_numpy()
        self._start_seconds = events["start_ns"].to_numpy() / 1e9
        self._end_seconds = events["end_ns"].to_numpy() / 1e9
        slices = events["slices"].combine_chunks()
        self._slice = slices.flatten().to_numpy()
        self._slice_counts = np.diff(slices.offsets.to_numpy())
        self._row_of_slice = np.repeat(np.arange(len(events)), self._slice_counts)

    def is_kind(self, *kinds: str) -> _Array:
        return np.isin(self._kind, [i for i, kind in enumerate(self._kinds) if kind in kinds])

    def rows_on(self, index: int) -> _Array:
        return np.asarray(self._row_of_slice[self._slice == index])

    def lane(self, title: str, rows: _Array) -> dict[str, Any]:
        """Gzipped, in order of start: the starts as f64, durations as f32 and names as u32."""
        rows = rows[np.argsort(self._start_seconds[rows], kind="stable")]
        start, end = self._start_seconds[rows], self._end_seconds[rows]
        parts = start.astype("<f8"), (end - start).astype("<f4"), self._name[rows].astype("<u4")
        packed = gzip.compress(b"".join(part.tobytes() for part in parts), 1, mtime=0)
        return {"title": title, "count": len(rows), "packed": base64.b64encode(packed).decode()}

    def hbm_gib(self, rows: _Array, edges: _Array) -> list[float]:
        """The most that a request in each bin needed. A bin with none repeats the one before."""
        needs = self._events["hbm_bytes"].to_numpy()[rows]
        peaks = np.zeros(_BINS)
        bins = np.minimum(np.searchsorted(edges, self._start_seconds[rows], "right") - 1, _BINS - 1)
        np.maximum.at(peaks, bins, needs / 2**30)
        last_used_bin = np.maximum.accumulate(np.where(peaks > 0, np.arange(_BINS), 0))
        gib: list[float] = peaks[last_used_bin].tolist()
        return gib

    def link_share(self, link: str, edges: _Array, slices: int) -> list[float]:
        """The mean number of transfers and stalled programs on a slice, in each bin."""
        seconds = self._events[f"{link.lower()}_ns"].to_numpy() / 1e9 * self._slice_counts / slices
        rows = np.flatnonzero((seconds > 0) & (self._end_seconds > self._start_seconds))
        if not len(rows):
            return [0] * _BINS
        # An event's link time is spread over its whole length.
        rate = seconds[rows] / (self._end_seconds - self._start_seconds)[rows]
        times = np.concatenate([self._start_seconds[rows], self._end_seconds[rows]])
        order = np.argsort(times)
        rates = np.cumsum(np.concatenate([rate, -rate])[order])
        total = np.concatenate([[0], np.cumsum(rates[:-1] * np.diff(times[order]))])
        shares: list[float] = (
            np.diff(np.interp(edges, times[order], total)) / np.diff(edges)
        ).tolist()
        return shares


def _thinned(name: str, values: list[float | None]) -> dict[str, Any]:
    """Keeps the lowest and the highest of each stretch, so that no spike is lost."""
    kept = list(range(len(values)))
    if (stride := 2 * len(values) // _MOST_POINTS) > 2:
        numbers = np.nan_to_num(np.array(values, float), nan=np.inf)
        parts = ((start, numbers[start : start + stride]) for start in kept[::stride])
        kept = sorted(
            {start + int(i) for start, part in parts for i in (part.argmin(), part.argmax())}
        )
    return {"name": name, "x": kept, "y": [values[i] for i in kept]}
