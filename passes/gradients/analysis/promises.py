"""What a restated formula knows about its own ops, and intervals cannot show: a shifted exp does not overflow.

The promise is a name scope, so that it survives in a file. Where it is lost, the only cost is a needless guard.
"""

from collections.abc import Sequence
from dataclasses import replace

from graphfix._ir.graph import Node
from graphfix.passes.gradients.analysis.intervals import Range

FINITE = "stays_finite"  # its ops make no infinity or NaN of their own
NONZERO = "stays_nonzero"  # nor a zero


def is_promised(node: Node) -> bool:
    return FINITE in node.name or NONZERO in node.name


def promised(node: Node, found: Range, operands: Sequence[Range]) -> Range:
    if not is_promised(node) or any(part.spoilt for part in operands):
        return found
    return replace(found, inf=False, nan=False, nonzero=found.nonzero or NONZERO in node.name)
