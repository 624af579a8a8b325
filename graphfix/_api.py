"""The entry points for Python steps."""

import copy
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import tensorflow as tf

from graphfix import _tf
from graphfix._debug.explain import story
from graphfix._log.report import Report
from graphfix._recipe import make_recipe
from graphfix._tracing.function import adopt
from graphfix._tracing.models import is_model, optimize_model
from graphfix._tracing.rewrite import REMARKS, rewrite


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
    recipe = replace(make_recipe(disable, sparse=sparse, on_nonfinite=on_nonfinite), story=story)

    def decorate(target: Any) -> Any:
        if is_model(target):
            if tf_function_options:
                names = ", ".join(tf_function_options)
                raise TypeError(f"A model takes no tf.function options ({names}). Pass jit_compile to model.compile.")
            return optimize_model(target, recipe)
        if not callable(target):
            raise TypeError(f"graphfix.optimize takes a function or a Keras model, not {type(target).__name__}.")
        options = tf_function_options
        if isinstance(target, _tf.Function):
            inherited = {
                "input_signature": target.input_signature,
                "autograph": target._autograph,
                "jit_compile": target._jit_compile,
                "reduce_retracing": target._reduce_retracing,
            }
            target, options = target.python_function, inherited | options
        return adopt(tf.function(target, **options), recipe)

    return decorate if fn is None else decorate(fn)


def rewrite_concrete_function(
    fn: Any, *, sparse: str = "exact", on_nonfinite: str = "allow", disable: Iterable[str] = ()
) -> Any:
    """A repaired copy of a function that is already traced. `graphfix.report` accepts the result."""
    if not isinstance(fn, _tf.ConcreteFunction):
        raise TypeError(
            f"rewrite_concrete_function takes a ConcreteFunction, not {type(fn).__name__}. "
            "Call get_concrete_function first, or use graphfix.optimize."
        )
    recipe = make_recipe(disable, sparse=sparse, on_nonfinite=on_nonfinite)
    return rewrite(copy.copy(fn), recipe, log=[])


def report(step_or_model: Any) -> Report:
    """The log of every trace so far. It is empty until the step has been called."""
    remarks = getattr(step_or_model, REMARKS, None)
    if remarks is None:
        raise TypeError(
            f"There is no log for this {type(step_or_model).__name__}: "
            "it did not come from graphfix.optimize or graphfix.rewrite_concrete_function."
        )
    return Report(remarks)
