"""Makes the step functions of a Keras 3 or tf-keras model optimized ones, whenever Keras builds them."""

import contextlib
import functools
import sys
import types
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from graphfix import _tf
from graphfix._errors import GraphfixError
from graphfix._ir.paths import walk
from graphfix._keras_compile import was_told_not_to_compile
from graphfix._log.remarks import Log
from graphfix._tracing.function import OptimizedFunction, adopt
from graphfix._tracing.rewrite import REMARKS, Pipeline
from graphfix._tracing.shims import shimmed

_KINDS = ("train", "test", "predict")


def is_model(target: Any) -> bool:
    libraries = (sys.modules.get(name) for name in ("keras", "tf_keras"))
    return any(isinstance(target, getattr(library, "Model", ())) for library in libraries)


def other_backend() -> str | None:
    """The backend of Keras 3, if it is loaded and does not run on TensorFlow."""
    backend = sys.modules["keras"].backend.backend() if "keras" in sys.modules else "tensorflow"
    return None if backend == "tensorflow" else backend


def optimize_model(model: Any, pipeline: Pipeline) -> Any:
    """Only the instance changes, and nothing that Keras saves, so its files open without graphfix."""
    if (backend := other_backend()) and isinstance(model, sys.modules["keras"].Model):
        raise GraphfixError(
            f"This model runs on the {backend} backend of Keras, so it has no TensorFlow graph to repair. "
            "Set KERAS_BACKEND=tensorflow before Keras is imported."
        )
    log = _start_anew(model)
    for kind in _KINDS:
        name = f"make_{kind}_function"
        vars(model)[name] = functools.partial(_make_function, None, model, kind, _for(kind, pipeline), log)
    return model


def make_unless_optimized(
    make: Callable[..., Any], model: Any, kind: str, pipeline: Pipeline, /, *args: Any, **kwargs: Any
) -> Any:
    """For `graphfix.enable`: Keras's own `make_train_function` or its like, with what it makes optimized."""
    if pipeline_of(model) is not None or other_backend():
        return make(model, *args, **kwargs)
    log = vars(model)[REMARKS] if REMARKS in vars(model) else _start_anew(model)
    return _make_function(make, model, kind, _for(kind, replace(pipeline, is_implicit=False)), log, *args, **kwargs)


def _start_anew(model: Any) -> Log:
    for kind in _KINDS:
        setattr(model, f"{kind}_function", None)
    log = vars(model)[REMARKS] = Log()
    log.caveat = "nothing to repair in evaluate or predict. No training step was traced"
    return log


def _for(kind: str, pipeline: Pipeline) -> Pipeline:
    pipeline = replace(pipeline, outermost_only=True)  # with steps_per_execution, one function loops over another
    unguarded = replace(pipeline.options, on_nonfinite="allow")  # a metric must show a NaN
    return pipeline if kind == "train" else replace(pipeline, options=unguarded)


def pipeline_of(model: Any) -> Pipeline | None:
    """What an optimized model trains with."""
    make = vars(model).get("make_train_function")
    pipeline = next((item for item in getattr(make, "args", ()) if isinstance(item, Pipeline)), None)
    return pipeline and _as_compiled(model, pipeline)


def _as_compiled(model: Any, pipeline: Pipeline) -> Pipeline:
    """After `compile(jit_compile=False)`, graphfix hands nothing to XLA either."""
    is_keras_3 = isinstance(model, getattr(sys.modules.get("keras"), "Model", ()))
    refuses = was_told_not_to_compile(model) if is_keras_3 else model.jit_compile is False
    return replace(pipeline, options=replace(pipeline.options, may_compile=False)) if refuses else pipeline


def _make_function(make: Any, model: Any, kind: str, pipeline: Pipeline, log: Log, /, *args: Any, **kwargs: Any) -> Any:
    attribute = f"{kind}_function"
    before = getattr(model, attribute, None)
    result = (make or getattr(type(model), f"make_{kind}_function"))(model, *args, **kwargs)
    made = getattr(model, attribute, None)
    if made is None or made is before:
        return result
    functions, pipeline = _tf_functions(made), _as_compiled(model, pipeline)
    for function in functions:
        if not isinstance(function, OptimizedFunction) and not function.experimental_get_tracing_count():
            adopt(function, pipeline, log)
    if functions and kind == "train":
        log.caveat = ""
    if not functions:  # run_eagerly
        setattr(model, attribute, functools.partial(_run_eagerly, made, pipeline))
    return result and getattr(model, attribute)


def _run_eagerly(function: Callable[..., Any], pipeline: Pipeline, *args: Any, **kwargs: Any) -> Any:
    with shimmed(pipeline.shims, pipeline.options):
        return function(*args, **kwargs)


def _tf_functions(function: Any) -> list[Any]:
    """Keras wraps its tf.functions in closures, differently in each release."""
    return [item for item in walk([function], _enclosed) if isinstance(item, _tf.Function)]


def _enclosed(function: Any) -> Iterator[Any]:
    inner = function.python_function if isinstance(function, _tf.Function) else function
    for cell in getattr(inner, "__closure__", None) or ():
        with contextlib.suppress(ValueError):  # the cell is not assigned yet
            if isinstance(cell.cell_contents, (types.FunctionType, _tf.Function)):
                yield cell.cell_contents
