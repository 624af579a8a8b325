"""Shims: for code that raises before there is a graph, or that treats IndexedSlices nonlinearly."""

from graphfix._shims import (
    clipping,
    conditionals,
    keras_code,
    optimizers,
    replicas,
    slice_arithmetic,
    slice_branches,
    tapes,
)
from graphfix._tracing.function import SEPARATE_TRACES
from graphfix._tracing.shims import Shim

_MODULES = tapes, conditionals, keras_code, clipping, slice_arithmetic, slice_branches, optimizers, replicas

SHIMS: tuple[Shim, ...] = (SEPARATE_TRACES, *(shim for module in _MODULES for shim in module.SHIMS))
