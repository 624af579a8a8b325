"""The repairs, in the order in which they run."""

from graphfix._rules import Rule
from graphfix.passes.host_trip import host_trip
from graphfix.passes.lazy_update import lazy_update
from graphfix.passes.missing_kernel import missing_kernel

RULES: tuple[Rule, ...] = (
    # Conditionals

    # Gradients

    # Sparse gradients and updates

    # Kernels and placement
    missing_kernel,
    lazy_update,
    host_trip,

    # Guards and warnings
)  # fmt: skip
