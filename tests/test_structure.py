"""Imports run one way, private TensorFlow names have one home, and the docs run."""

import ast
import os
import re
import runpy
import subprocess
import sys
import tomllib
from pathlib import Path

import networkx as nx
import pytest

import graphfix
from graphfix._tf import private
from graphfix.passes import RULES

ROOT = Path(__file__).parent.parent
SOURCES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in [*ROOT.glob("graphfix/**/*.py"), *ROOT.glob("graphfix/passes/**/*.py")]
}
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def imports(module):
    found = set()
    statements = ast.parse(SOURCES[module].read_text()).body
    at_run_time = [s for s in statements if not (isinstance(s, ast.If) and ast.unparse(s.test) == "TYPE_CHECKING")]
    for node in (node for statement in at_run_time for node in ast.walk(statement)):
        if isinstance(node, ast.Import):
            found |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            names = [f"{node.module}.{alias.name}" for alias in node.names]
            found |= {name if name in SOURCES else node.module for name in names}
    return found


IMPORTS = {module: imports(module) for module in SOURCES if module != "graphfix"}


def test_imports_have_no_cycle():
    assert not list(nx.simple_cycles(nx.DiGraph({module: sorted(names) for module, names in IMPORTS.items()})))


def users_of(package):
    return {module for module, names in IMPORTS.items() if any(name.startswith(package) for name in names)}


def test_the_engine_knows_no_law():
    entry_points = ("graphfix._api", "graphfix._cli", "graphfix._pipeline", "graphfix._debug")
    for package in ("graphfix.passes", "graphfix._pipeline"):
        assert not {module for module in users_of(package) if not module.startswith((*entry_points, "graphfix.passes"))}


BASE = "_tf", "_collector", "_errors", "_source", "_engine.options"


@pytest.mark.parametrize(
    ("layer", "below"),
    [
        ("_tf", ["_errors"]),
        ("_ir", BASE),
        ("_analysis", [*BASE, "_ir"]),
        ("_engine", [*BASE, "_ir", "_analysis", "_log"]),
    ],
)
def test_a_layer_knows_nothing_above_it(layer, below):
    used = {name for module in IMPORTS if module.startswith(f"graphfix.{layer}") for name in IMPORTS[module]}
    allowed = tuple(f"graphfix.{name}" for name in (layer, *below))
    assert not {name for name in used if name.startswith("graphfix") and not name.startswith(allowed)}


def test_only_the_entry_points_and_its_own_law_read_the_sparse_options():
    allowed = ("graphfix._cli", "graphfix._pipeline", "graphfix._debug", "graphfix.passes.sparse")
    assert all(module.startswith(allowed) for module in users_of("graphfix._sparse_options"))


def test_only_one_module_decodes_a_slice():
    decoders = [
        module for module, path in SOURCES.items() if re.search(r'"(ellipsis|begin)(_mask)?"', path.read_text())
    ]
    assert decoders == ["graphfix._analysis.slicing"]


def test_private_tensorflow_names_are_imported_in_one_folder():
    importers = users_of(("tensorflow.python", "tensorflow.core", "tensorflow.compiler", "keras.src", "tf_keras.src"))
    assert importers and all(module.startswith("graphfix._tf") for module in importers)


def private_names(module):
    """The private attributes that a module uses on other objects than `self`, and whether each is on `super()`."""
    for node in ast.walk(ast.parse(SOURCES[module].read_text())):
        if isinstance(node, ast.Attribute):
            owner, name = ast.unparse(node.value), node.attr
        elif isinstance(node, ast.Call) and ast.unparse(node.func) in ("getattr", "hasattr", "setattr"):
            owner, name = ast.unparse(node.args[0]), str(getattr(node.args[1], "value", ""))
        else:
            continue
        if owner != "self" and re.match(r"_(?!_|graphfix)", name):
            yield name, owner == "super()"


def test_private_attributes_are_used_in_one_folder():
    own = {"_pipeline", "_shortcuts", "_summary", "_replace"}  # graphfix's, and a named tuple's
    checked = {item.name for item in vars(private).values() if isinstance(item, private.Attribute)}
    assert not [
        (module, name)
        for module in IMPORTS
        for name, overrides in private_names(module)
        if not (module.startswith("graphfix._tf") or name in own or (overrides and name in checked))
    ]


def test_this_release_has_every_private_attribute():
    assert private.missing() == []


def test_the_wheel_lists_every_package():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    assert set(listed) == {module for module, path in SOURCES.items() if path.name == "__init__.py"}


def test_the_public_names():
    functions = ["benchmark", "enable", "explain", "flush", "optimize", "report", "verify"]
    rewriters = [f"rewrite_{kind}" for kind in ("concrete_function", "graph_def", "saved_model")]
    assert sorted(graphfix.__all__) == sorted(["Report", *functions, *rewriters])


def test_importing_graphfix_changes_nothing_in_tensorflow():
    script = """
import tensorflow as tf
from tensorflow.python.eager.polymorphic_function.atomic_function import AtomicFunction
from tensorflow.python.ops import clip_ops, cond_v2
owners = tf.IndexedSlices, tf.Variable, tf.data.Dataset, AtomicFunction, clip_ops, cond_v2
def state():
    return [[(k, id(v), getattr(v, "__code__", None)) for k, v in vars(o).items() if callable(v)] for o in owners]
before = state()
import graphfix
graphfix.optimize(lambda x: tf.clip_by_norm(x, 1.0))(tf.ones(2))
assert state() == before
"""
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, check=True, capture_output=True)


def test_the_list_of_rules_is_in_the_order_that_runs():
    assert [rule.stage for rule in RULES] == sorted(rule.stage for rule in RULES)


def test_no_rule_invalidates_facts():
    assert not [module for module in IMPORTS if ".passes" in module and "facts.forget" in SOURCES[module].read_text()]


def test_every_rule_is_in_the_manual():
    manual = (ROOT / "docs/rules.md").read_text()
    assert not [rule.name for rule in RULES if f"`{rule.name}`" not in manual]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_code_in_the_docs_runs_and_its_links_lead_somewhere(page, tmp_path, monkeypatch):
    text = page.read_text()
    links = re.findall(r"\]\((?!https?:)([^)#]+)", re.sub("```.*?```", "", text, flags=re.DOTALL))
    assert not [link for link in links if not (page.parent / link).exists()]
    script = tmp_path / "page.py"  # AutoGraph needs a source file
    script.write_text("\n".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL)))
    monkeypatch.chdir(tmp_path)
    if "Strategy" in script.read_text():  # a process can have only one
        subprocess.run(
            [sys.executable, script], check=True, capture_output=True, env=os.environ | {"PYTHONPATH": str(ROOT)}
        )
    else:
        runpy.run_path(str(script))
