"""The one list of shims, each with the probe that shows whether it took."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

from graphfix._tracing.function import SEPARATE_TRACES
from graphfix._tracing.reuse import EAGER_METRICS
from graphfix._tracing.shims import Shim
from graphfix.passes import probes
from graphfix.passes.conditionals import keras_code
from graphfix.passes.conditionals import shims as conditionals
from graphfix.passes.gradients.backward import tapes
from graphfix.passes.nonfinite.runtime import GUARD
from graphfix.passes.sparse.rows import owners
from graphfix.passes.sparse.shims import (
    clipping,
    lookups,
    optimizers,
    replicas,
    slice_arithmetic,
    slice_branches,
    stock_results,
)


def _probed(shims: Iterable[Shim], probe: Callable[[Any], None], needed_by: tuple[str, ...] = ()) -> list[Shim]:
    return [replace(shim, probe=probe, needed_by=needed_by) for shim in shims]


_OF_LAWS = (
    *_probed(tapes.SHIMS, probes.tapes, needed_by=(tapes.NO_GRADIENT, GUARD)),
    *_probed([*conditionals.SHIMS, *keras_code.AUTOGRAPH_SHIMS, *slice_branches.SHIMS], probes.conditionals),
    *_probed([*keras_code.SHIMS, *owners.SHIMS], probes.keras_code),
    *_probed(clipping.SHIMS, probes.clipping),
    *_probed([*optimizers.SHIMS, *stock_results.SHIMS, *keras_code.OPTIMIZER_SHIMS], probes.optimizers),
    *_probed(replicas.SHIMS, probes.replicas),
    # Nothing stands between a caller and these, so it is enough that they can be installed.
    *conditionals.DIRECT_SHIMS,
    *slice_arithmetic.SHIMS,
    *lookups.SHIMS,
)
_RULES = tuple(sorted({shim.rule for shim in _OF_LAWS if shim.rule}))

SHIMS: tuple[Shim, ...] = (
    *_probed([SEPARATE_TRACES], probes.nested_function, needed_by=_RULES),
    EAGER_METRICS,
    *_OF_LAWS,
)
