"""Reads CSV files as people and spreadsheets write them."""

import csv
import io
from pathlib import Path

from byways.cluster.errors import ConfigError

_DELIMITERS = ",;\t"


def read_records(path: Path) -> list[tuple[int, dict[str, str]]]:
    """Each row's line, and its cells that are not empty, by their lower-case column names."""
    try:
        data = path.read_bytes()
        text = data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
        opening = "".join(text.splitlines()[:3])
        delimiter = max(_DELIMITERS, key=opening.count)
        reader = csv.reader(io.StringIO(text, newline=None), delimiter=delimiter, strict=True)
        rows = [(reader.line_num, [cell.strip() for cell in row]) for row in reader]
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None
    except (UnicodeError, csv.Error) as error:
        raise ConfigError(f"{path} cannot be read as a UTF-8 CSV file: {error}") from None
    rows = [(line, row) for line, row in rows if any(row)]
    while rows and sum(map(bool, rows[0][1])) == 1:  # a title
        rows.pop(0)
    if len(rows) < 2:
        raise ConfigError(f"{path} has no rows; expected a header, and a line for each row")
    names = [name.lower() for name in rows[0][1]]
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
