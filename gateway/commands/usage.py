"""`forebay usage`: tokens by day, key and model, as a table or as CSV."""

import csv
import io
import unicodedata
from collections.abc import Sequence
from datetime import date
from pathlib import Path

from click import ClickException
from msgspec import Struct
from msgspec.structs import astuple

from gateway.commands.connect import get_json, root_url, tidy_key
from gateway.state.files import inspected
from gateway.usage.days import USAGE_FILE, DayUsage, read_days

MAX_ANSWER_BYTES = 256 * 2**20
TITLES = ("Day (UTC)", "Key", "Model", "Requests", "Prompt", "Cached", "Reply", "Charged")
NAMES = 3  # the first columns; the rest are numbers


class _Answer(Struct):
    usage: list[DayUsage]


def from_gateway(url: str, key: str, since: date, until: date) -> list[DayUsage]:
    path = f"/usage?since={since}&until={until}"
    return get_json(root_url(url), path, tidy_key(key), _Answer, MAX_ANSWER_BYTES).usage


def from_folder(folder: Path, since: date, until: date) -> list[DayUsage]:
    path = folder.expanduser() / USAGE_FILE.name
    try:
        path.stat()
    except OSError as error:
        raise ClickException(
            f"cannot read {path} ({error.strerror}); name the gateway's --state-dir"
        ) from None
    with inspected(path, USAGE_FILE) as connection:
        return read_days(connection, since, until)


def as_csv(rows: Sequence[DayUsage]) -> str:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(DayUsage.__struct_fields__)
    writer.writerows([*map(_not_a_formula, row[:NAMES]), *row[NAMES:]] for row in map(astuple, rows))
    return text.getvalue()


def as_table(rows: Sequence[DayUsage]) -> str:
    if not rows:
        return "No usage in these days.\n"
    values = [astuple(row) for row in rows]
    totals = [sum(column) for column in zip(*(row[NAMES:] for row in values), strict=True)]
    lines = [list(TITLES)] + [
        [*map(_printable, row[:NAMES]), *(f"{number:,}" for number in row[NAMES:])]
        for row in [*values, ("Total", "", "", *totals)]
    ]
    widths = [max(map(_width, column)) for column in zip(*lines, strict=True)]

    def padded(column: int, cell: str) -> str:
        spaces = " " * (widths[column] - _width(cell))
        return cell + spaces if column < NAMES else spaces + cell

    return "".join("  ".join(padded(*each) for each in enumerate(line)) + "\n" for line in lines)


def _printable(name: str) -> str:
    """So that a name can neither start a line nor steer the terminal."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in name)


def _not_a_formula(name: str) -> str:
    """A spreadsheet evaluates a cell that begins with one of these, but not after an apostrophe.

    Where its separator is the semicolon, it begins a cell after each one.
    """
    cells = _printable(name).split(";")
    starts = (unicodedata.normalize("NFKC", cell).lstrip(' "') for cell in cells)
    return ";".join(
        f"'{cell}" if start.startswith(("=", "+", "-", "@")) else cell
        for cell, start in zip(cells, starts, strict=True)
    )


def _width(text: str) -> int:
    return sum(
        1 + (unicodedata.east_asian_width(char) in "WF") for char in text if not unicodedata.combining(char)
    )
