"""What a restated formula knows about its own ops, and intervals cannot show: a shifted exp does not overflow.

A promise is a name scope, so that it survives in a file, and `replay` hands it on to a copy of the op. Where it is
lost, the only cost is a needless guard.
"""

from collections.abc import Sequence
from dataclasses import replace

from graphfix._ir.edit import LASTING
from graphfix._ir.graph import Node
from graphfix.passes.gradients.ranges.intervals import Range

FINITE = f"{LASTING}finite"  # its ops make no infinity or NaN of their own
NONZERO = f"{LASTING}nonzero"  # nor a zero
OFF_ZERO = f"{LASTING}offzero"  # its ops make no zero, though they may make an infinity or a NaN
RESTATED = f"{LASTING}restated"  # a finished repair, which no rule restates again
KEPT = f"{LASTING}kept"  # the user's formula beside its series: no longer 0 / 0, but it may still overflow
CHOSEN = f"{LASTING}chosen"  # a select or a gate that joins a formula to its fallback, and needs no help


def is_promised(node: Node) -> bool:
    return FINITE in node.name or NONZERO in node.name


def is_restated(node: Node) -> bool:
    return RESTATED in node.name


def promised(node: Node, found: Range, operands: Sequence[Range]) -> Range:
    is_forward = "_grad/" not in node.name  # a gradient op inherits the scope, and may well be 0
    if OFF_ZERO in node.name and is_forward:
        found = replace(found, nonzero=True)
    if not is_promised(node) or any(part.nonfinite for part in operands):
        return found
    return replace(found, inf=False, nan=False, nonzero=found.nonzero or (NONZERO in node.name and is_forward))
