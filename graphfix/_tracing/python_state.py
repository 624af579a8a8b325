"""What a step's Python code can see and change. If a trace leaves all of it alone, another would give the same graph.

The user's code reaches state only through the names that it spells. So whatever goes by such a name is *watched*.
Inside TensorFlow's and Keras's own objects the walk only looks for more of the user's code, and for plain settings.
"""

import argparse
import collections
import dis
import enum
import functools
import itertools
import random
import sys
import types
import weakref
import zlib
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from graphfix._collector import without_collections
from graphfix._ir.paths import walk

_FRAMEWORKS = frozenset({"graphfix", "keras", "tensorflow", "tf_keras", "wrapt"})
# Their functions change nothing but their arguments and the two global random generators, which are watched.
_HARMLESS = frozenset({"abc", "builtins", "collections", "functools", "itertools", "math", "numpy", "operator"})
_HARMLESS |= {"_functools", "_operator", "random", "typing"}
_KNOWN = _FRAMEWORKS | _HARMLESS
_HIDDEN_EFFECTS = frozenset({"__dict__", "delattr", "eval", "exec", "getattr", "globals", "setattr", "vars"})
_HIDDEN_EFFECTS |= {"__import__", "attrgetter", "init_scope", "input", "load", "loadtxt", "open", "print", "save"}
_SIZES = frozenset({"get_shape", "int_shape", "shape", "type_spec_from_value"})
# Keras's records of how layers are joined and what they hold. All code that they lead to is found without them.
_WIRING = frozenset({"_inbound_nodes", "_nodes", "_outbound_nodes", "_tracker"})
# Keras makes some metrics and variables during the first trace, which may have listed them before that.
_LISTED_BY = {
    "Metric": {"get_metrics_result", "metrics", "metrics_names", "reset_metrics"},
    "Variable": {"metrics_variables", "non_trainable_variables", "non_trainable_weights", "variables", "weights"},
}
# Keras's other objects build themselves before they do anything. A loss scaler first scales by a constant.
_DIFFER_UNBUILT = frozenset({"Layer", "LossScaleOptimizer"})
_RUN_BEFORE = ("__init__", "build")  # these methods have run for an object that exists, or their effects will show

_PLAIN = (bool, int, float, complex, str, bytes, type(None))
_FIXED = (enum.Enum, np.generic, np.dtype, range, slice, types.EllipsisType, types.NotImplementedType)
_METHODS = (types.MethodType, types.BuiltinFunctionType, classmethod, staticmethod, property)
_WRAPPERS = (*_METHODS, functools.partial, weakref.ref)
_CONTAINERS = (dict, list, tuple, set, frozenset, collections.deque)
_MOST_OBJECTS, _MOST_BYTES = 500_000, 2**24

_Found = tuple[Any, bool]  # an object, and whether it is watched


