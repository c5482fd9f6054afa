"""What `forebay usage` prints."""

import csv
import io
import sqlite3
from contextlib import closing

import pytest
from click.testing import CliRunner

from gateway.cli import main
from gateway.state.folder import StateFolder
from gateway.usage.days import USAGE_FILE, DayUsage, add_days


def store(folder, *rows):
    StateFolder(folder).open(USAGE_FILE)
    with closing(sqlite3.connect(folder / USAGE_FILE.name)) as connection, connection:
        add_days(connection, rows)


def usage(folder, *flags):
    return CliRunner().invoke(main, ["usage", "--state-dir", str(folder), *flags])


def test_the_table_lines_up_and_sums_the_days_asked_for(tmp_path):
    store(
        tmp_path,
        DayUsage("2026-01-31", "ann", "v4", 1, 5, 0, 5),
        DayUsage("2026-02-01", "ann", "v4", 1200, 9_000_000, 8_500_000, 40_000),
        DayUsage("2026-02-02", "小林\x1b", "v4", 3, 30, 0, 6),
        DayUsage("2026-02-03", "ann", "v4", 1, 5, 0, 5),
    )
    assert usage(tmp_path, "--since", "2026-02-01", "--until", "2026-02-02").output.splitlines() == [
        "Day (UTC)   Key       Model  Requests     Prompt     Cached   Reply  Charged",
        "2026-02-01  ann       v4        1,200  9,000,000  8,500,000  40,000  540,000",
        "2026-02-02  小林\\x1b  v4            3         30          0       6       36",
        "Total                           1,203  9,000,030  8,500,000  40,006  540,036",
    ]
    assert usage(tmp_path, "--since", "2027-01-01").output == "No usage in these days.\n"


@pytest.mark.parametrize(
    ("name", "cell"),
    [
        ('=HYPERLINK("x","y")', '\'=HYPERLINK("x","y")'),
        ("+1", "'+1"),
        ("--api-key", "'--api-key"),
        ("@SUM(A1)", "'@SUM(A1)"),
        ("  =1", "'  =1"),
        ("＝1", "'＝1"),
        ("\t=1", "\\t=1"),
        ("a\r\n=1", "a\\r\\n=1"),
        ("a;=1", "a;'=1"),
        ('ann, "the" a-b=c', 'ann, "the" a-b=c'),
    ],
)
def test_in_csv_a_name_cannot_become_a_formula(tmp_path, name, cell):
    store(tmp_path, DayUsage("2026-02-01", name, name, 2, 30, 10, 6))
    header, row = csv.reader(io.StringIO(usage(tmp_path, "--csv").output))
    assert header == list(DayUsage.__struct_fields__)
    assert row == ["2026-02-01", cell, cell, "2", "30", "10", "6", "26"]


def test_a_missing_damaged_or_newer_file_is_named_and_left_as_it_is(tmp_path):
    path = tmp_path / USAGE_FILE.name
    assert "usage.sqlite3 (No such file or directory)" in usage(tmp_path).output
    assert list(tmp_path.iterdir()) == []
    store(tmp_path)
    with closing(sqlite3.connect(path)) as connection:
        connection.execute("PRAGMA user_version = 99")
    for data, problem in ((path.read_bytes(), "has format version 99"), (b"no database" * 99, "is damaged")):
        path.write_bytes(data)
        result = usage(tmp_path)
        assert (result.exit_code, f"Error: {path} {problem}" in result.output) == (1, True)
        assert (list(tmp_path.iterdir()), path.read_bytes()) == ([path], data)
