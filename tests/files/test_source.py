"""What cannot be read gets one line with the cause, and nothing is written."""

import os
import shutil
import zipfile

import pytest
from exported import read_model, serve_v1

import graphfix
from graphfix._errors import GraphfixError

DATA = "variables/variables.data-00000-of-00001"


def refusal(source, tmp_path):
    before = set(tmp_path.iterdir())
    with pytest.raises(GraphfixError) as caught:
        graphfix.rewrite_saved_model(source, tmp_path / "new")
    assert "\n" not in str(caught.value) and set(tmp_path.iterdir()) == before
    return str(caught.value)


@pytest.mark.parametrize(
    ("name", "keep", "cause"),
    [
        ("saved_model.pb", None, "holds no saved_model.pb"),
        ("saved_model.pb", 0, "is empty"),
        ("saved_model.pb", 2, "holds no meta graph"),
        ("saved_model.pb", 500, "cut short"),
        ("variables/variables.index", None, "variables.index is missing"),
        ("variables/variables.index", 60, "cut short"),
        (DATA, None, "missing"),
        (DATA, 0, "cut short"),
        (DATA, -1, "cut short"),
        ("debug/saved_model_debug_info.pb", -1, "cut short"),
    ],
)
def test_a_missing_empty_or_cut_file(model, tmp_path, name, keep, cause):
    data = (model / name).read_bytes()
    (model / name).unlink()
    if keep is not None:
        (model / name).write_bytes(data[:keep])
    assert cause in refusal(model, tmp_path)


def test_other_things_than_models(model, tmp_path):
    with zipfile.ZipFile(tmp_path / "archive", "w") as archive:
        archive.writestr("config.json", "{}")
    (tmp_path / "weights").write_bytes(b"\x89HDF\r\n\x1a\n")
    (tmp_path / "notes.txt").write_text("Dear reader")
    (tmp_path / "deep.pbtxt").write_text("node { " + 'attr { key: "k" value { func { ' * 2000)
    os.mkfifo(tmp_path / "pipe")
    shutil.copy(model / "saved_model.pb", tmp_path / "renamed.pb")
    (model / "saved_model.pb").rename(model / "saved_model.cpb")
    causes = {
        "absent": "does not exist",
        "archive": "model.export",
        "weights": "model.export",
        "notes.txt": "not a readable GraphDef",
        "deep.pbtxt": "100 levels",
        "pipe": "not a regular file",
        "renamed.pb": "GraphDef",
        model.name: "chunked",
    }
    for name, cause in causes.items():
        assert cause in refusal(tmp_path / name, tmp_path)
    assert "not a path" in refusal("", tmp_path)
    assert "local" in refusal("ram://models/one", tmp_path)


def test_a_file_past_the_size_limit_is_not_read(model, tmp_path):
    os.truncate(model / "saved_model.pb", 2**31)
    assert "past the limit" in refusal(model, tmp_path)


@pytest.mark.parametrize("name", ["assets/link", "variables", "saved_model.pb"])
def test_a_link_that_leads_outside(model, tmp_path, name):
    outside = tmp_path / "outside"
    if (model / name).exists():
        (model / name).rename(outside)
    else:
        outside.write_text("private")
    (model / name).symlink_to(outside)
    assert "leads outside" in refusal(model, tmp_path)


def test_links_inside_the_model_and_to_it_are_followed(model, tmp_path):
    (model / DATA).rename(model / "blob")
    (model / DATA).symlink_to("../blob")
    (model / "assets" / "loop").symlink_to("..")
    (tmp_path / "current").symlink_to(model)
    graphfix.rewrite_saved_model(tmp_path / "current", tmp_path / "new")
    shutil.rmtree(model)
    assert (tmp_path / "new" / "assets" / "loop").samefile(tmp_path / "new")
    assert serve_v1(tmp_path / "new", x=[[1, 1]])["y"].tolist() == [[-2, -3]]


def test_a_pipe_in_the_model(model, tmp_path):
    os.mkfifo(model / "assets" / "pipe")
    assert "neither a file nor a folder" in refusal(model, tmp_path)


@pytest.mark.parametrize("absolute", [False, True])
def test_an_asset_name_that_leads_outside(model, tmp_path, absolute):
    saved = read_model(model)
    saved.meta_graphs[0].asset_file_def.add(filename=str(tmp_path / "private") if absolute else "../../private")
    (model / "saved_model.pb").write_bytes(saved.SerializeToString())
    assert "leads outside its assets folder" in refusal(model, tmp_path)
