"""What the user asked for, checked once, and the circumstances of one rewrite."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, TypeVar

from graphfix._errors import GraphfixError

if TYPE_CHECKING:  # the command line reads this module, and must answer without importing TensorFlow
    from graphfix._engine.host import Host

TARGETS = ("auto", "cpu", "gpu", "xla")

OfLaw = TypeVar("OfLaw")


@dataclass(frozen=True)
class Options:
    on_nonfinite: str = "allow"
    disable: frozenset[str] = frozenset()
    target: str = "auto"  # where the graph will run; "auto" goes by the graph and, unless offline, by this machine
    one_pipeline: bool = False  # an optimized function that the step calls is traced as an ordinary part of the step
    offline: bool = False  # the graph came from a file: no shim saw its source, and no Python will run beside it
    traced_with_shims: bool = True
    may_compile: bool = True  # graphfix may hand work to XLA; not after an explicit jit_compile=False
    may_keep_state: bool = True  # beside the user's variables; not if a shim failed, as some use might go unseen
    of_laws: tuple[object, ...] = ()  # each law's own options, as a frozen dataclass of the law's own
    host: "Host | None" = field(default=None, compare=False)

    def __post_init__(self) -> None:
        check_choice("on_nonfinite", self.on_nonfinite, ("allow", "skip", "raise"))
        check_choice("target", self.target, TARGETS)

    def of(self, kind: type[OfLaw]) -> OfLaw:
        """A law's own options, or their defaults."""
        return next((own for own in self.of_laws if isinstance(own, kind)), None) or kind()

    def rely_on_host(self) -> None:
        """Note that the graph is now fit only for graphfix's own eager calls."""
        assert self.host is not None
        self.host.relied_on = True

    def having(self, own: object) -> "Options":
        return replace(self, of_laws=(*(other for other in self.of_laws if type(other) is not type(own)), own))


def check_choice(name: str, value: str, choices: Sequence[str]) -> None:
    if value not in choices:
        raise GraphfixError(f"{name} must be one of {', '.join(choices)}, not {value!r}.")


def disabled_names(disable: str | Iterable[str], known: Iterable[str]) -> frozenset[str]:
    names = frozenset([disable] if isinstance(disable, str) else disable)
    known = sorted(set(known))
    if unknown := sorted(map(repr, names.difference(known))):
        raise GraphfixError(f"Cannot disable {', '.join(unknown)}: no such rule. The rules are: {', '.join(known)}.")
    return names
