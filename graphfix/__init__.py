"""graphfix repairs TensorFlow graphs: conditionals, gradients, clipping and sparse updates."""

import importlib
from typing import TYPE_CHECKING, Any

from graphfix import _keras_compile
from graphfix._collector import without_collections

if TYPE_CHECKING:
    from graphfix._api import optimize as optimize
    from graphfix._api import report as report
    from graphfix._api import rewrite_concrete_function as rewrite_concrete_function
    from graphfix._api import rewrite_graph_def as rewrite_graph_def
    from graphfix._api import rewrite_saved_model as rewrite_saved_model
    from graphfix._debug.benchmark import benchmark as benchmark
    from graphfix._debug.explain import explain as explain
    from graphfix._debug.verify import verify as verify
    from graphfix._everywhere import enable as enable
    from graphfix._log.report import Report as Report
    from graphfix._runtime.hooks import flush as flush

# Loaded on first use, so that the command line can answer without importing TensorFlow.
_HOMES = {
    "Report": "_log.report",
    "benchmark": "_debug.benchmark",
    "enable": "_everywhere",
    "explain": "_debug.explain",
    "flush": "_runtime.hooks",
    "optimize": "_api",
    "report": "_api",
    "rewrite_concrete_function": "_api",
    "rewrite_graph_def": "_api",
    "rewrite_saved_model": "_api",
    "verify": "_debug.verify",
}

__all__ = sorted(_HOMES)

_keras_compile.observe_once_imported()


@without_collections()
def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'graphfix' has no attribute {name!r}")
    return getattr(importlib.import_module(f"graphfix.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
