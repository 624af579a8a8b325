"""Which ops may wait for input or run the user's Python. No lock may be held around those."""

import functools
import re
import weakref
from typing import Any

import tensorflow as tf

from graphfix._analysis.effects import PY_FUNCS
from graphfix._ir.ops import op_def
from graphfix._ir.paths import walk

# The ops with state that finish by themselves. A call, a conditional or a loop waits only if an op inside it does.
_NEVER_WAITS = re.compile(
    r"Resource.*|.*Variable(Op|Shape)|Var(Handle|IsInitialized)Op|Rng.*|Stateful.*|.*Random.*|.*Normal|Multinomial"
    r"|.*CandidateSampler|LookupTable.*|TensorArray.*|Collective.*|Nccl.*|Cudnn.*|Xla.*|.*Summary"
    r"|_Arg|If|Case|While|Assert|CheckNumerics(V2)?|Print(V2)?|Timestamp|Empty|Graphfix.*"
)

_known: weakref.WeakKeyDictionary[Any, bool] = weakref.WeakKeyDictionary()


@functools.cache
def op_may_wait(op: str) -> bool:
    """An unknown op with state may."""
    definition = op_def(op)
    return op in PY_FUNCS or (definition is not None and definition.is_stateful and not _NEVER_WAITS.fullmatch(op))


@functools.cache
def eager_op_may_wait(op: str) -> bool:
    """Run by itself, an op does not show the functions or the pipeline that it runs."""
    definition: Any = op_def(op)
    takes_dataset = any(argument.type == tf.variant.as_datatype_enum for argument in definition.input_arg)
    return op_may_wait(op) or takes_dataset or any("func" in attr.type for attr in definition.attr)


def function_may_wait(function: Any) -> bool:
    """For an AtomicFunction, with all that it calls."""
    if function not in _known:
        reached = walk([function], lambda caller: caller.children)
        _known[function] = any(op_may_wait(node.op) for each in reached for node in each.cached_definition.node_def)
    return _known[function]
