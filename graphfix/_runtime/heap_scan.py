"""Finds the Python objects through which a table can be read. A graph does not list them."""

import gc
import itertools
import weakref
from collections import defaultdict
from typing import Any

import tensorflow as tf

from graphfix import _tf
from graphfix._ir.paths import walk
from graphfix._tf import private


class HeapScan:
    """One pass over the heap. Everything is filed under the id of a variable's handle."""

    def __init__(self) -> None:
        self.variables: dict[int, list[Any]] = defaultdict(list)  # weak references
        self.pipelines: dict[int, list[Any]] = defaultdict(list)  # the tensors of the datasets that capture it
        self.streamed: set[int] = set()  # an iterator that may come from such a dataset is open
        roots = _tf.resource_variable_ops.BaseResourceVariable, _tf.DatasetV2, tf.data.Iterator
        families = {kind: index for index, root in enumerate(roots) for kind in walk([root], type.__subclasses__)}
        found: list[list[Any]] = [[] for _ in roots]
        heap = gc.get_objects()
        for item in itertools.compress(heap, map(families.__contains__, map(type, heap))):  # with no Python loop
            found[families[type(item)]].append(item)

        variables, datasets, iterators = found
        for variable in variables:
            if (handle := vars(variable).get(private.handle.name)) is not None:
                self.variables[id(handle)].append(weakref.ref(variable))
        open_specs = [private.iterator_spec.get(iterator) for iterator in iterators]
        for dataset in datasets:
            if (tensor := eager_tensor_of(dataset)) is None:
                continue
            for handle in self.variables.keys() & map(id, captures_of(dataset)):
                self.pipelines[handle].append(tensor)
                if dataset.element_spec in open_specs:  # an iterator does not remember its dataset
                    self.streamed.add(handle)


def eager_tensor_of(dataset: Any) -> tf.Tensor | None:
    tensor = vars(dataset).get(private.dataset_tensor.name)
    return None if tensor is None or tf.is_symbolic_tensor(tensor) else tensor


def captures_of(dataset: Any) -> list[tf.Tensor]:
    """What the functions of a dataset capture, and those of the datasets that it is made from."""
    datasets = walk([dataset], lambda current: private.dataset_inputs(current)())
    return [tensor for each in datasets for tensor in own_captures(each)]


def own_captures(dataset: Any) -> list[tf.Tensor]:
    return [tensor for wrapper in private.dataset_functions(dataset)() for tensor in wrapper.function.captured_inputs]
