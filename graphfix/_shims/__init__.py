"""Shims: for code that raises before there is a graph, or that treats IndexedSlices nonlinearly."""

from graphfix._shims import optimizers, replicas, slices
from graphfix._shims.conditionals import CONDITIONALS
from graphfix._shims.keras_code import KERAS_CODE
from graphfix._shims.tapes import TAPE_SHIMS
from graphfix._tracing.function import SEPARATE_TRACES
from graphfix._tracing.shims import Shim

SHIMS: tuple[Shim, ...] = (
    SEPARATE_TRACES,
    *TAPE_SHIMS,
    *CONDITIONALS,
    *KERAS_CODE,
    *slices.SHIMS,
    *optimizers.SHIMS,
    *replicas.SHIMS,
)  # fmt: skip
