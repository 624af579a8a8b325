"""Checks each conditional on a tensor against NumPy, with none of the code that repaired it.

The step is traced with extra shims around the repairing ones. Once a conditional has been repaired, they trace its
branches again by themselves, and hand the predicate, the branches' values and the repaired result to NumPy.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from graphfix._debug.differences import at, beyond_rounding
from graphfix._debug.findings import FIND_THE_RULE, Findings
from graphfix._log.remarks import Remark, counted
from graphfix._source import Line, describe
from graphfix._tracing.shims import Shim, current_line

Original = Callable[..., Any]
Branch = Callable[[], Any]

_SHAPE = "its shape"


class ConditionalWatch:
    """Hands each conditional on a tensor to `check`, once it has been repaired."""

    def __init__(self) -> None:
        self._is_muted = False

    def shims(self) -> tuple[Shim, ...]:
        """To go after the step's own, so that these are called first."""
        operators = "tensorflow.python.autograph.operators"
        return (
            Shim("tensorflow.python.ops.cond_v2", "cond_v2", self._cond),
            Shim("tensorflow.python.ops.cond_v2", "indexed_case", self._switch_case),
            Shim(f"{operators}.conditional_expressions", "_tf_if_exp", self._cond),
            Shim(f"{operators}.control_flow", "_tf_if_stmt", self._if_statement),
        )

    def _cond(self, original: Original, pred: Any, true_fn: Branch, false_fn: Branch, *args: Any, **kwargs: Any) -> Any:
        repair = functools.partial(original, pred, true_fn, false_fn, *args, **kwargs)
        return self._watch(pred, repair, [true_fn, false_fn], is_index=False)

    def _switch_case(self, original: Original, branch_index: Any, branch_fns: Any, *args: Any, **kwargs: Any) -> Any:
        repair = functools.partial(original, branch_index, branch_fns, *args, **kwargs)
        return self._watch(branch_index, repair, branch_fns, is_index=True)

    def _if_statement(self, original: Original, cond: Any, body: Branch, orelse: Branch, *state: Any) -> None:
        get_state, set_state, _, outputs = state
        start, final = get_state(), []

        def repair() -> Any:
            original(cond, body, orelse, *state)
            final.extend(get_state())
            return final[:outputs]

        def run(branch: Branch) -> Any:
            set_state(start)
            branch()
            return list(get_state()[:outputs])

        self._watch(cond, repair, [functools.partial(run, body), functools.partial(run, orelse)], is_index=False)
        set_state(tuple(final))

    def _watch(self, selector: Any, repair: Branch, branches: Sequence[Branch], is_index: bool) -> Any:
        """A nested conditional is checked when its branch is traced by itself, and muted in the other traces."""
        if self._is_muted or tf.TensorShape(getattr(selector, "shape", ())).num_elements() == 1:
            return repair()
        line, result = current_line(), self._muted(repair)
        self.check(line, selector, result, branches, is_index)
        return result

    def check(self, line: Line | None, selector: Any, result: Any, branches: Sequence[Branch], is_index: bool) -> None:
        raise NotImplementedError

    def _muted(self, trace: Branch) -> Any:
        self._is_muted = True
        try:
            return trace()
        finally:
            self._is_muted = False


