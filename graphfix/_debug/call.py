"""One call of a step, whatever kind of thing the step is, and the state that it can reach."""

import contextlib
import functools
import inspect
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import tensorflow as tf

from graphfix import _tf
from graphfix._analysis.base import Facts
from graphfix._analysis.effects import TABLE_WRITES
from graphfix._debug.models import as_arguments, fit_batches, step_of
from graphfix._errors import GraphfixError
from graphfix._ir.calls import bodies, operands
from graphfix._ir.graph import Module, Node, Value
from graphfix._ir.live import read_concrete_function
from graphfix._ir.ops import IDENTITIES
from graphfix._ir.paths import walk
from graphfix._runtime.hooks import flush
from graphfix._sparse_options import SparseOptions
from graphfix._tf.steps import flat_arguments, untraced_copy
from graphfix._tracing.function import adopt
from graphfix._tracing.models import is_model
from graphfix._tracing.rewrite import Pipeline
from graphfix.passes.sparse.rows.owners import Owners


@dataclass
class Input:
    """What one argument of the main graph is given."""

    value: Value
    tensor: tf.Tensor
    name: str
    is_capture: bool
    trainable: bool = False

    @functools.cached_property
    def dtype(self) -> tf.DType | None:
        """The dtype of the variable behind a handle. None for anything else."""
        if self.tensor.dtype != tf.resource:
            return None
        data = getattr(_tf.resource_variable_ops.get_eager_safe_handle_data(self.tensor), "shape_and_type", [])
        is_variable = data and not any(node.op.startswith(("Iterator", "LookupTable")) for node in self.users())
        return tf.as_dtype(data[0].dtype) if is_variable else None

    def read(self) -> tf.Tensor:
        flush()  # a read through a bare handle would not catch deferred rows up
        return tf.raw_ops.ReadVariableOp(resource=self.tensor, dtype=self.dtype)

    def write(self, contents: tf.Tensor) -> None:
        flush()
        tf.raw_ops.AssignVariableOp(resource=self.tensor, value=contents)

    def users(self) -> Iterator[Node]:
        """The ops that take it, in any function."""
        return (node for value in walk([self.value], _aliases) for node in value.users)


def _aliases(value: Value) -> Iterator[Value]:
    for node in value.users:
        yield from node.outputs if node.op in IDENTITIES else ()
        yield from (arg.output for body in bodies(node) for arg, x in zip(body.args, operands(node)) if x is value)


