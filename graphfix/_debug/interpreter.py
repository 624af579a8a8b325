"""Runs a graph op by op, on copies of its variables, and keeps the history of whatever is not finite."""

import itertools
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import tensorflow as tf

from graphfix._analysis.effects import PY_FUNCS, is_collective, is_variable_write
from graphfix._debug.blame import LAST, Event, Seen, arrive, observe
from graphfix._debug.call import Call, Input, named_results
from graphfix._debug.kernels import Kernel, kernel
from graphfix._errors import GraphfixError
from graphfix._ir.calls import bodies, is_compiled, must_compile
from graphfix._ir.graph import ARG, Graph, Node, Value
from graphfix._ir.ops import CALLS, IDENTITIES, IFS, VARIABLE_READS, WHILES, is_pure
from graphfix._ir.paths import upstream

_PASS_ON = IDENTITIES | {"IdentityN", "CheckNumerics", "CheckNumericsV2"}
_SILENCED = ("Assert", "PrintV2", "Write", "FlushSummaryWriter", "Save", "NoOp")


@dataclass(eq=False)
class Variable:
    item: Input
    contents: Seen
    written: bool = False


@dataclass(eq=False)
class _Stage:
    """A dataset that is part of a loop, as AutoGraph writes `for batch in dataset`. It runs when it is reduced."""

    node: Node
    inputs: Sequence["Held"]


Held = Seen | Variable | _Stage | None  # None: what an op that could not run would have given


def faulty_ends(call: Call, spare_python: bool = False) -> list[tuple[str, Seen]]:
    """Each result and written variable that holds a fault. With `spare_python`, no py_func is shown a fault."""
    interpreter = Interpreter(spare_python)
    arguments = [_argument(item) for item in call.inputs]
    main = call.module.main
    with call.rewinding():
        results = interpreter.run(main, arguments, must_compile(main))
    ends = [(f"`{name}`", seen) for name, seen in zip(result_names(call), results) if isinstance(seen, Seen)]
    written = [held for held in arguments if isinstance(held, Variable) and held.written]
    written.sort(key=lambda variable: not variable.item.trainable)
    ends += [(f"the variable `{variable.item.name}`", variable.contents) for variable in written]
    return [(name, seen) for name, seen in (*ends, *interpreter.stops) if seen.faulty is not None]


def result_names(call: Call) -> list[str]:
    """A name for each result of the main graph."""
    named = named_results(call.concrete.structured_outputs)
    return [name for name, item in named for part in tf.nest.flatten(item, expand_composites=True) if part is not None]


def _argument(item: Input) -> Held:
    node = item.value.node
    if item.dtype is None:
        given = "a captured constant" if item.is_capture else f"the inputs, in `{item.name}`"
        return arrive(item.tensor, Event(0, node, given=given), means_infinity=item.is_capture)
    # A metric that an earlier batch spoilt must not hide this batch's own fault, so it counts as the latest event.
    time, kind = (0, "weights") if item.trainable else (LAST, "weights or other state")
    event = Event(time, node, given=f"the {kind}, in `{item.name}`")
    return Variable(item, arrive(item.read(), event, means_infinity=not item.trainable))


