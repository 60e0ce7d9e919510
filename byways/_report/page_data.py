"""Turns a run's events into the compact series that `report.html` draws."""

import base64
import gzip
import json
from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

_BINS = 400
_MOST_POINTS = 4000  # of a metric
_MOST_METRICS = 40
_MOST_FAULTS = 2000

_Array = NDArray[Any]


def timeline_data(summary: Mapping[str, Any], events: pa.Table) -> dict[str, Any]:
    columns = _Columns(events)
    slices = len(summary["slices"])
    edges = np.linspace(0, summary["simulated_seconds"] or 1e-9, _BINS + 1)
    return {
        "seconds": edges[-1],
        "events": _packed_events(events),
        "steps": _packed_steps(events),
        "faults": summary["faults"][:_MOST_FAULTS],
        "bins": ((edges[1:] + edges[:-1]) / 2).tolist(),
        "hbm": [columns.hbm_gib(columns.rows_on(index), edges) for index in range(slices)],
        "links": {link: columns.link_share(link, edges, slices) for link in ("ICI", "DCN")},
        "metrics": [_thinned(*item) for item in list(summary["metrics"].items())[:_MOST_METRICS]],
    }


def packed(content: bytes) -> str:
    return base64.b64encode(gzip.compress(content, 1, mtime=0)).decode()


def _numbers(values: _Array) -> dict[str, Any]:
    """A column for `unpack.js`. Its first bytes come first, and so on, which gzips far better."""
    planes = np.ascontiguousarray(values, "<f8").view(np.uint8).reshape(-1, 8).T
    return {"packed": packed(planes.tobytes())}


def _choices(column: pa.Array | pa.ChunkedArray) -> dict[str, Any]:
    """A column of texts, as the distinct ones and each row's index among them."""
    encoded = pa.chunked_array([column], pa.string()).combine_chunks().dictionary_encode()
    return {"choices": encoded.dictionary.to_pylist(), **_numbers(encoded.indices.to_numpy())}


def _packed_events(events: pa.Table) -> dict[str, Any]:
    """Each event once, however many slices it is on. One that holds another comes before it."""
    drawn = events.filter(
        pc.invert(pc.is_in(events["kind"], pa.array(["metric", "fault", "step"])))
    )
    drawn = drawn.sort_by([("start_ns", "ascending"), ("end_ns", "descending")])
    starts_ns = drawn["start_ns"].to_numpy()
    has_programs = "program" in drawn.column_names  # the first release did not write it
    slices, devices = (
        pc.binary_join(drawn[name].cast(pa.list_(pa.string())), ",")
        for name in ("slices", "devices")
    )
    return {
        "start_ns": _numbers(starts_ns),
        "length_ns": _numbers(drawn["end_ns"].to_numpy() - starts_ns),
        "ici_ns": _numbers(drawn["ici_ns"].to_numpy()),
        "dcn_ns": _numbers(drawn["dcn_ns"].to_numpy()),
        "size_bytes": _numbers(drawn["size_bytes"].to_numpy()),
        "kind": _choices(drawn["kind"]),
        "name": _choices(drawn["name"]),
        "program": _choices(drawn["program"] if has_programs else pa.repeat("", len(drawn))),
        "place": _choices(pc.binary_join_element_wise(slices, devices, "/")),
    }


def _packed_steps(events: pa.Table) -> dict[str, Any]:
    """The first release wrote no events of the kind `step`, so there the spans stand for them."""
    steps = events.filter(pc.field("kind") == "step")
    if not len(steps):
        steps = events.filter((pc.field("kind") == "span") & (pc.field("name") == "step"))
    steps = steps.sort_by("start_ns")
    labels = [json.loads(text or "{}") for text in steps["labels"].to_pylist()]
    numbers = [str(own.get("step", index)) for index, own in enumerate(labels)]
    states = [str(own.get("unsteady", "marked") or "steady") for own in labels]
    fates = [
        "kept" if own.get("kept", not failed) else "lost"
        for own, failed in zip(labels, steps["failed"].to_pylist(), strict=True)
    ]
    starts_ns = steps["start_ns"].to_numpy()
    return {
        "start_ns": _numbers(starts_ns),
        "length_ns": _numbers(steps["end_ns"].to_numpy() - starts_ns),
        "number": _choices(pa.array(numbers, pa.string())),
        "state": _choices(pa.array(states, pa.string())),
        "fate": _choices(pa.array(fates, pa.string())),
    }


class _Columns:
    """The events as NumPy arrays, from which the series of HBM and of links are cut."""

    def __init__(self, events: pa.Table) -> None:
        self._events = events
        self._start_seconds = events["start_ns"].to_numpy() / 1e9
        self._end_seconds = events["end_ns"].to_numpy() / 1e9
        slices = events["slices"].combine_chunks()
        self._slice = slices.flatten().to_numpy()
        self._slice_counts = np.diff(slices.offsets.to_numpy())
        self._row_of_slice = np.repeat(np.arange(len(events)), self._slice_counts)

    def rows_on(self, index: int) -> _Array:
        return np.asarray(self._row_of_slice[self._slice == index])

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