@dataclass
class Call:
    function: Any  # a tf.function or a ConcreteFunction
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @classmethod
    def over(
        cls, step: Any, args: tuple[Any, ...], kwargs: dict[str, Any], most: int, takes_dataset: bool = True
    ) -> list["Call"]:
        """A call for each of the first batches. `takes_dataset`: a step of one parameter wants the dataset itself."""
        if not callable(step):
            raise TypeError(f"The step must be a function or a Keras model, not {type(step).__name__}.")
        if not tf.executing_eagerly():
            raise GraphfixError("benchmark, explain and verify run a batch at once, so a graph cannot call them.")
        if is_model(step):
            batches = fit_batches(step, args, kwargs, most)
            function = step_of(step, batches[0])
            return [cls(function, as_arguments(batch), {}) for batch in batches]
        function = step if isinstance(step, (_tf.Function, _tf.ConcreteFunction)) else _tf.function(step)
        if len(args) != 1 or not isinstance(args[0], tf.data.Dataset):
            return [cls(function, args, kwargs)]
        takes_one = _accepts(function, args, kwargs)
        if takes_one and takes_dataset:
            return [cls(function, args, kwargs)]
        if not (batches := list(args[0].take(most))):
            raise GraphfixError("The data has no batch in it.")
        spreads = type(batches[0]) is tuple and (not takes_one or _accepts(function, batches[0], kwargs))
        return [cls(function, batch if spreads else (batch,), kwargs) for batch in batches]

    @property
    def pipeline(self) -> Pipeline | None:
        """A copy of the step that is made with this stays out of `graphfix.report()`."""
        pipeline = getattr(self.function, "_pipeline", None)
        return pipeline and replace(pipeline, shared_log=None, is_implicit=False)

    @property
    def can_retrace(self) -> bool:
        return isinstance(self.function, _tf.Function)

    def under(self, pipeline: Pipeline, **options: Any) -> "Call":
        """The same call, traced afresh."""
        clone = untraced_copy(self.function)
        return replace(self, function=adopt(clone, replace(pipeline, options=replace(pipeline.options, **options))))

    def undeferred(self, pipeline: Pipeline, **options: Any) -> "Call":
        """The same call, traced afresh as one function that updates every row in every step."""
        immediate = replace(pipeline, options=pipeline.options.having(SparseOptions("immediate")))
        return self.under(immediate, one_pipeline=True, **options)

    def run(self) -> Any:
        return self.function(*self.args, **self.kwargs)

    @functools.cached_property
    def concrete(self) -> Any:
        return self.function.get_concrete_function(*self.args, **self.kwargs) if self.can_retrace else self.function

    @functools.cached_property
    def module(self) -> Module:
        return read_concrete_function(self.concrete)

    @functools.cached_property
    def inputs(self) -> list[Input]:
        args, kwargs = self.args, self.kwargs
        if self.can_retrace:  # a ConcreteFunction wants the defaults too, unless every argument is a plain tensor
            bound = inspect.signature(self.function.python_function).bind(*args, **kwargs)
            bound.apply_defaults()
            args, kwargs = bound.args, bound.kwargs
        given, captured = flat_arguments(self.concrete, args, kwargs)
        passed = [item for item in tf.nest.flatten([self.args, self.kwargs]) if isinstance(item, tf.Variable)]
        variables = {id(variable.handle): variable for variable in (*self.concrete.variables, *passed)}
        inputs, owners = [], Owners(Facts(self.module))
        for index, (node, tensor) in enumerate(zip(self.module.main.args, [*given, *captured])):
            tensor = tensor.handle if isinstance(tensor, tf.Variable) else tf.convert_to_tensor(tensor)
            variable = variables.get(id(tensor))
            name = (
                node.attr("_user_specified_name", node.name)
                if variable is None
                else owners.path(tensor) or variable.name
            )
            trainable = variable is not None and variable.trainable
            inputs.append(Input(node.output, tensor, name.removesuffix(":0"), index >= len(given), trainable))
        return inputs

    @contextlib.contextmanager
    def rewinding(self) -> Iterator[None]:
        """Put the step's iterators and lookup tables back afterwards, and the generators that a py_func may use."""
        with contextlib.ExitStack() as stack:
            stack.callback(random.setstate, random.getstate())
            stack.callback(np.random.set_state, np.random.get_state())
            for item in self.inputs:
                if item.tensor.dtype == tf.resource and (restore := _saved(item)):
                    stack.callback(restore)
            yield

    @contextlib.contextmanager
    def restoring(self) -> Iterator[None]:
        """As `rewinding`, and put its variables back too."""
        saved = [(item, item.read()) for item in self.inputs if item.dtype is not None]
        try:
            with self.rewinding():
                yield
        finally:
            for item, contents in saved:
                item.write(contents)


def _accepts(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    try:
        inspect.signature(getattr(function, "python_function", function)).bind(*args, **kwargs)
    except TypeError:
        return False
    return True


def named_results(structure: Any) -> list[tuple[str, Any]]:
    paths = tf.__internal__.nest.yield_flat_paths(structure)
    names = ["result" + "".join(f"[{key!r}]" for key in path) for path in paths]
    return [(name, item) for name, item in zip(names, tf.nest.flatten(structure)) if item is not None]


def _saved(item: Input) -> Callable[[], object] | None:
    handle = item.tensor
    for node in item.users():
        if node.op.startswith("IteratorGetNext"):
            try:
                position = tf.raw_ops.SerializeIterator(resource_handle=handle, external_state_policy=1)
            except tf.errors.OpError as error:
                raise GraphfixError("The step reads an iterator that cannot be rewound. Pass it a batch.") from error
            return lambda: tf.raw_ops.DeserializeIterator(resource_handle=handle, serialized=position)
        if node.op in TABLE_WRITES and (dtype := node.attr("Tout")) is not None:
            keys, values = tf.raw_ops.LookupTableExportV2(table_handle=handle, Tkeys=node.attr("Tin"), Tvalues=dtype)
            return lambda: tf.raw_ops.LookupTableImportV2(table_handle=handle, keys=keys, values=values)
    return None
