"""Runs a Keras optimizer's code once for each kind of variable, and copies its ops for the others.

Running that code is half of a step's tracing. The copies also share one set of scalars, such as Adam's bias correction.
The copies for tables are one folded call.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from graphfix import _tf
from graphfix._analysis.op_kinds import ASSIGNS, ELEMENTWISE, SELECTS
from graphfix._tf import private
from graphfix.passes.sparse.runtime import xla
from graphfix.passes.sparse.shims.folding import may_fold
from graphfix.passes.sparse.shims.group_call import call_for_each

_LIBRARIES = ("keras.", "tf_keras.")
_HELPERS = {"_get_variable_index", "_var_key", "assign", "assign_add", "assign_sub"}  # they treat all variables alike
_OF_ONE_VARIABLE = {"name", "ndim", "path", "shape"}
_COPIED = ELEMENTWISE | ASSIGNS | {"Cast", "Identity", "ReadVariableOp"}


@dataclass(frozen=True, eq=False)
class _Recording:
    inputs: list[tf.Tensor]  # the gradient, and the handles of the variable and its slots
    operations: list[tuple[tf.Operation, dict[str, Any]]]  # those that depend on the inputs, with their attributes

    def replay(self, inputs: Sequence[tf.Tensor]) -> None:
        self._copy(self.inputs, inputs)

    def fold(self, group: Sequence[Sequence[tf.Tensor]]) -> None:
        """The same for the inputs of each of several variables, as one call."""
        places = {id(x): place for place, x in enumerate(self.inputs)}
        own = [places[id(x)] for x in self._operands if id(x) in places]
        call_for_each(
            self._function, [[inputs[place] for place in own] for inputs in group], self._operands[len(own) :]
        )

    @functools.cached_property
    def can_fold(self) -> bool:
        """One write gains nothing. A select may choose by a scalar, which the analysis of idle rows must see."""
        types = [op.type for op, _ in self.operations]
        writes_all = all(x.dtype != tf.resource for x in self._operands[len(self._written) :])
        return writes_all and sum(x in ASSIGNS for x in types) > 1 and SELECTS.isdisjoint(types)

    @functools.cached_property
    def _written(self) -> list[tf.Tensor]:
        return list({id(op.inputs[0]): op.inputs[0] for op, _ in self.operations if op.type in ASSIGNS}.values())

    @functools.cached_property
    def _operands(self) -> list[tf.Tensor]:
        made = {id(x) for op, _ in self.operations for x in op.outputs}
        taken = (x for op, _ in self.operations for x in op.inputs if id(x) not in made)
        return list({id(x): x for x in (*self._written, self.inputs[0], *taken)}.values())

    @functools.cached_property
    def _function(self) -> Any:
        """A function for tables of any shape."""

        def graphfix_update(*operands: tf.Tensor) -> None:
            self._copy(self._operands, operands)

        specs = [tf.TensorSpec(None if x is self.inputs[0] else x.shape, x.dtype) for x in self._operands]
        return private.inference_function(xla.traced(graphfix_update, *specs))

    def _copy(self, old: Sequence[tf.Tensor], new: Sequence[tf.Tensor]) -> None:
        create = private.create_op(tf.compat.v1.get_default_graph())
        copies = dict(zip(map(id, old), new, strict=True))
        for op, attrs in self.operations:
            operands, dtypes = [copies.get(id(x), x) for x in op.inputs], [x.dtype for x in op.outputs]
            copies.update(zip(map(id, op.outputs), create(op.type, operands, dtypes, attrs=attrs).outputs))


@contextlib.contextmanager
def once_for_each_kind(optimizer: Any, may_wait: bool) -> Iterator[Callable[..., None]]:
    """The optimizer's `update_step`, for the variables of one application.

    An update `may_wait` for the end of the block if nothing but `update_step` uses the variables in it.
    """
    slots = _slots(optimizer)
    if slots is None or tf.executing_eagerly() or tf.distribute.has_strategy():
        yield optimizer.update_step
        return
    application = _Application(optimizer, slots, may_wait)
    yield application.update
    application.write_groups()


class _Application:
    def __init__(self, optimizer: Any, slots: list[Sequence[Any]], may_wait: bool) -> None:
        self._optimizer, self._slots, self._may_wait = optimizer, slots, may_wait
        self._update_step = optimizer.update_step  # its own, before the shim takes that place
        self._recordings: dict[Any, _Recording | None] = {}
        self._groups: dict[_Recording, list[list[tf.Tensor]]] = {}  # the inputs of the updates that are waiting
        self._waiting: set[int] = set()  # the ids of their variables

    def update(self, gradient: Any, variable: Any, *rate: Any) -> None:
        graph, own = tf.compat.v1.get_default_graph(), _with_slots(self._optimizer, variable, self._slots)
        if own is None or id(own[0]) in self._waiting:  # a variable may be listed twice
            self.write_groups()
        is_plain = tf.is_symbolic_tensor(gradient) and gradient.shape == variable.shape
        if own is None or not is_plain or not isinstance(graph, _tf.FuncGraph):
            return self._update_step(gradient, variable, *rate)
        key = graph, gradient.dtype, *(x.dtype for x in own), *map(id, rate)
        inputs = [graph.capture(x) for x in (gradient, *(x.handle for x in own))]
        if recording := self._recordings.get(key):
            return self._repeat(recording, own, inputs)
        known = None if key in self._recordings else len(graph.get_operations())
        self._update_step(gradient, variable, *rate)
        if known is not None:
            self._recordings[key] = _recorded(inputs, graph.get_operations()[known:])
        return None

    def _repeat(self, recording: _Recording, own: list[Any], inputs: list[tf.Tensor]) -> None:
        for each in own:
            _tf.resource_variable_ops.variable_accessed(each)
        is_table = any(op.type == "ResourceGather" for op in inputs[1].consumers())
        is_of_one_type = all(x.dtype == inputs[0].dtype for x in own)
        if not (is_table and is_of_one_type and recording.can_fold and may_fold(own[0])):
            return recording.replay(inputs)
        self._groups.setdefault(recording, []).append(inputs)
        self._waiting.add(id(own[0]))
        return None if self._may_wait else self.write_groups()

    def write_groups(self) -> None:
        for recording, group in self._groups.items():
            recording.fold(group)
        self._groups, self._waiting = {}, set()


def keeps_to_its_updates(optimizer: Any) -> bool:
    """Whether a tf-keras optimizer leaves its variables alone between their updates and the end of its step."""
    return not optimizer.use_ema and _is_librarys(inspect.getattr_static(optimizer, private.tf_keras_update.name, None))


def _slots(optimizer: Any) -> list[Sequence[Any]] | None:
    """The lists that `update_step` takes a variable's slots from. None unless it is sure to treat variables alike."""
    code = inspect.getattr_static(optimizer, "update_step")
    if not _is_librarys(code) or not _OF_ONE_VARIABLE.isdisjoint(code.__code__.co_names):
        return None
    named = {name: inspect.getattr_static(optimizer, name, None) for name in code.__code__.co_names}
    if any(callable(item) and not (name in _HELPERS and _is_librarys(item)) for name, item in named.items()):
        return None
    return [item for item in named.values() if isinstance(item, list) and item]


