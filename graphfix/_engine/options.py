"""What the user asked for, checked once."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from graphfix._errors import GraphfixError

SPARSE_MODES = ("exact", "lazy", "immediate")
TARGETS = ("auto", "cpu", "gpu", "xla")

_CHOICES = {"sparse": SPARSE_MODES, "on_nonfinite": ("allow", "skip", "raise"), "target": TARGETS}


@dataclass(frozen=True)
class Options:
    sparse: str = "exact"
    on_nonfinite: str = "allow"
    disable: frozenset[str] = frozenset()
    target: str = "auto"  # where the graph will run; "auto" goes by the graph and, unless offline, by this machine
    one_recipe: bool = False  # an optimized function that the step calls is traced as an ordinary part of the step
    offline: bool = False  # the graph came from a file: no shim saw its source, and no Python will run beside it
    traced_with_shims: bool = True
    merge_rows: bool = False  # offline: sum repeated rows before nonlinear work on them, instead of warning
    may_compile: bool = True  # graphfix may hand work on rows to XLA; not after an explicit jit_compile=False
    host: Any = field(default=None, compare=False)  # a runtime Host, if graphfix itself will call the graph eagerly

    def __post_init__(self) -> None:
        for name, choices in _CHOICES.items():
            if getattr(self, name) not in choices:
                raise GraphfixError(f"{name} must be one of {', '.join(choices)}, not {getattr(self, name)!r}.")


def disabled_names(disable: str | Iterable[str], known: Iterable[str]) -> frozenset[str]:
    names = frozenset([disable] if isinstance(disable, str) else disable)
    known = sorted(set(known))
    if unknown := sorted(map(repr, names.difference(known))):
        raise GraphfixError(f"Cannot disable {', '.join(unknown)}: no such rule. The rules are: {', '.join(known)}.")
    return names
