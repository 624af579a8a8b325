"""Tables whose idle step changes nothing the second time, as under Ftrl or a non-negativity constraint."""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from graphfix._runtime.watch import Watch
from graphfix._tf.eager import eagerly
from graphfix.passes.sparse.runtime.store import Table


class Settling(Watch):
    """Remembers the scalars, such as the rate, under which an idle step is known to change no row.

    No row is ever behind. Anything from outside may have written one, so the step must then pass over them all again.
    """

    def __init__(self, tables: Sequence[Table], identity: Any, scalars: int) -> None:
        super().__init__([table.handle for table in tables], identity)
        self._unknown = np.full(scalars + 1, np.nan)  # never empty, and equal to nothing
        self.settled_under = Table.new("settled", self._unknown, tables[0].handle.device)

    @property
    def state(self) -> list[Table]:
        return [self.settled_under]

    def before_call(self, steps: int | None) -> None:
        pass

    def make_plain(self, handles: Collection[int] | None = None) -> None:
        if self.has_stepped or self.running:
            with eagerly():
                self.settled_under.assign(self._unknown)
            self.has_stepped = False
