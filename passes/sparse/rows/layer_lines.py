"""Finds the line that made a Keras layer.

Keras keeps no record of that line, and a layer exists before graphfix first sees it. So the user's source is searched
for calls of the layer's class. A line is given only if one call stands out; otherwise the answer is None.
"""

import ast
import functools
import inspect
import linecache
import re
import sys
import sysconfig
import traceback
import types
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from graphfix._source import Line, is_own

_INSTALLED = re.compile(rf"(site|dist)-packages|__autograph_generated|^{re.escape(sysconfig.get_path('stdlib'))}")


@dataclass(frozen=True)
class _Construction:
    """A call of a layer's class, in the user's source."""

    file: str
    call: ast.Call
    scopes: tuple[str, ...]  # the classes and functions around it
    target: str  # what its result is assigned to, such as "self.items"; or nothing


class LayerLines:
    """Make it while the user's code is on the stack, as the running functions are the likeliest places."""

    def __init__(self, layers: Sequence[Any]) -> None:
        frames = [frame for frame, _ in traceback.walk_stack(None) if _is_users(frame.f_code.co_filename)]
        self._running = {(frame.f_code.co_filename, frame.f_code.co_name) for frame in frames}
        modules = [vars(module) for module in list(sys.modules.values()) if type(module) is types.ModuleType]
        files = {*(file for file, _ in self._running), *(module.get("__file__") for module in modules)}
        files.update(list(linecache.cache))  # a notebook's cells are only there
        self._sources = {file: "".join(linecache.getlines(file)) for file in files if file and _is_users(file)}
        self._found: dict[str, list[_Construction]] = {}
        # For each layer's id, the scopes and targets known to hold it. Locals are left out: reading them would make
        # their frame keep them alive.
        self._held_as: dict[int, set[tuple[str, str]]] = {id(layer): set() for layer in layers}
        for layer in layers:
            for name, item in vars(layer).items():
                if id(item) in self._held_as:
                    self._held_as[id(item)].update((kind.__name__, f"self.{name}") for kind in type(layer).__mro__)
        for frame in frames:
            for name, item in list(frame.f_globals.items()):
                if id(item) in self._held_as:
                    self._held_as[id(item)].add(("<module>", name))

    def of(self, layer: Any) -> Line | None:
        kind = type(layer).__name__
        if kind not in self._found:
            sources = ((file, text) for file, text in self._sources.items() if kind in text)
            self._found[kind] = [found for file, text in sources for found in _constructions(file, text, kind)]
        ranks = {found: self._rank(found, layer) for found in self._found[kind] if _could_make(found.call, layer)}
        best = {(found.file, found.call.lineno) for found, rank in ranks.items() if rank == max(ranks.values())}
        return best.pop() if len(best) == 1 else None

    def _rank(self, found: _Construction, layer: Any) -> tuple[bool, ...]:
        """Nearness to the running code decides only among calls that name this very layer or are assigned to it."""
        held = any((scope, found.target) in self._held_as.get(id(layer), ()) for scope in found.scopes[-2:])
        if not (held or isinstance(_keyword(found.call, "name"), ast.Constant | ast.JoinedStr)):
            return ()
        near = any(file == found.file for file, _ in self._running)
        return held, near, (found.file, found.scopes[-1]) in self._running


def _is_users(file: str) -> bool:
    return not (_INSTALLED.search(file) or is_own(file) or file.endswith((".so", ".pyd", ".pyc")))


@functools.lru_cache(maxsize=64)
def _constructions(file: str, text: str, kind: str) -> list[_Construction]:
    try:
        tree = ast.parse(text)
    except (SyntaxError, ValueError):  # the file was edited after it was imported
        return []
    names = {kind}  # and its aliases, as made by `table = functools.partial(Embedding, ...)`
    for node in ast.walk(tree):
        if isinstance(node, ast.Assign) and isinstance(value := node.value, ast.Call) and value.args:
            is_alias = (_last_name(value.func), _last_name(value.args[0])) == ("partial", kind)
            names.update([_last_name(node.targets[0])] if is_alias else [])

    def search(parent: ast.AST, scopes: tuple[str, ...]) -> Iterator[_Construction]:
        for node in ast.iter_child_nodes(parent):
            if isinstance(node, ast.Call) and _last_name(node.func) in names:
                target = ast.unparse(parent.targets[0]) if isinstance(parent, ast.Assign) else ""
                yield _Construction(file, node, scopes, target)
            yield from search(
                node, (*scopes, node.name) if isinstance(node, ast.ClassDef | ast.FunctionDef) else scopes
            )

    return list(search(tree, ("<module>",)))


def _last_name(node: ast.expr) -> str:
    return node.attr if isinstance(node, ast.Attribute) else node.id if isinstance(node, ast.Name) else "?"


def _keyword(call: ast.Call, name: str | None) -> ast.expr | None:
    return next((keyword.value for keyword in call.keywords if keyword.arg == name), None)


def _could_make(call: ast.Call, layer: Any) -> bool:
    """Whether the call's name and whole numbers, as far as they are written out, are the layer's."""
    name = _keyword(call, "name")
    if isinstance(name, ast.Constant | ast.JoinedStr):
        parts = name.values if isinstance(name, ast.JoinedStr) else [name]
        pattern = "".join(re.escape(str(part.value)) if isinstance(part, ast.Constant) else ".*" for part in parts)
        if not re.fullmatch(pattern, layer.name):
            return False
    elif name is None and _keyword(call, None) is None and not _could_be_unnamed(layer):
        return False
    parameters = list(inspect.signature(type(layer).__init__).parameters)[1:]
    # After a star, or in a partial, a position does not tell the parameter.
    is_plain = _last_name(call.func) == type(layer).__name__ and not any(isinstance(x, ast.Starred) for x in call.args)
    given = [*zip(parameters, call.args if is_plain else []), *((k.arg, k.value) for k in call.keywords)]
    pairs = [(vars(layer).get(key), value.value) for key, value in given if isinstance(value, ast.Constant)]
    return all(own == written for own, written in pairs if type(own) is type(written) is int)


def _could_be_unnamed(layer: Any) -> bool:
    """Keras names its own layers after their class, as in "embedding_2". A user's class may pass any name on."""
    is_builtin = type(layer).__module__.startswith(("keras.", "tf_keras."))
    return not is_builtin or re.sub(r"_\d+$|_", "", layer.name) == type(layer).__name__.lower()
