"""A state file is shared by processes, upgraded in place, and never touched when it cannot be read."""

import asyncio
import sqlite3
import subprocess
import sys
import threading
from contextlib import closing

import pytest

from gateway.state import files
from gateway.state.database import StateUnavailable
from gateway.state.files import FileFormat
from gateway.state.folder import StateFolder
from loadtest.servers import ROOT
from scheduler_bridge.errors import StartupError

FIRST = FileFormat("notes.sqlite3", ("CREATE TABLE notes (text TEXT)",))
SECOND = FIRST._replace(steps=(*FIRST.steps, "ALTER TABLE notes ADD stars INTEGER DEFAULT 3"))


def add(text):
    return lambda connection: connection.execute("INSERT INTO notes (text) VALUES (?)", [text]).rowcount


def notes(connection):
    return connection.execute("SELECT * FROM notes").fetchall()


def sql(path, statement):
    with closing(sqlite3.connect(path)) as connection:
        connection.executescript(statement)


async def filled(path, file_format=FIRST, text="kept"):
    with closing(StateFolder(path)) as folder:
        await folder.open(file_format).write(add(text))
    return path / file_format.name


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if not path.name.endswith("-shm")}


def worker(folder, ending):
    """Another process, which writes 50 notes."""
    code = f"""
import asyncio, os, pathlib, sys
from gateway.state.files import FileFormat
from gateway.state.folder import StateFolder
folder = StateFolder(pathlib.Path(sys.argv[1]))
database = folder.open({SECOND!r})
for _ in range(50):
    asyncio.run(database.write(lambda db: db.execute("INSERT INTO notes (text) VALUES ('x')").rowcount))
{ending}
"""
    return subprocess.Popen([sys.executable, "-c", code, folder], cwd=ROOT)


async def test_an_older_file_is_upgraded_with_its_rows_and_stays_private(tmp_path):
    path = await filled(tmp_path / "a ?#%20 b" / "state")
    with closing(StateFolder(path.parent)) as folder:
        assert await folder.open(SECOND).read(notes) == [("kept", 3)]
    assert (path.stat().st_mode & 0o777, path.parent.stat().st_mode & 0o777) == (0o600, 0o700)


async def test_workers_that_start_together_share_one_file_and_a_crash_keeps_their_writes(tmp_path):
    workers = [worker(tmp_path, ending) for ending in ("folder.close()", "os._exit(0)", "os._exit(0)")]
    assert [each.wait() for each in workers] == [0, 0, 0]
    with closing(StateFolder(tmp_path)) as folder:
        assert len(await folder.open(SECOND).read(notes)) == 150


@pytest.mark.parametrize("ending", ["folder.close()", "os._exit(0)"])
def test_a_newer_file_is_refused_and_left_untouched(tmp_path, ending):
    assert worker(tmp_path, ending).wait() == 0
    before = contents(tmp_path)
    with pytest.raises(StartupError, match="has format version 2, and this release reads up to 1"):
        StateFolder(tmp_path).open(FIRST)
    assert contents(tmp_path) == before


DAMAGE = {
    "text": lambda path: path.write_text("day,key\n" * 100),
    "empty": lambda path: path.write_bytes(b""),
    "cut short": lambda path: path.write_bytes(path.read_bytes()[:-9000]),
    "overwritten": lambda path: path.write_bytes(path.read_bytes()[:8192].ljust(path.stat().st_size, b"\7")),
    "another program's": lambda path: sql(path, "PRAGMA application_id = 0"),
    "without its table": lambda path: sql(path, "DROP TABLE notes"),
}


@pytest.mark.parametrize("damage", DAMAGE)
async def test_a_damaged_file_is_refused_and_left_untouched(tmp_path, damage):
    DAMAGE[damage](await filled(tmp_path, text="long" * 9000))
    before = contents(tmp_path)
    with pytest.raises(StartupError, match=r"notes.sqlite3 is damaged \(.+\). It was left untouched"):
        StateFolder(tmp_path).open(FIRST)
    assert contents(tmp_path) == before


async def test_a_file_that_was_moved_away_leaves_nothing_in_the_new_one(tmp_path):
    assert worker(tmp_path, "os._exit(0)").wait() == 0
    (tmp_path / FIRST.name).rename(tmp_path / "old")
    with closing(StateFolder(tmp_path)) as folder:
        assert await folder.open(FIRST).read(notes) == []


def test_a_state_dir_that_is_a_file_is_named(tmp_path):
    (tmp_path / "state").touch()
    with pytest.raises(StartupError, match=r"--state-dir: .* \(it is a file\)"):
        StateFolder(tmp_path / "state")


async def test_without_a_state_dir_the_folder_goes_with_the_gateway():
    with closing(StateFolder(None)) as folder:
        thread = await folder.open(FIRST).write(lambda connection: threading.current_thread())
        assert thread is not threading.current_thread()
        assert folder.path.stat().st_mode & 0o777 == 0o700
    assert not folder.path.exists()


async def test_a_write_that_fails_keeps_nothing_and_the_next_one_works(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "BUSY_TIMEOUT_S", 0.01)
    with closing(StateFolder(tmp_path)) as folder:
        database = folder.open(FIRST)
        with pytest.raises(ZeroDivisionError):
            await database.write(lambda connection: add("lost")(connection) / 0)
        with closing(sqlite3.connect(database.path)) as other:
            other.execute("BEGIN IMMEDIATE")
            with pytest.raises(StateUnavailable, match="database is locked"):
                await database.write(add("lost"))
        assert database.problem
        await asyncio.gather(database.write(add("one")), database.write(add("two")))
        assert (await database.read(notes), database.problem) == ([("one",), ("two",)], "")


async def test_workers_meet_again_in_a_copy_when_their_file_is_removed(tmp_path):
    with closing(StateFolder(tmp_path)) as one, closing(StateFolder(tmp_path)) as other:
        databases = [one.open(FIRST), other.open(FIRST)]
        for database in databases:
            await database.write(add("old"))
        for path in tmp_path.iterdir():
            path.unlink()
        for database in databases:
            await database.write(add("new"))
        assert await databases[0].read(notes) == [("old",)] * 2 + [("new",)] * 2
    with closing(StateFolder(tmp_path)) as later:
        assert await later.open(FIRST).read(notes) == [("old",)] * 2 + [("new",)] * 2