class Snapshot:
    @without_collections()
    def __init__(self, roots: list[Any], names: frozenset[str] = frozenset()) -> None:
        self.roots, self.names = roots, names
        self.is_whole = True  # the user's code has no effect that could go unseen here
        self.may_read_batch_size = self.has_unbuilt_parts = False
        try:
            while (spelt := self._walk()) - self.names and self.is_whole:
                self.names |= spelt
        except Exception:  # any object of any library may turn up here, and tracing again is always right
            self.is_whole = False
        self.is_whole &= self.names.isdisjoint(_HIDDEN_EFFECTS)
        numpy_state: Any = np.random.get_state()
        self.generators = random.getstate(), numpy_state[1].tobytes(), numpy_state[2:]

    def again(self) -> "Snapshot":
        return Snapshot(self.roots, self.names)

    def is_as_before_trace(self, before: "Snapshot") -> bool:
        """Whether the trace between the two changed nothing that the user's code sees."""
        same = all(self.watched.get(owner) == parts for owner, parts in before.watched.items())
        return same and self.members == before.members and self.generators == before.generators and self.is_whole

    def is_as(self, earlier: "Snapshot") -> bool:
        """Whether no setting has changed either, such as a dropout's rate."""
        return self.is_whole and (self.watched, self.settings) == (earlier.watched, earlier.settings)

    def _walk(self) -> set[str]:
        """Returns the names that the user's code spells."""
        self.watched: dict[tuple[int, bool], list[Any]] = {}  # the watched parts of each object that has any
        self.settings: list[Any] = []
        self.members: set[int] = set()  # the unbuilt layers, and all that the user's code could list through Keras
        self._spelt: set[str] = set()
        self._held: dict[tuple[int, bool], Any] = {}  # so that no other object can take the id of one that was seen
        pending: list[_Found] = [(self.roots, True)]
        for item, is_watched in itertools.islice(pending, _MOST_OBJECTS):
            if not self.is_whole:
                break
            if isinstance(item, _PLAIN):
                self.settings.append(item)
            elif (key := (id(item), is_watched)) not in self._held:
                self._held[key] = item
                pending += (parts := list(self._parts(item, is_watched)))
                if watched := [(type(x), x if isinstance(x, _PLAIN) else id(x)) for x, counts in parts if counts]:
                    self.watched[key] = watched
        self.is_whole &= len(pending) <= _MOST_OBJECTS
        return self._spelt

    def _parts(self, item: Any, is_watched: bool) -> Iterable[_Found]:
        if isinstance(item, _CONTAINERS):
            parts = [*item, *item.values()] if isinstance(item, dict) else item
            length = [(len(item), True)] if is_watched else []  # so that an empty one is on record too
            return [*length, *((part, is_watched) for part in parts), *self._of_class(type(item))]
        if isinstance(item, type):
            return self._of_class(item, is_called=True)
        if isinstance(item, types.FunctionType):
            return self._of_function(item, is_watched)
        if isinstance(item, types.ModuleType):
            package = item.__name__.partition(".")[0]
            return self._attributes(item) if is_watched and package not in _KNOWN else ()
        if isinstance(item, _WRAPPERS) and (inner := _wrapped(item)) is not None:
            return [(part, is_watched) for part in inner]
        if isinstance(item, np.ndarray) and is_watched and item.nbytes <= _MOST_BYTES and not item.dtype.hasobject:
            return [(zlib.crc32(item.tobytes()), True)]
        return () if isinstance(item, _FIXED) else self._of_object(item, is_watched)

    def _of_object(self, item: Any, is_watched: bool) -> Iterable[_Found]:
        kind: Any = type(item)
        package = _package(kind)
        if any(not self.names.isdisjoint(_LISTED_BY.get(name, ())) for name in _framework_classes(kind)):
            self.members.add(id(item))
        if package in ("tensorflow", "graphfix") and not isinstance(item, tf.Module):  # do not walk through its graphs
            return [(value, False) for value in getattr(item, "__dict__", {}).values() if callable(value)]
        if package in sys.stdlib_module_names or package == "numpy":
            if isinstance(item, argparse.Namespace | types.SimpleNamespace):
                return self._attributes(item)
            self.is_whole &= not is_watched or (package in ("numpy", "typing") and callable(item))
            return ()
        if not hasattr(item, "__dict__") or not all(map(_keeps_state_in_attributes, _users_classes(kind))):
            self.is_whole &= not is_watched
            return ()
        found = [*self._attributes(item), *self._of_class(kind)]
        if vars(item).get("built") is False and not _DIFFER_UNBUILT.isdisjoint(_framework_classes(kind)):
            self.has_unbuilt_parts = True
            self.members.add(id(item))
        return found

    def _attributes(self, item: Any) -> list[_Found]:
        found: list[_Found] = []
        for name, value in list(vars(item).items()):
            is_plain = isinstance(value, _PLAIN)
            if name in self.names or (is_plain and name.lstrip("_") in self.names):  # a property may hide a setting
                found += (name, True), (value, True)
            elif is_plain:
                self.settings.append(value)
            elif not isinstance(item, types.ModuleType) and name not in _WIRING:
                found.append((value, False))
        return found

    def _of_class(self, kind: type, is_called: bool = False) -> Iterator[_Found]:
        if is_called and _package(kind) in sys.stdlib_module_names:
            self.is_whole &= _package(kind) in _HARMLESS
        for base in _users_classes(kind):
            for name, value in vars(base).items():
                is_code = isinstance(value, types.FunctionType | classmethod | property | staticmethod)
                if name in self.names or (is_code and (is_called or name not in _RUN_BEFORE)):
                    yield value, True

    def _of_function(self, function: types.FunctionType, is_watched: bool) -> Iterable[_Found]:
        package = function.__globals__.get("__name__", "").partition(".")[0]
        held = [*_closure(function), *vars(function).values()]
        if package in _KNOWN or package in sys.stdlib_module_names:
            self.is_whole &= not is_watched or package in _KNOWN
            return [(value, False) for value in held if not isinstance(value, type)]
        names, imports = _names_in(function.__code__)
        self._spelt.update(names)
        self.is_whole &= not imports
        self.may_read_batch_size = self.may_read_batch_size or _may_read_batch_size(function)
        held += [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
        held += [function.__globals__[name] for name in names if name in function.__globals__]
        return [(value, True) for value in held]


def _package(kind: type) -> str:
    return str(kind.__module__).partition(".")[0]


@functools.lru_cache(1024)
def _framework_classes(kind: type) -> list[str]:
    return [base.__name__ for base in kind.__mro__ if _package(base) in _FRAMEWORKS]


@functools.lru_cache(1024)
def _users_classes(kind: type) -> list[type]:
    return [base for base in kind.__mro__ if _package(base) not in _KNOWN | sys.stdlib_module_names]


def _keeps_state_in_attributes(kind: type) -> bool:
    """A class that is written in C has a `__new__` of its own."""
    return not vars(kind).get("__slots__") and not isinstance(vars(kind).get("__new__"), types.BuiltinFunctionType)


def _wrapped(item: Any) -> list[Any] | None:
    """What a call of the item passes on to. None if it is no such wrapper."""
    if isinstance(item, types.MethodType):
        return [item.__func__, item.__self__]
    if isinstance(item, types.BuiltinFunctionType):
        if not isinstance(owner := item.__self__, types.ModuleType):
            return [owner]
        return [] if owner.__name__ in _HARMLESS else None
    if isinstance(item, functools.partial):
        return [item.func, item.args, item.keywords]
    if isinstance(item, classmethod | staticmethod):
        return [item.__func__]
    if isinstance(item, property):
        return [item.fget, item.fset]
    return [item()] if isinstance(item, weakref.ref) else None


def _closure(function: types.FunctionType) -> list[Any]:
    return [cell.cell_contents for cell in function.__closure__ or () if cell != types.CellType()]


def _instructions(code: types.CodeType) -> list[dis.Instruction]:
    parts = walk([code], lambda part: (x for x in part.co_consts if isinstance(x, types.CodeType)))
    return [instruction for part in parts for instruction in dis.get_instructions(part)]


@functools.lru_cache(1024)
def _names_in(code: types.CodeType) -> tuple[tuple[str, ...], bool]:
    """The attributes and globals that the code spells, and whether it imports a module, which is then not seen."""
    named = [instruction for instruction in _instructions(code) if instruction.opcode in dis.hasname]
    return tuple(dict.fromkeys(x.argval for x in named)), any(x.opname == "IMPORT_NAME" for x in named)


def _may_read_batch_size(function: types.FunctionType) -> bool:
    """`tf.shape(x)` gives a tensor for any batch. Every other way to a size gives a number only if it is fixed."""
    if _SIZES.isdisjoint(_names_in(function.__code__)[0]):
        return False
    steps = _instructions(function.__code__)
    return any(
        step.argval in _SIZES and not (before.opname == "LOAD_GLOBAL" and function.__globals__.get(before.argval) is tf)
        for before, step in itertools.pairwise(steps)
        if step.opcode in dis.hasname
    )
