"""The source is never written to, and the destination appears whole or not at all."""

import errno
import os
import signal
import sys
from pathlib import Path

import pytest
from exported import python, tree

import graphfix
from graphfix._errors import GraphfixError


@pytest.fixture
def old(tmp_path):
    (tmp_path / "old").mkdir()
    (tmp_path / "old" / "kept").write_text("precious")
    return tmp_path / "old"


def test_an_existing_destination_needs_overwrite(model, old, tmp_path):
    with pytest.raises(GraphfixError, match="--overwrite"):
        graphfix.rewrite_saved_model(model, old)
    assert tree(old) == {"kept": b"precious"}
    graphfix.rewrite_saved_model(model, old, overwrite=True)
    assert tree(old) == tree(model)
    assert set(tmp_path.iterdir()) == {model, old}


@pytest.mark.parametrize("destination", ["my model", ".", "my model/new", "my model/variables", "link", "link/a/b"])
def test_a_destination_that_overlaps_the_source_is_refused(model, tmp_path, destination):
    (tmp_path / "link").symlink_to(model)
    before = tree(model)
    with pytest.raises(GraphfixError, match="is, holds or lies inside the source"):
        graphfix.rewrite_saved_model(model / "saved_model.pb", tmp_path / destination, overwrite=True)
    assert tree(model) == before


@pytest.mark.parametrize(("destination", "cause"), [("kept", "is not a folder"), ("kept/new", "lies under the file")])
def test_a_file_is_not_replaced_by_a_folder(model, old, destination, cause):
    with pytest.raises(GraphfixError, match=cause):
        graphfix.rewrite_saved_model(model, old / destination, overwrite=True)


@pytest.mark.parametrize(("owner", "name"), [(Path, "write_bytes"), (os, "fsync"), (Path, "replace")])
def test_a_full_disk_leaves_things_as_they_were(model, old, tmp_path, monkeypatch, negating, owner, name):
    def full(*args):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(owner, name, full)
    for destination in (old, tmp_path / "new"):
        with pytest.raises(GraphfixError, match="No space left"):
            graphfix.rewrite_saved_model(model, destination, overwrite=True)
    assert tree(old) == {"kept": b"precious"}
    assert set(tmp_path.iterdir()) == {model, old}


@pytest.mark.parametrize("terminal", [False, True])
def test_a_terminal_gets_a_progress_bar(model, tmp_path, capsys, monkeypatch, terminal):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: terminal)
    graphfix.rewrite_saved_model(model, tmp_path / "new")
    assert ("Copying" in capsys.readouterr().err) == terminal


def test_a_kill_leaves_the_destination_as_it_was(old):
    script = """
import os, pathlib, signal, sys
from graphfix._files.destination import staged
with staged(pathlib.Path(sys.argv[1]), overwrite=True) as new:
    new.mkdir()
    (new / "half").write_text("written")
    os.kill(os.getpid(), signal.SIGKILL)
"""
    assert python("-c", script, old).returncode == -signal.SIGKILL
    assert tree(old) == {"kept": b"precious"}
