"""Reads text files, and CSV files as people and spreadsheets write them."""

import csv
import difflib
import io
import itertools
import math
import re
import sys
import unicodedata
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import charset_normalizer

from byways.cluster.errors import ConfigError

_DELIMITERS = ",;\t"
_ENCODINGS = ["utf_8", "utf_16", "cp1252"]  # these files are too short to tell more apart
_MAX_FILE_BYTES = 8 * 2**20
_MAX_ROWS = 10_000
_MAX_TITLE_LINES = 20
_FROM_FULL_WIDTH = {code + 0xFEE0: code for code in range(ord("!"), ord("~") + 1)}
_DECIMAL_COMMA = re.compile(r"(?![1-9]\d{0,2},\d{3}(?!\d))\d+,\d+[^,.]*")  # 1,25 but not 1,250


class Record(NamedTuple):
    """One row of a table: its cells that are not empty, by their lower-case column names."""

    line: int
    cells: dict[str, str]


def read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_FILE_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None
    if len(data) > _MAX_FILE_BYTES:
        raise ConfigError(f"{path} is over 8 MiB, which is the most; split it")
    readings = charset_normalizer.from_bytes(data, cp_isolation=_ENCODINGS, threshold=math.inf)
    if not readings:
        raise ConfigError(f"{path} is not readable as text; save it as UTF-8")
    # Not `best()`, which takes a short UTF-8 file with one Greek letter for cp1252.
    return str(max(readings, key=lambda reading: reading.multi_byte_usage))


def read_records(path: Path) -> list[Record]:
    try:
        rows = _rows_from_header(read_text(path))
    except csv.Error as error:
        raise ConfigError(f"{path} cannot be read as a CSV file: {error}") from None
    if len(rows) < 2:
        raise ConfigError(f"{path} has no rows; expected a header, and a line for each row")
    names = [_column_name(cell) for cell in rows.pop(min(rows))]
    if len(rows) > _MAX_ROWS:
        raise ConfigError(f"{path} has {len(rows):,} rows; split it into files of {_MAX_ROWS:,}")
    if repeated := [name for name in names if name and names.count(name) > 1]:
        raise ConfigError(f"{path} has two columns named {repeated[0]}; remove one")
    records = []
    for line, row in rows.items():
        if any(row[len(names) :]) or any(names[len(row) :]):
            raise ConfigError(
                f"{path}, line {line} has {len(row)} cells, and the header {len(names)}"
            )
        cells = {name: cell for name, cell in zip(names, row, strict=False) if cell}
        records.append(Record(line, cells))
    return records


def settings_in(cells: Mapping[str, str], keys: Collection[str]) -> dict[str, Any]:
    """The cells under `keys`, with a point for each comma that can only be a decimal one."""
    settings = {}
    for key in keys:
        if key in cells:
            cell = cells[key].translate(_FROM_FULL_WIDTH)
            settings[key] = cell.replace(",", ".") if _DECIMAL_COMMA.fullmatch(cell) else cell
    return settings


def warn_of_ignored_columns(path: Path, records: Sequence[Record], known: Collection[str]) -> None:
    """Other columns may hold notes, so they are no error. But one may be a misspelt setting."""
    used = dict.fromkeys(column for record in records for column in record.cells)
    unused = [column for column in known if column not in used]
    ignored = []
    for column in used:
        if column not in known:
            near = difflib.get_close_matches(column, unused, n=1, cutoff=0.7)
            ignored.append(f"{column} (did you mean {near[0]}?)" if near else column or "(unnamed)")
    if ignored:
        print(f"byways: {path}: ignored the columns {', '.join(ignored)}", file=sys.stderr)


def _column_name(cell: str) -> str:
    return re.sub(r"[\s-]+", "_", unicodedata.normalize("NFKC", cell).strip().lower())


def _rows_from_header(text: str) -> dict[int, list[str]]:
    """The rows that are not blank, by line. The header is the early line with the most names."""
    lines = io.StringIO(text, newline=None).readlines()

    def count_names(skipped: int, delimiter: str) -> int:
        cells = next(csv.reader([lines[skipped]], delimiter=delimiter, skipinitialspace=True))
        return sum(_column_name(cell).isidentifier() for cell in cells)

    starts = itertools.product(range(min(len(lines), _MAX_TITLE_LINES)), _DELIMITERS)
    skipped, delimiter = max(starts, key=lambda start: count_names(*start), default=(0, ","))
    reader = csv.reader(lines[skipped:], delimiter=delimiter, skipinitialspace=True, strict=True)
    rows = {}
    for row in reader:
        cells = [cell.strip() for cell in row]
        if any(cells):
            rows[skipped + reader.line_num] = cells
    return rows
