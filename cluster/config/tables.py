"""Reads files, and CSV files as people and spreadsheets write them."""

import csv
import io
import re
import unicodedata
from pathlib import Path

from byways.cluster.errors import ConfigError

_DELIMITERS = ",;\t"
_MAX_FILE_BYTES = 8 * 2**20
_MAX_ROWS = 10_000

_Rows = list[tuple[int, list[str]]]  # each with its line


def read_bytes(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_FILE_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None
    if len(data) > _MAX_FILE_BYTES:
        raise ConfigError(f"{path} is over 8 MiB, which is the most; split it")
    return data


def _column_name(cell: str) -> str:
    return re.sub(r"[\s-]+", "_", cell.strip().lower())


def _rows(text: str) -> _Rows:
    """From the header on. Of the first lines, that is the first with the most names in it."""
    lines = io.StringIO(text, newline=None).readlines()

    def names(skipped: int, delimiter: str) -> int:
        cells = next(csv.reader([lines[skipped]], delimiter=delimiter, skipinitialspace=True))
        return sum(_column_name(cell).isidentifier() for cell in cells)

    starts = [(i, delimiter) for i in range(min(len(lines), 20)) for delimiter in _DELIMITERS]
    skipped, delimiter = max(starts, key=lambda start: names(*start), default=(0, ","))
    reader = csv.reader(lines[skipped:], delimiter=delimiter, skipinitialspace=True, strict=True)
    rows = [(skipped + reader.line_num, [cell.strip() for cell in row]) for row in reader]
    return [(line, row) for line, row in rows if any(row)]


def read_records(path: Path) -> list[tuple[int, dict[str, str]]]:
    """Each row's line, and its cells that are not empty, by their lower-case column names."""
    data = read_bytes(path)
    try:
        text = data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
        rows = _rows(unicodedata.normalize("NFKC", text))
    except (UnicodeError, csv.Error) as error:
        raise ConfigError(f"{path} cannot be read as a UTF-8 CSV file: {error}") from None
    if len(rows) < 2:
        raise ConfigError(f"{path} has no rows; expected a header, and a line for each row")
    if len(rows) > _MAX_ROWS + 1:
        raise ConfigError(
            f"{path} has {len(rows) - 1:,} rows; split it into files of {_MAX_ROWS:,}"
        )
    names = list(map(_column_name, rows[0][1]))
    if repeated := [name for name in names if name and names.count(name) > 1]:
        raise ConfigError(f"{path} has two columns named {repeated[0]}; remove one")
    for line, row in rows[1:]:
        if any(row[len(names) :]) or any(names[len(row) :]):
            raise ConfigError(
                f"{path}, line {line} has {len(row)} cells, and the header {len(names)}"
            )
    return [
        (line, {n: cell for n, cell in zip(names, row, strict=False) if cell})
        for line, row in rows[1:]
    ]
