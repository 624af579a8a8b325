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
from graphfix._tracing.bare import BareFunction
from graphfix._tracing.lower import rebuild

_FORMS = "_graphfix_forms"


class Forms:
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
        self.make_plain: Any = make_plain
        self.on_nested_call: Callable[[], None] = lambda: None
        self.traced = traced
        self.lock = threading.RLock()

    @classmethod
    def of_module(cls, traced: Any, module: Module) -> "Forms":
        """For a module that suits any caller. Once its Python graph is built, eager calls run that too."""
        forms = cls(traced, lambda: (rebuild(traced, module), lambda: None))
        forms.make_bare = functools.partial(BareFunction, traced, module)
        return forms


class OnDemandFunction(_tf.ConcreteFunction):
    """Until `with_graph` is called on it, its graph is the one that was traced, which must not be seen or run."""

    def _call_flat(self, tensor_inputs: list[Any], captured_inputs: list[Any]) -> Any:
        forms: Forms = getattr(self, _FORMS)
        if tf.executing_eagerly() and not _tf.record.could_possibly_record():
            if forms.make_bare is not None:
                with forms.lock:
                    if forms.make_bare is not None:
                        forms.bare = forms.make_bare()
                        forms.call, forms.make_bare = forms.bare.call_preflattened, None
            if forms.bare is not None and forms.call is not None:
                arguments = [*tensor_inputs, *captured_inputs[: forms.bare.captures], *forms.bare.state]
                if forms.accepts is None or forms.accepts(arguments):
                    return forms.call(arguments)
        if not tf.executing_eagerly() or forms.make_plain is not None:
            with_graph(self)
            captured_inputs = [*captured_inputs, *self.captured_inputs[len(captured_inputs) :]]
        if not tf.executing_eagerly():
            forms.on_nested_call()
        return super()._call_flat(tensor_inputs, captured_inputs)


def on_demand(traced: Any, forms: Forms) -> Any:
    function = copy.copy(traced)
    function.__class__ = OnDemandFunction
    setattr(function, _FORMS, forms)
    return function


def forms_of(function: Any) -> Forms | None:
    return getattr(function, _FORMS, None)


def with_graph(function: Any) -> Any:
    """Give a ConcreteFunction its rewritten Python graph, before anything but an eager call gets hold of it."""
    if (forms := forms_of(function)) is not None:
        with forms.lock:
            if forms.make_plain is not None:
                plain, forms.on_nested_call = forms.make_plain()
                own = (_FORMS, "_graphfix_remarks")
                vars(function).update({name: item for name, item in vars(plain).items() if name not in own})
                forms.make_plain = forms.make_bare = None
    return function
