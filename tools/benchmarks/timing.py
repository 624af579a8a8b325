"""Times several steps in turn within one run, so that the machine's drift falls on all of them alike."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Timing:
    rounds: list[np.ndarray]  # the seconds of each call, for each round

    @property
    def median(self) -> float:
        return float(np.median(np.concatenate(self.rounds)))

    @property
    def mean(self) -> float:
        return float(np.mean(np.concatenate(self.rounds)))

    def over(self, other: "Timing") -> str:
        """The median over the rounds of the ratio of their medians, with its quartiles."""
        ratios = [np.median(mine) / np.median(theirs) for mine, theirs in zip(self.rounds, other.rounds)]
        return "{:.2f} ({:.2f} to {:.2f})".format(*np.quantile(ratios, [0.5, 0.25, 0.75]))


def interleaved(
    steps: Mapping[str, Callable[[], object]], rounds: int = 21, seconds: float = 0.08, warm_up: int = 3
) -> dict[str, Timing]:
    """Each round calls each step for about `seconds`, and at least twice. A step must wait for its own result."""
    for step in steps.values():
        for _ in range(warm_up):
            step()
    timings = {name: Timing([]) for name in steps}
    for _ in range(rounds):
        for name, step in steps.items():
            marks = [time.perf_counter()]
            while len(marks) < 3 or marks[-1] - marks[0] < seconds:
                step()
                marks.append(time.perf_counter())
            timings[name].rounds.append(np.diff(marks))
    return timings