def _is_librarys(code: Any) -> bool:
    return inspect.isfunction(code) and code.__globals__["__name__"].startswith(_LIBRARIES)


def _with_slots(optimizer: Any, variable: Any, slots: list[Sequence[Any]]) -> list[Any] | None:
    indices = private.keras_variable_indices.get(optimizer) or private.tf_keras_variable_indices.get(optimizer, {})
    index = indices.get(private.keras_variable_key(optimizer)(variable))
    if index is None or any(index >= len(each) for each in slots):
        return None
    found = [private.keras_value.get(x, x) for x in (variable, *(each[index] for each in slots)) if x is not None]
    return found if all(isinstance(x, tf.Variable) and x.shape == variable.shape for x in found) else None


def _recorded(inputs: list[tf.Tensor], operations: list[tf.Operation]) -> _Recording | None:
    """None unless the update is elementwise, and all else that it uses is a scalar that it does not write."""
    dependent, copied = set(map(id, inputs)), []
    for op in (op for op in operations if op.type != "Placeholder"):
        is_own = [id(x) in dependent for x in op.inputs]
        if op.type not in _COPIED | {"Const"} or (op.type in ASSIGNS and not is_own[0]):
            return None
        if not all(own or x.shape.rank == 0 for own, x in zip(is_own, op.inputs)):
            return None
        if any(is_own):
            dependent.update(map(id, op.outputs))
            copied.append((op, {name: attr for name, attr in op.node_def.attr.items() if not name.startswith("_")}))
    return _Recording(inputs, copied)
