"""Keeps the value of a penalty from one step to the next, for tables that the native kernels update in one pass."""

from collections.abc import Collection, Sequence

import numpy as np
import tensorflow as tf

from graphfix._runtime.watch import Watch
from graphfix._tf.eager import eagerly
from graphfix.passes.sparse.kernels import ops
from graphfix.passes.sparse.kernels.assembler import Bytecode
from graphfix.passes.sparse.runtime.store import Table


class Penalties(Watch):
    """Each pass sums the penalties of the new rows, so that the next step's loss need not read the tables again.

    No row is ever behind. Anything from outside may have written one, so the sums are then made anew before a step.
    """

    def __init__(
        self, variables: Sequence[Table], penalties: Sequence[tuple[Table, Bytecode]], identity: object
    ) -> None:
        super().__init__([variable.handle for variable in variables], identity)
        self._penalties, self._are_known = penalties, False
        self.sums = Table.new("penalties", np.zeros(len(penalties)), variables[0].handle.device)

    @property
    def state(self) -> list[Table]:
        return [self.sums]

    def make_plain(self, handles: Collection[int] | None = None) -> None:
        self._are_known = False

    def before_call(self, steps: int | None) -> None:
        if not self._are_known:
            work = [ops.Work([variable.handle], update=program) for variable, program in self._penalties]
            with eagerly(), tf.device(None), tf.device(self.sums.handle.device):
                self.sums.assign(tf.reshape(ops.sweep(work, self._penalties[0][0].dtype), [-1]))
            self._are_known = True
