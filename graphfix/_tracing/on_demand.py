"""A rewritten trace has two forms, and each is built only when it is first needed.

An eager call runs a bare function, which may keep state such as deferred rows. An export, an outer function and an
outer tape need a Python graph with none of graphfix's state, which takes longer to build.
"""

import copy
import functools
import threading
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from graphfix import _tf
from graphfix._ir.graph import Module
from graphfix._tf import private
from graphfix._tracing.bare import BareFunction
from graphfix._tracing.lower import rebuild

_VARIANTS = "_graphfix_variants"


class Variants:
    """`make_plain` gives a ConcreteFunction, and what to do whenever another graph calls that.

    `call` runs the bare function, on the arguments that `accepts` allows. Any others go to the plain form.
    """

    def __init__(
        self,
        traced: Any,
        make_plain: Callable[[], tuple[Any, Callable[[], None]]],
        bare: BareFunction | None = None,
        call: Callable[[list[Any]], Any] | None = None,
        accepts: Callable[[list[Any]], bool] | None = None,
    ) -> None:
        self.bare, self.call, self.accepts = bare, call, accepts
        self.make_bare: Callable[[], BareFunction] | None = None
        self.before_first_call: list[Callable[[], None]] = []
        self.make_plain: Any = make_plain
        self.on_nested_call: Callable[[], None] = lambda: None
        self.traced, self.captures = traced, len(traced.captured_inputs)
        self.renewed: Callable[[], Any] = lambda: None  # the trace rewritten anew, if `call` has become outdated
        self.lock = threading.RLock()

    @classmethod
    def of_module(cls, traced: Any, module: Module) -> "Variants":
        """For a module that suits any caller. Once its Python graph is built, eager calls run that too."""
        variants = cls(traced, lambda: (rebuild(traced, module), lambda: None))
        variants.make_bare = functools.partial(BareFunction, private.inference_function(traced), module)
        return variants


class OnDemandFunction(_tf.ConcreteFunction):
    """Until `with_graph` is called on it, its graph is the one that was traced, which must not be seen or run."""

    def _call_flat(self, tensor_inputs: list[Any], captured_inputs: list[Any]) -> Any:
        variants: Variants = getattr(self, _VARIANTS)
        if tf.executing_eagerly() and not _tf.record.could_possibly_record():
            if (renewed := variants.renewed()) is not None:
                self.__class__, self.__dict__ = renewed.__class__, renewed.__dict__
                return private.call_flat(self)(tensor_inputs, self.captured_inputs)
            while variants.before_first_call:
                variants.before_first_call.pop()()
            if variants.make_bare is not None:
                with variants.lock:
                    if variants.make_bare is not None:
                        variants.bare = variants.make_bare()
                        variants.call, variants.make_bare = variants.bare.call_preflattened, None
            if variants.bare is not None and variants.call is not None:
                arguments = [*tensor_inputs, *captured_inputs[: variants.captures], *variants.bare.state]
                if variants.accepts is None or variants.accepts(arguments):
                    return variants.call(arguments)
        if not tf.executing_eagerly() or variants.make_plain is not None:
            with_graph(self)
            captured_inputs = [*captured_inputs, *self.captured_inputs[len(captured_inputs) :]]
        if not tf.executing_eagerly():
            variants.on_nested_call()
        return super()._call_flat(tensor_inputs, captured_inputs)


def on_demand(traced: Any, variants: Variants) -> Any:
    function = copy.copy(traced)
    function.__class__ = OnDemandFunction
    setattr(function, _VARIANTS, variants)
    return function


def variants_of(function: Any) -> Variants | None:
    return getattr(function, _VARIANTS, None)


def with_graph(function: Any) -> Any:
    """Give a ConcreteFunction its rewritten Python graph, before anything but an eager call gets hold of it."""
    if (variants := variants_of(function)) is not None:
        with variants.lock:
            if variants.make_plain is not None:
                plain, variants.on_nested_call = variants.make_plain()
                own = (_VARIANTS, "_graphfix_remarks")
                vars(function).update({name: item for name, item in vars(plain).items() if name not in own})
                variants.make_plain = variants.make_bare = None
    return function
