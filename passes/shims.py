"""Shims: for code that raises before there is a graph, or that treats IndexedSlices nonlinearly."""

from graphfix._tracing.function import SEPARATE_TRACES
from graphfix._tracing.shims import Shim
from graphfix.passes.conditionals import keras_code
from graphfix.passes.conditionals import shims as conditionals
from graphfix.passes.gradients import tapes
from graphfix.passes.sparse import origins
from graphfix.passes.sparse.shims import clipping, optimizers, replicas, slice_arithmetic, slice_branches

_MODULES = tapes, conditionals, keras_code, clipping, slice_arithmetic, slice_branches, optimizers, replicas, origins

SHIMS: tuple[Shim, ...] = (SEPARATE_TRACES, *(shim for module in _MODULES for shim in module.SHIMS))
