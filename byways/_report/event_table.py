"""Writes `events.parquet`."""

from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from byways.programs.timeline.events import Event

_ROWS_PER_GROUP = 2048
_SCHEMA = pa.schema(
    [
        ("kind", pa.string()),
        ("name", pa.string()),
        ("start_ns", pa.int64()),
        ("end_ns", pa.int64()),
        ("slices", pa.list_(pa.int32())),
        ("devices", pa.list_(pa.int32())),
        ("ici_ns", pa.int64()),
        ("dcn_ns", pa.int64()),
        ("flops", pa.float64()),
        ("size_bytes", pa.int64()),
        ("value", pa.float64()),
        ("labels", pa.string()),
        ("failed", pa.bool_()),
        ("hbm_bytes", pa.int64()),
        ("tenant", pa.int32()),
    ],
    metadata={"byways.schema": "1", "byways.clock": "simulated"},
)
COLUMNS = _SCHEMA.names


class EventTable:
    def __init__(self, path: Path) -> None:
        self._writer = pq.ParquetWriter(path, _SCHEMA)
        self._events: list[Event] = []

    def add(self, event: Event) -> None:
        self._events.append(event)
        if len(self._events) == _ROWS_PER_GROUP:
            self._flush()

    def close(self) -> None:
        self._flush()
        self._writer.close()

    def _flush(self) -> None:
        events, self._events = self._events, []
        columns = {name: [getattr(event, name) for event in events] for name in COLUMNS}
        self._writer.write_table(pa.table(columns, schema=_SCHEMA))
