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
from graphfix._log.remarks import Remark
from graphfix._tracing.function import OptimizedFunction, adopt
from graphfix._tracing.rewrite import REMARKS, Recipe
from graphfix._tracing.shims import shimmed

_KINDS = ("train", "test", "predict")


def is_model(target: Any) -> bool:
    libraries = (sys.modules.get(name) for name in ("keras", "tf_keras"))
    return any(isinstance(target, getattr(library, "Model", ())) for library in libraries)


def other_backend() -> str | None:
    """The backend of Keras 3, if it is loaded and does not run on TensorFlow."""
    backend = sys.modules["keras"].backend.backend() if "keras" in sys.modules else "tensorflow"
    return None if backend == "tensorflow" else backend


def optimize_model(model: Any, recipe: Recipe) -> Any:
    """Only the instance changes, and nothing that Keras saves, so its files open without graphfix."""
    if (backend := other_backend()) and isinstance(model, sys.modules["keras"].Model):
        raise GraphfixError(
            f"This model runs on the {backend} backend of Keras, so it has no TensorFlow graph to repair. "
            "Set KERAS_BACKEND=tensorflow before Keras is imported."
        )
    log: list[Remark] = []
    vars(model)[REMARKS] = log
    recipe = replace(recipe, outermost_only=True)  # with steps_per_execution, one function loops over another
    unguarded = replace(recipe, options=replace(recipe.options, on_nonfinite="allow"))  # a metric must show a NaN
    for kind in _KINDS:
        own = recipe if kind == "train" else unguarded
        vars(model)[f"make_{kind}_function"] = functools.partial(_make_function, model, kind, own, log)
        setattr(model, f"{kind}_function", None)
    return model


def recipe_of(model: Any) -> Recipe | None:
    """What an optimized model trains with."""
    make = vars(model).get("make_train_function")
    recipe = next((item for item in getattr(make, "args", ()) if isinstance(item, Recipe)), None)
    return recipe and _as_compiled(model, recipe)


def _as_compiled(model: Any, recipe: Recipe) -> Recipe:
    """After `compile(jit_compile=False)`, graphfix hands nothing to XLA either."""
    is_keras_3 = isinstance(model, getattr(sys.modules.get("keras"), "Model", ()))
    refuses = was_told_not_to_compile(model) if is_keras_3 else model.jit_compile is False
    return replace(recipe, options=replace(recipe.options, may_compile=False)) if refuses else recipe


def _make_function(model: Any, kind: str, recipe: Recipe, log: list[Remark], *args: Any, **kwargs: Any) -> Any:
    attribute = f"{kind}_function"
    before = getattr(model, attribute, None)
    result = getattr(type(model), f"make_{kind}_function")(model, *args, **kwargs)
    made = getattr(model, attribute, None)
    if made is None or made is before:
        return result
    functions, recipe = _tf_functions(made), _as_compiled(model, recipe)
    for function in functions:
        if not isinstance(function, OptimizedFunction) and not function.experimental_get_tracing_count():
            adopt(function, recipe, log)
    if not functions:  # run_eagerly
        setattr(model, attribute, functools.partial(_run_eagerly, made, recipe))
    return result and getattr(model, attribute)


def _run_eagerly(function: Callable[..., Any], recipe: Recipe, *args: Any, **kwargs: Any) -> Any:
    with shimmed(recipe.shims, recipe.options):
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
