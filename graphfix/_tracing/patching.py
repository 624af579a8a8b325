"""Replaces the code of a library function, so that aliases made earlier by `from ... import` are caught too."""

import functools
import importlib
import inspect
import types
from collections.abc import Callable
from typing import Any

Function = Callable[..., Any]


def patch(module: str, name: str, wrap: Callable[[Function], Function]) -> Callable[[], None]:
    """Run `wrap(original)` in place of `module.name`, until the returned function is called.

    A special method that the class lacks, or has only from `object`, is added. Any other name that is missing, or that
    has no Python code, raises ImportError or AttributeError and changes nothing.
    """
    *path, attribute = name.split(".")
    owner = functools.reduce(getattr, path, importlib.import_module(module))
    if attribute.startswith("__") and getattr(owner, attribute, None) is getattr(object, attribute, None):
        setattr(owner, attribute, wrap(functools.partial(_absent, attribute)))
        return lambda: delattr(owner, attribute)
    target = inspect.unwrap(getattr(owner, attribute))
    target = target.__func__ if inspect.ismethod(target) else target
    code = target.__code__
    original = types.FunctionType(code, target.__globals__, target.__name__, target.__defaults__, target.__closure__)
    original.__kwdefaults__ = target.__kwdefaults__
    template, wrapper = _trampoline(len(code.co_freevars)), wrap(original)
    target.__code__ = template.replace(co_consts=tuple(wrapper if c == "wrapper" else c for c in template.co_consts))
    return lambda: setattr(target, "__code__", code)


def _absent(method: str, item: Any, *args: Any) -> Any:
    """What Python does for a class without this special method."""
    if method == "__getattr__":
        raise AttributeError(f"{type(item).__name__!r} object has no attribute {args[0]!r}")
    if not args or method == "__getitem__":
        raise TypeError(f"{type(item).__name__!r} object does not support {method}")
    return NotImplemented


@functools.cache
def _trampoline(free_variables: int) -> types.CodeType:
    """Code that calls its constant "wrapper". A function's new code must have as many free variables as the old."""
    names = ", ".join(f"cell{i}" for i in range(free_variables))
    source = (
        f"def outer({names}):\n"
        f"    def shim(*args, **kwargs):\n"
        f"        if args is None: [{names}]\n"
        f"        call = 'wrapper'\n"
        f"        return call(*args, **kwargs)\n"
    )
    outer = compile(source, "<graphfix shim>", "exec").co_consts[0]
    return next(constant for constant in outer.co_consts if isinstance(constant, types.CodeType))
