"""Where a value comes from, across calls, conditionals and loops, and from a backward function to its forward one."""

from collections.abc import Generator

from graphfix._analysis.base import Analysis, Facts
from graphfix._ir.calls import bodies, is_loop_invariant, operands
from graphfix._ir.graph import ARG, SINK, Node, Value
from graphfix._ir.ops import CASES, IDENTITIES, IFS, WHILES
from graphfix._ir.paths import walk

_PASS_ON = IDENTITIES | {"EnsureShape", "CheckNumerics", "Switch", "RefSwitch", "Enter", "Exit", "NextIteration"}
_STACK_OPS = ("TensorListPushBack", "TensorListPopBack")
_NEW_CONTAINERS = ("OptionalFromValue", "OptionalNone", "EmptyTensorList")
_SMALL_CONSTANT_BYTES = 4096  # a backward function holds its own copy of a constant


def sources(facts: Facts, value: Value) -> list[Value]:
    """The values that this value may be a copy of. Empty if it is computed here or comes from outside."""
    node = value.node
    if node.op in _PASS_ON:
        return node.inputs[:1]
    if node.op == "IdentityN":
        return [node.inputs[value.index]]
    if node.op == "Merge":
        return node.inputs if value.index == 0 else []
    if node.op == ARG:
        graph, sites = node.graph, facts.sites.of(node.graph)
        if graph.name in facts.module.exported or not all(graph in bodies(site) for site in sites):
            return []
        return [source for site in sites for source in _entering(site, graph.args.index(node))]
    if node.op == "OptionalGetValue":
        return _contents(facts, node.inputs[0], value.index)
    if node.op == "TensorListPopBack" and value.index == 1:
        return _contents(facts, node.inputs[0], 0)
    if called := bodies(node):
        if node.op in WHILES:
            return _entering(node, value.index)
        results = [body.results[value.index] for body in called if value.index < len(body.results)]
        return [result for result in results if result.op != "FakeParam"]
    return []


def receivers(facts: Facts, user: Node, index: int) -> list[Value]:
    """The values that an op's input goes on to: its outputs, or the input's copies in other functions."""
    if user.op == SINK:
        sites = [site for site in facts.sites.of(user.graph) if index < len(site.outputs)]
        again = [user.graph.args[index].output for site in sites if site.op in WHILES]
        return [site.outputs[index] for site in sites] + again
    if called := bodies(user):
        position = index - len(user.inputs) + len(operands(user))
        return [body.args[position].output for body in called if position >= 0]
    return user.outputs[index : index + 1] if user.op == "IdentityN" else user.outputs


def _entering(site: Node, index: int) -> list[Value]:
    passed = [operands(site)[index]]
    if site.op in WHILES and not is_loop_invariant(site, index):
        passed.append(bodies(site)[1].results[index])
    return passed


def _contents(facts: Facts, container: Value, index: int) -> list[Value]:
    """What was put into the optional or the stack in which a forward function keeps values for its gradient."""
    graph = container.node.graph
    site = facts.sites.only(graph)
    branch = bodies(site).index(graph) if site is not None and site.op in IFS | CASES else None

    def earlier(value: Value) -> list[Value]:
        if value.op in _STACK_OPS and value.index == 0:
            return value.node.inputs[:1]
        found = sources(facts, value)
        if value.op in IFS | CASES and branch is not None and len(found) > branch:
            return [found[branch]]  # the branches share their slots, and each is read by its own gradient
        return found

    history = list(walk([container], earlier))
    if not all(earlier(value) or value.op in _NEW_CONTAINERS for value in history):
        return []
    stores = {"OptionalFromValue": index, "TensorListPushBack": 1}
    return [value.node.inputs[stores[value.op]] for value in history if value.op in stores]


class Origins(Analysis[Value | None]):
    """The one place in the module's text where a value is computed. Two calls of a function share their origins."""

    unknown = None

    def __init__(self, facts: Facts) -> None:
        super().__init__(facts)
        self._constants: dict[bytes, Value] = {}

    def transfer(self, value: Value) -> Generator[Value, Value | None, Value | None]:
        if value.op == "Const" and value.node.attrs["value"].ByteSize() <= _SMALL_CONSTANT_BYTES:
            return self._constants.setdefault(value.node.attrs["value"].SerializeToString(), value)
        found = set()
        for source in sources(self.facts, value):
            found.add((yield source))
        return (found.pop() or value) if len(found) == 1 else value

    def of(self, value: Value) -> Value:
        return self(value) or value
