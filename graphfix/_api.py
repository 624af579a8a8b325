"""The entry points that rewrite: for Python steps, for Keras models and for exported graphs."""

import copy
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from graphfix import _everywhere, _tf
from graphfix._debug.explain import explanation
from graphfix._files.destination import check_destination
from graphfix._files.graph_def import rewrite_bare, rewrite_file
from graphfix._files.saved_model import rewrite_folder
from graphfix._files.source import StrPath, locate
from graphfix._log.report import Report
from graphfix._pipeline import make_pipeline
from graphfix._tf import private
from graphfix._tracing.function import adopt
from graphfix._tracing.models import is_model, optimize_model
from graphfix._tracing.on_demand import with_graph
from graphfix._tracing.rewrite import REMARKS, Pipeline, rewrite


def optimize(
    fn: Any = None,
    *,
    sparse: str = "exact",
    on_nonfinite: str = "allow",
    disable: Iterable[str] = (),
    **tf_function_options: Any,
) -> Any:
    """Use in place of `tf.function`, or call on a Keras model, to have its graphs repaired.

    Args:
      fn: A Python function, a `tf.function`, or a Keras 3 or tf-keras model.
      sparse: "exact" gives dense results and catches idle rows up later; "immediate" gives dense results and defers
        nothing; "lazy" leaves idle rows standing, which changes training.
      on_nonfinite: "allow"; "skip" a step whose loss or gradient is not finite; or skip it and "raise".
      disable: Names of rules to leave out.
      **tf_function_options: Passed to `tf.function`.
    """
    pipeline = replace(implicit_pipeline(sparse, on_nonfinite, disable), is_implicit=False)
    pipeline = pipeline if _everywhere.is_enabled() else replace(pipeline, shared_log=None)

    def decorate(target: Any) -> Any:
        if is_model(target):
            if tf_function_options:
                names = ", ".join(tf_function_options)
                raise TypeError(f"A model takes no tf.function options ({names}). Pass jit_compile to model.compile.")
            return optimize_model(target, pipeline)
        if not callable(target):
            raise TypeError(f"graphfix.optimize takes a function or a Keras model, not {type(target).__name__}.")
        options = tf_function_options
        if isinstance(target, _tf.Function):
            inherited = {
                "input_signature": target.input_signature,
                "autograph": private.autograph(target),
                "jit_compile": private.jit_compile(target),
                "reduce_retracing": private.reduce_retracing(target),
                "experimental_autograph_options": private.autograph_options(target),
            }
            if "experimental_implements" not in options:  # TensorFlow lets the attributes override it
                inherited["experimental_attributes"] = dict(private.function_attributes(target)) or None
            target, options = target.python_function, inherited | options
        own = replace(pipeline.options, may_compile=options.get("jit_compile") is not False)
        return adopt(_tf.function(target, **options), replace(pipeline, options=own))

    return decorate if fn is None else decorate(fn)


def implicit_pipeline(sparse: str, on_nonfinite: str, disable: Iterable[str]) -> Pipeline:
    """For what `enable` optimizes."""
    pipeline = make_pipeline(disable, sparse=sparse, on_nonfinite=on_nonfinite)
    return replace(pipeline, explanation=explanation, is_implicit=True, shared_log=_everywhere.everything)


def rewrite_concrete_function(
    fn: Any, *, sparse: str = "exact", on_nonfinite: str = "allow", disable: Iterable[str] = ()
) -> Any:
    """A repaired copy of a function that is already traced. `graphfix.report` accepts the result."""
    if not isinstance(fn, _tf.ConcreteFunction):
        raise TypeError(
            f"rewrite_concrete_function takes a ConcreteFunction, not {type(fn).__name__}. "
            "Call get_concrete_function first, or use graphfix.optimize."
        )
    pipeline = make_pipeline(disable, sparse=sparse, on_nonfinite=on_nonfinite)
    return with_graph(rewrite(copy.copy(fn), pipeline, log=[]))


def report(step_or_model: Any = None) -> Report:
    """The log of every trace so far. With no argument, that of all that was optimized while `enable` was on."""
    remarks = _everywhere.everything if step_or_model is None else getattr(step_or_model, REMARKS, None)
    if remarks is None:
        raise TypeError(
            f"There is no log for this {type(step_or_model).__name__}: "
            "it did not come from graphfix.optimize or graphfix.rewrite_concrete_function."
        )
    return Report.of(remarks)


def rewrite_graph_def(
    graph_def: Any,
    outputs: Any = None,
    *,
    sparse: str = "exact",
    merge_rows: bool = False,
    target: str = "auto",
    disable: Iterable[str] = (),
) -> tuple[Any, Report]:
    """A repaired copy of a GraphDef, and the log.

    Args:
      graph_def: It is not changed.
      outputs: The tensors and nodes that will be fetched or run, or their names, which they keep. By default,
        everything that nothing else uses.
      sparse: "lazy" lets idle rows stand still, which changes training. Otherwise no row is deferred.
      merge_rows: Sum the repeated rows of a sparse gradient before nonlinear work on them, instead of warning.
      target: Where the graph will run: "auto", "cpu", "gpu" or "xla".
      disable: Names of rules to leave out.
    """
    if not isinstance(graph_def, _tf.GraphDef):
        raise TypeError(f"rewrite_graph_def takes a GraphDef, not {type(graph_def).__name__}. Call as_graph_def().")
    pipeline = make_pipeline(disable, sparse=sparse, merge_rows=merge_rows, target=target, offline=True)
    rewritten, remarks = rewrite_bare(graph_def, _names(outputs), pipeline)
    return rewritten, Report(remarks)


def rewrite_saved_model(
    source: StrPath,
    destination: StrPath | None,
    *,
    overwrite: bool = False,
    outputs: Any = None,
    sparse: str = "exact",
    merge_rows: bool = False,
    target: str = "auto",
    disable: Iterable[str] = (),
) -> Report:
    """Write a repaired copy of a model, which runs without graphfix. The other options are `rewrite_graph_def`'s.

    Args:
      source: A SavedModel's folder, the saved_model.pb in it, a folder of numbered versions, or a GraphDef file.
      destination: It appears whole or not at all. With None, only the log is made.
      overwrite: Replace a destination that exists.
      outputs: Names to keep, beside those that a SavedModel's signatures, collections and savers use.
    """
    pipeline = make_pipeline(disable, sparse=sparse, merge_rows=merge_rows, target=target, offline=True)
    found, names, path = locate(source), _names(outputs), None
    if destination is not None:
        path = check_destination(destination, found.path, folder=bool(found.models), overwrite=overwrite)
    if found.models:
        return Report(rewrite_folder(found, path, overwrite, names or [], pipeline))
    return Report(rewrite_file(found.path, path, overwrite, names, pipeline))


def _names(outputs: Any) -> list[str] | None:
    if outputs is None:
        return None
    items = [outputs] if isinstance(outputs, str) or hasattr(outputs, "name") else list(outputs)
    names = [getattr(item, "name", item) for item in items]
    if not all(isinstance(name, str) for name in names):
        raise TypeError(f"outputs takes tensors, operations or their names, not {outputs!r}.")
    return names or None
