"""Finds the objects through which a table can be read, among those made before any hook was there to see it."""

import gc
import itertools
import re
import weakref
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import tensorflow as tf

from graphfix import _tf
from graphfix._ir.paths import walk
from graphfix._runtime.escapes import can_carry
from graphfix._tf import private
from graphfix._tf.eager import eagerly

_ITERATOR_TYPE = re.compile(r'type="[^"]*Iterator')


@dataclass
class Readers:
    """Of one variable."""

    variables: list[weakref.ref[Any]] = field(default_factory=list)
    carriers: list[Any] = field(default_factory=list)  # tensors that may hold its handle: copies, and datasets
    is_streamed: bool = False  # an open iterator reads it
    may_be_streamed: bool = False  # an iterator is open, and what it reads cannot be seen


class HeapScan:
    """One pass over the heap.

    A dataset's tensor does not tell what it captured; only the Python objects that made it do. One that has lost them,
    by being returned from a function or put into another dataset, is *opaque*. It may read any older variable.
    """

    def __init__(self) -> None:
        variables, datasets, iterators, multi_device, workers, tensors = _instances(
            _tf.resource_variable_ops.BaseResourceVariable,
            _tf.DatasetV2,
            tf.data.Iterator,
            _tf.OwnedMultiDeviceIterator,
            _tf.WorkerIterator,
            _tf.ops.EagerTensor,
        )
        self._variables: dict[int, list[weakref.ref[Any]]] = defaultdict(list)  # by the id of their handle
        for variable in variables:
            self._variables[id(vars(variable).get(private.handle.name))].append(weakref.ref(variable))
        self._tensors = {id(tensor): tensor for tensor in tensors if can_carry(tensor)}
        with eagerly(), tf.device(None):
            here = _machine(tf.constant(0))
        self._descriptions = {key: _describe(x) if _machine(x) == here else "" for key, x in self._tensors.items()}
        self._handles: dict[str, list[int]] = defaultdict(list)  # the single handles, by the resource that they name
        self._others: list[int] = []
        for key, tensor in self._tensors.items():
            is_single = tensor.dtype == tf.resource and not tensor.shape.rank
            (self._handles[self._named_by(key)] if is_single else self._others).append(key)

        self._made_from: dict[int, list[int]] = defaultdict(list)  # the datasets that each tensor went into
        transparent = set()
        for dataset in datasets:
            if (tensor := _tensor_of(dataset)) is not None and not isinstance(dataset, _tf.VariantDataset):
                transparent.add(id(tensor))
                for source in _sources(dataset):
                    self._made_from[id(source)].append(id(tensor))
        variants = (key for key, tensor in self._tensors.items() if tensor.dtype == tf.variant)
        self._opaque = [key for key in variants if key not in transparent and "Dataset" in self._descriptions[key]]

        # Several tensors and Python objects can stand for one iterator, and only the first of them knows the dataset.
        owners = [(iterator, iterator) for iterator in (*iterators, *multi_device)]
        owners += [(private.worker_iterator.get(worker), worker) for worker in workers]
        resources = {key for key, text in self._descriptions.items() if _ITERATOR_TYPE.search(text)}
        datasets_by_name = {}
        for iterator, owner in owners:
            key = id(private.iterator_resource.get(iterator, private.multi_device_resource.get(iterator)))
            if key in self._tensors:
                resources.add(key)
                if (tensor := _tensor_of(private.iterated_dataset.get(owner))) is not None:
                    datasets_by_name[self._descriptions[key] or key] = tensor
        # For the tensor of each iterator: that of its dataset, or None.
        self._iterated = {key: datasets_by_name.get(self._descriptions[key] or key) for key in resources}

    def readers(self, handle: Any) -> Readers:
        def is_newer(key: int) -> bool:
            return private.tensor_id(self._tensors[key]) > private.tensor_id(handle)

        def spread(keys: Iterable[int]) -> set[int]:
            return set(walk(keys, lambda key: self._made_from.get(key, ())))

        copies = {id(handle)}
        if own := self._named_by(id(handle)):
            copies.update(self._handles[own], (key for key in self._others if own in self._descriptions[key]))
        known, possible = spread(copies), spread(filter(is_newer, self._opaque))
        iterated = set(map(id, self._iterated.values()))
        unknown = (key for key, dataset in self._iterated.items() if dataset is None)
        return Readers(
            [variable for key in copies for variable in self._variables.get(key, ())],
            [self._tensors[key] for key in (known | possible) - {id(handle)} if key in self._tensors],
            is_streamed=not iterated.isdisjoint(known),
            may_be_streamed=not iterated.isdisjoint(possible) or any(map(is_newer, unknown)),
        )

    def _named_by(self, key: int) -> str:
        return self._descriptions.get(key, "").partition("value=")[2].removesuffix(">")


def _instances(*roots: type) -> list[list[Any]]:
    families = {kind: index for index, root in enumerate(roots) for kind in walk([root], type.__subclasses__)}
    found: list[list[Any]] = [[] for _ in roots]
    heap = gc.get_objects()
    for item in itertools.compress(heap, map(families.__contains__, map(type, heap))):  # with no Python loop
        found[families[type(item)]].append(item)
    return found


def _describe(tensor: Any) -> str:
    """Only its text tells which resource a handle names, or what kind of value a variant holds."""
    try:
        return repr(tensor)
    except (tf.errors.OpError, ValueError, RuntimeError):  # it is on a device that cannot hand it over
        return ""


def _machine(tensor: Any) -> str:
    return tensor.device.partition("/device:")[0]


def _tensor_of(dataset: Any) -> Any:
    tensor = getattr(dataset, "__dict__", {}).get(private.dataset_tensor.name)
    return tensor if can_carry(tensor) else None


def _sources(dataset: Any) -> list[Any]:
    """The tensors that a dataset was made from: those of other datasets, its functions' captures, and its data."""
    captures = [x for wrapper in private.dataset_functions(dataset)() for x in wrapper.function.captured_inputs]
    inputs = map(_tensor_of, private.dataset_inputs(dataset)())
    return [*inputs, *captures, *private.dataset_data.get(dataset, ())]
