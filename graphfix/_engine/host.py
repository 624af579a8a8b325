"""What a law can ask of graphfix where graphfix itself calls the graph, eagerly and under no tape."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from graphfix._ir.graph import Module


class WrappedCall(Protocol):
    @property
    def is_outdated(self) -> bool:
        """Whether the rules would now choose a faster graph, from how the step has been used."""

    def accepts(self, arguments: Sequence[Any]) -> bool:
        """If not, a graph that was rewritten with no host runs instead."""

    def __call__(self, arguments: Sequence[Any]) -> Any: ...


class Wrapper(Protocol):
    """Stands around each call of a graph that keeps state of its own."""

    def finish(self, module: Module) -> None:
        """A last edit, once all rules have run. If it raises Decline, they run again with that as the `obstacle`."""

    def wrap(self, function: Any) -> WrappedCall | None:
        """None if this graph turned out to keep no state."""


@dataclass(eq=False)
class Host:
    relied_on: bool = False  # a rule has made the graph unfit for any other caller
    wrapper: Wrapper | None = None
    before_first_call: list[Callable[[], None]] = field(default_factory=list)
    obstacle: tuple[str, str] | None = None  # why the graph can keep no state, with advice
