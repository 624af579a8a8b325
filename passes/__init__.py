"""The repairs, in the order in which they run."""

from graphfix._rules import Rule

RULES: tuple[Rule, ...] = (
    # Conditionals

    # Gradients

    # Sparse gradients and updates

    # Kernels and placement

    # Guards and warnings
)  # fmt: skip