class ConditionalCheck(ConditionalWatch):
    def __init__(self) -> None:
        super().__init__()
        self._agreed: set[Line | None] = set()
        self._reasons: dict[Line | None, str] = {}
        self._wrong: dict[Line | None, str] = {}

    @property
    def agreed(self) -> set[Line | None]:
        return self._agreed - self._wrong.keys()

    def findings(self, repaired: set[Line | None], failure: str = "") -> Findings:
        """`repaired` are the lines at which the log has a repaired conditional."""
        found = Findings()
        for line, problem in self._wrong.items():
            message = f"This conditional differs from NumPy's meaning: {problem}."
            found.wrong.append(Remark("verify", "warning", message, FIND_THE_RULE, *(line or (None, None))))
        for line in sorted((repaired | self._reasons.keys()) - self._agreed - self._wrong.keys(), key=str):
            reason = self._reasons.get(line) or failure or "it did not run, or was traced before graphfix saw it"
            found.unchecked.append(f"the conditional {describe(line)}: {reason}")
        if agreed := self.agreed:
            found.confirmed.append(f"{counted(len(agreed), 'conditional')}, against NumPy's meaning")
        return found

    def check(self, line: Line | None, selector: Any, result: Any, branches: Sequence[Branch], is_index: bool) -> None:
        values = [leaves(branch(), result) for branch in branches]
        again = [leaves(self._muted(branch), result) for branch in branches]  # these differ if a branch is random
        for got, *given in zip(tf.nest.flatten(result), *values, *again):
            tensors = {i: tensor for i, item in enumerate(given) if (tensor := as_tensor(item)) is not None}
            if (got := as_tensor(got)) is not None:
                compare = functools.partial(self._compare, line, is_index, len(branches), list(tensors))
                tf.numpy_function(compare, [selector, got, *tensors.values()], tf.bool)

    def _compare(
        self, line: Line | None, is_index: bool, count: int, keys: list[int], selector: Any, got: Any, *arrays: Any
    ) -> bool:
        selector, got, given = np.asarray(selector), np.asarray(got), dict(zip(keys, map(np.asarray, arrays)))
        values = {branch: value for branch, value in given.items() if branch < count}
        if selector.size == 1:
            self._reasons[line] = "its predicate has one element in this batch"
        elif any(beyond_rounding(given[count + branch], value).any() for branch, value in values.items()):
            self._reasons[line] = "a branch draws random numbers"
        else:
            problems = [way.problem(values) for way in Selection.readings(selector, is_index, count, got)]
            if all(problems):
                self._wrong[line] = min(problems, key=lambda problem: problem.startswith(_SHAPE))
            else:
                self._agreed.add(line)
        return True


@dataclass
class Selection:
    """One way to read a predicate: as the leading axes of the result, or as the trailing ones."""

    choice: np.ndarray  # the branch that each element takes
    result: np.ndarray
    leading: bool

    @classmethod
    def readings(cls, selector: Any, is_index: bool, branches: int, result: np.ndarray) -> list["Selection"]:
        x, last = np.asarray(selector), branches - 1
        choice = np.where((x < 0) | (x > last), last, x) if is_index else np.asarray(x == 0)
        return [cls(choice, result, leading) for leading in (True, False)]

    def lined_up(self, array: np.ndarray) -> np.ndarray:
        follows = self.leading and array.shape == self.choice.shape
        return array.reshape(array.shape + (1,) * (self.result.ndim - array.ndim)) if follows else array

    def problem(self, values: dict[int, np.ndarray]) -> str:
        """How the result differs from the selected values. Nothing if it does not.

        A branch may give no value, as before a later `return`. Any result will do for the elements that take it.
        """
        try:
            got, taken, *branches = np.broadcast_arrays(
                self.result, *map(self.lined_up, (self.choice, *values.values()))
            )
        except ValueError:
            return f"{_SHAPE} {list(self.result.shape)} does not fit its predicate and branches"
        want = got
        for branch, value in zip(values, branches):
            want = np.where(taken == branch, value.astype(got.dtype), want)
        if not (differs := beyond_rounding(got, want)).any():
            return ""
        index, place = at(int(np.argmax(differs)), got.shape)
        return f"{place}it is {got[index]}, not {want[index]}"


def leaves(value: Any, like: Any) -> list[Any]:
    """A branch's values, in the order of the result's. Where the branch left a variable unset, None for each part."""
    if not (isinstance(like, list) and isinstance(value, list | tuple) and len(like) == len(value)):
        like, value = [like], [value]
    pairs = ((tf.nest.flatten(own), len(tf.nest.flatten(other))) for own, other in zip(value, like))
    return [leaf for found, count in pairs for leaf in (found if len(found) == count else [None] * count)]


def as_tensor(item: Any, through: Callable[[tf.Tensor], tf.Tensor] = tf.stop_gradient) -> tf.Tensor | None:
    try:
        return through(tf.convert_to_tensor(item))
    except (TypeError, ValueError):
        return None
