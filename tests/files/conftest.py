import shutil

import pytest
from exported import Negator, export, negate, use_rules, v1_conds


@pytest.fixture
def negating(monkeypatch):
    use_rules(monkeypatch, negate)


@pytest.fixture(scope="session")
def _negator(tmp_path_factory):
    return export(Negator(), tmp_path_factory.mktemp("negator") / "model", save_debug_info=True)


@pytest.fixture
def model(_negator, tmp_path):
    """A small TF2 SavedModel that a test may damage."""
    return shutil.copytree(_negator, tmp_path / "my model")


@pytest.fixture
def v1_control_flow():
    with v1_conds():
        yield
