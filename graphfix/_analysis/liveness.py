"""Values that nothing with an effect or a result needs."""

from collections.abc import Generator, Iterable

from graphfix._analysis.base import Analysis
from graphfix._ir.graph import Node, Value
from graphfix._ir.ops import is_removable
from graphfix._ir.paths import descendants, walk


class Liveness(Analysis[bool]):
    unknown = True

    def transfer(self, value: Value) -> Generator[Value, bool, bool]:
        for user in value.users:
            if not is_removable(user):
                return True
            for output in user.outputs:
                if (yield output):
                    return True
        return False

    def is_live(self, node: Node) -> bool:
        return not is_removable(node) or any(map(self, node.outputs))

    def users(self, value: Value) -> list[Node]:
        return [user for user in value.users if self.is_live(user)]

    def let_go(self, values: Iterable[Value]) -> None:
        """Have the next sweep take out the dead nodes that would keep these values computed."""

        def dead_users(values: Iterable[Value]) -> list[Node]:
            return [user for value in values for user in value.users if not self.is_live(user)]

        self.facts.module.loosened.update(dict.fromkeys(walk(dead_users(values), lambda n: dead_users(n.outputs))))


def reaches_a_result(*values: Value) -> bool:
    """Whether a result of the graph is computed from the values, so that a tape may yet differentiate them."""
    return any(value.node.graph.sink in value.users for value in descendants(values))
