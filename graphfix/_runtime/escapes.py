"""How a table's handle gets into other tensors, and from there to where no hook can follow.

A *carrier* is a tensor through which a table can be read: a copy of its handle, or a dataset that captured it, however
deeply. Hooks treat a carrier as the handle itself. Once a carrier is stored in a resource, as a dataset is in its
iterator, TensorFlow's own threads may read the table at any time, and the table has *escaped*.
"""

import functools
import weakref
from collections.abc import Iterable, Sequence
from typing import Any

import tensorflow as tf

from graphfix import _tf
from graphfix._ir.ops import op_def
from graphfix._ir.paths import walk
from graphfix._runtime.signals import postponing_handlers
from graphfix._runtime.watch import Watch

_CARRYING = (tf.resource.as_datatype_enum, tf.variant.as_datatype_enum)
_OPENS_ITERATOR = ("MakeIterator", "MultiDeviceIteratorInit")  # each takes a dataset and an iterator

_opened: weakref.WeakKeyDictionary[Any, list[bool]] = weakref.WeakKeyDictionary()


def can_carry(item: Any) -> bool:
    return type(item) is _tf.ops.EagerTensor and item.dtype.as_datatype_enum in _CARRYING


@functools.cache
def carrying_inputs(op: str) -> tuple[tuple[int, bool], ...]:
    """The position of each input whose dtype allows a handle or a carrier, and whether that input is a list."""
    if (definition := postponing_handlers(lambda: op_def(op))) is None:  # the registry's lock is not re-entrant
        return ()
    allowed = {attr.name: attr.allowed_values.list.type or _CARRYING for attr in definition.attr}
    return tuple(
        (position, bool(argument.number_attr or argument.type_list_attr))
        for position, argument in enumerate(definition.input_arg)
        if set(allowed.get(argument.type_attr or argument.type_list_attr, [argument.type])).intersection(_CARRYING)
    )


def follow_op(watches: Iterable[Watch], op: str, inputs: Sequence[Any], results: Any) -> None:
    """After an eager op that took a handle or a carrier of each of these watches."""
    resources = _resource_inputs(op)
    _follow(watches, _carriers_among(results), escaped=0 < resources < sum(map(can_carry, inputs)))


def follow_call(watches: Iterable[Watch], function: Any, results: Any) -> None:
    """After an eager call of an AtomicFunction that took a handle or a carrier of each of these watches."""
    carriers, is_local = _carriers_among(results), _iterators_opened(function)
    _follow(watches, carriers, escaped=bool(is_local and carriers) or not all(is_local))


def _follow(watches: Iterable[Watch], carriers: Sequence[Any], escaped: bool) -> None:
    for watch in watches:
        watch.add_carriers(carriers)
        if escaped:
            watch.ban()


def _carriers_among(results: Any) -> list[Any]:
    return list(filter(can_carry, results if isinstance(results, (list, tuple)) else [results]))


@functools.cache
def _resource_inputs(op: str) -> int:
    """How many resources the op works on. Any further handle or variant that it takes is put into one of them."""
    arguments = [x for x in getattr(op_def(op), "input_arg", ()) if x.type == tf.resource.as_datatype_enum]
    return 0 if any(argument.number_attr for argument in arguments) else len(arguments)


def _iterators_opened(function: Any) -> list[bool]:
    """For each iterator that the function opens: whether it is the function's own, which lives on only if returned."""
    if function not in _opened:
        found = []
        for each in walk([function], lambda caller: caller.children):
            nodes = each.cached_definition.node_def
            own = {node.name for node in nodes if node.op.startswith("Anonymous")}
            found += [node.input[1].partition(":")[0] in own for node in nodes if node.op in _OPENS_ITERATOR]
        _opened[function] = found
    return _opened[function]