class Interpreter:
    """With `wide`, every float is a float64."""

    def __init__(self, spare_python: bool = False, wide: bool = False) -> None:
        self.spare_python, self.wide = spare_python, wide
        self.clock = itertools.count(1)
        self.stops: list[tuple[str, Seen]] = []  # ops that could not go on with a fault in an input
        self.plans: dict[Graph, list[Node]] = {}
        self.kernels: dict[tuple[Node, bool], Kernel] = {}

    def run(self, graph: Graph, arguments: Sequence[Held], xla: bool) -> list[Held]:
        if graph not in self.plans:
            needed = upstream([graph.sink])
            self.plans[graph] = [node for node in graph.ordered() if node in needed and node.op != ARG]
        values: dict[Value, Held] = dict(zip((node.output for node in graph.args), arguments))
        reads: Counter[Value] = Counter()
        for node in self.plans[graph]:
            values.update(zip(node.outputs, self.step(node, [values[value] for value in node.inputs], xla)))
            for value in node.inputs:
                reads[value] += 1
                if reads[value] == len(value.uses):
                    del values[value]
        return [values[value] for value in graph.results]

    def step(self, node: Node, inputs: list[Held], xla: bool) -> Sequence[Held]:
        if None in inputs:
            return [None] * len(node.outputs)
        if node.op in _PASS_ON:
            return inputs
        if not node.outputs and node.op.startswith(_SILENCED):
            return []
        if is_collective(node):
            raise GraphfixError(f"explain runs one op at a time, so it cannot run {node.op}. Explain one replica.")
        if _is_stage(node):
            return [_Stage(node, inputs)]
        if node.op == "ReduceDataset":
            state = inputs[1 : 1 + len(node.outputs)]
            return deque(itertools.chain([state], self._scan(node, inputs)), maxlen=1)[0]
        if not (called := node.graph.module.callees(node) if node.op in CALLS else bodies(node)):
            return self.op(node, inputs, xla)
        if node.op in CALLS:
            return self.run(called[0], inputs, xla or is_compiled(node))
        if node.op in WHILES:
            while (more := self.run(called[0], inputs, xla)[0]) and _contents(more).tensor and None not in inputs:
                inputs = self.run(called[1], inputs, xla)
            return inputs
        choice = _contents(inputs[0]).tensor
        index = int(not choice) if node.op in IFS else int(choice)
        return self.run(called[index if 0 <= index < len(called) else -1], inputs[1:], xla)

    def _scan(self, node: Node, inputs: Sequence[Held]) -> Iterator[Sequence[Held]]:
        """All that the node's function returns for each element of its dataset. The first results are its state."""
        (function,), size = node.graph.module.callees(node), len(node.attr("Tstate", []))
        state, captured = inputs[1 : 1 + size], inputs[1 + size :]
        for element in self._elements(inputs[0], function.args[size : len(function.args) - len(captured)]):
            results = self.run(function, [*state, *element, *captured], xla=False)
            if node.op == "TakeWhileDataset" and not (results[0] and _contents(results[0]).tensor):
                return
            yield element if node.op == "TakeWhileDataset" else results
            state = results[:size]

    def _elements(self, dataset: Held, parts: Sequence[Node]) -> Iterator[Sequence[Held]]:
        if isinstance(dataset, _Stage):
            size = len(dataset.node.attr("Tstate", []))
            yield from (results[size:] for results in self._scan(dataset.node, dataset.inputs))
            return
        spec = tuple(tf.TensorSpec(part.output.shape, part.output.dtype) for part in parts)
        for element in tf.data.experimental.from_variant(_contents(dataset).tensor, spec):
            events = (Event(next(self.clock), part, given="the inputs, in a batch of the dataset") for part in parts)
            yield [arrive(tensor, event, means_infinity=False) for tensor, event in zip(element, events)]

    def op(self, node: Node, inputs: list[Held], xla: bool) -> Sequence[Held]:
        variables = {index: held for index, held in enumerate(inputs) if isinstance(held, Variable)}
        seen = [_contents(held) for held in inputs]
        faulty = next((item for item in seen if item.faulty is not None), None)
        if node.op in PY_FUNCS and not any(value.uses for value in node.outputs):
            return []  # it is there only for its side effects
        if node.op in PY_FUNCS and faulty and self.spare_python:
            return self._stop(node, "a py_func", faulty)
        if (node, xla) not in self.kernels:
            self.kernels[node, xla] = kernel(node, list(variables), xla, self.wide)
        run = self.kernels[node, xla]
        try:
            outputs = run([item.tensor for item in seen])
        except Exception:
            if faulty is None:
                raise
            return self._stop(node, f"{node.op}, which fails on it", faulty)
        results = self.observe(node, seen, run, outputs)
        for variable, contents in zip(variables.values(), results[len(node.outputs) :]):
            variable.contents = contents
            variable.written |= node.op != "VarIsInitializedOp"
        return results

    def observe(self, node: Node, inputs: Sequence[Seen], run: Kernel, outputs: Sequence[tf.Tensor]) -> list[Seen]:
        repeatable = (is_pure(node) and node.op not in PY_FUNCS) or node.op in VARIABLE_READS or is_variable_write(node)
        is_batch = node.op.startswith("IteratorGetNext") or (node.op == "OptionalGetValue" and not inputs[0].parts)
        given = "the inputs, in the iterator's batch" if is_batch else ""
        event = Event(next(self.clock), node, inputs, run if repeatable else None, given)
        return observe(event, outputs)

    def _stop(self, node: Node, name: str, faulty: Seen) -> Sequence[Held]:
        self.stops.append((name, faulty))
        return [None] * len(node.outputs)


def _is_stage(node: Node) -> bool:
    if node.op not in ("ScanDataset", "TakeWhileDataset"):
        return False
    return all(user.op == "ReduceDataset" or _is_stage(user) for user in node.output.users)


def _contents(held: Held) -> Seen:
    assert isinstance(held, Seen | Variable)
    return held.contents if isinstance(held, Variable) else held
