"""Run the steps that `gpu-export` wrote, on the best device that JAX finds. It needs only JAX and NumPy.

graphfix's weights are checked against the dense step's: they must be within a thousandth of the farthest move, or no
farther than three times a control, which is the dense step from weights that differ in the last bit. PyTorch's
optimizers are timed too, where it is installed.
"""

import argparse
import functools
import importlib.util
import itertools
import json
import os
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # leave memory for PyTorch

import jax
import jax.extend
import numpy as np

from benchmarks.click_data import click_batch, single_table_batch

_BATCHES = 64


class Program:
    """A compiled program, which updates the arrays of a state in place."""

    def __init__(self, folder: Path, description: dict[str, Any]) -> None:
        self._arguments, self._updates = description["arguments"], description["updates"]
        options = jax.extend.backend.get_compile_options(num_replicas=1, num_partitions=1)
        text = (folder / description["file"]).read_text(encoding="utf-8")
        self._executable = jax.extend.backend.get_backend().compile_and_load(text, jax.devices()[:1], options)

    def __call__(self, state: dict[int, Any], batch: Sequence[Any] = ()) -> None:
        results = self._executable.execute([*batch, *(state[number] for number in self._arguments)])
        for result, number in self._updates:
            state[number] = results[result]


@dataclass
class Trainer:
    """Flushes every `span` steps, as graphfix does from the host."""

    program: Program
    flushes: list[Program]
    span: int
    state: dict[int, Any]
    pending: int = 0

    def step(self, *batch: Any) -> None:
        if self.pending == self.span:
            self.flush()
        self.program(self.state, batch)
        self.pending += 1

    def flush(self) -> None:
        for part in self.flushes:
            part(self.state)
        self.pending = 0


def initial(folder: Path, case: dict[str, Any], number: int) -> Any:
    variable = case["variables"][number]
    if variable["start"] == "stored":
        with np.load(folder / f"{case['name']}.npz") as stored:
            return jax.numpy.array(stored[str(number)])
    if variable["start"] == "zeros":
        return jax.numpy.zeros(variable["shape"], variable["dtype"])
    return jax.random.uniform(jax.random.key(number), variable["shape"], variable["dtype"], -0.05, 0.05)


def seconds_each(action: Callable[[], object], wait: Callable[[], object], count: int) -> float:
    """Calls are queued without waiting, as in a training loop, and the device is waited for once at the end."""
    wait()
    began = time.perf_counter()
    for _ in range(count):
        action()
    wait()
    return (time.perf_counter() - began) / count


def mean_step(step: Callable[..., object], batches: list[Any], wait: Callable[[], object], steps: int) -> float:
    cycle = itertools.cycle(batches)
    rounds = [seconds_each(lambda: step(*next(cycle)), wait, steps) for _ in range(6)]
    return float(np.mean(rounds[1:]))  # the first round warms up


def measure(folder: Path, case: dict[str, Any], steps: int, checked_steps: int) -> dict[str, float]:
    """Seconds for each contender's step and for a flush, and how far each one's weights are from the dense step's."""
    rng, rows, fields = np.random.default_rng(0), case.get("rows"), case.get("fields", ())
    drawn = [single_table_batch(rng, rows) if rows else click_batch(rng, rows=fields) for _ in range(_BATCHES)]
    batches = jax.device_put(drawn)
    with ThreadPoolExecutor() as pool:
        compiled = list(pool.map(functools.partial(Program, folder), [*case["programs"].values(), *case["flushes"]]))
    programs, flushes = dict(zip(case["programs"], compiled)), compiled[len(case["programs"]) :]
    weights = [number for number, variable in enumerate(case["variables"]) if variable["weight"]]
    figures, trained = {}, {}
    for title, program in (programs | {"control": programs["dense"]}).items():
        state = {number: initial(folder, case, number) for number in range(len(case["variables"]))}
        if title == "control":  # how far training alone carries a difference in the last bit
            state |= {number: jax.numpy.nextafter(state[number], 1.0) for number in weights}
        trainer = Trainer(program, flushes if title == "graphfix" else [], case["span"], state)
        for batch in itertools.islice(itertools.cycle(batches), checked_steps):
            trainer.step(*batch)
        trainer.flush()
        trained[title] = [state[number].copy() for number in weights]
        wait = functools.partial(jax.block_until_ready, state)
        if title != "control":
            figures[title] = mean_step(trainer.step, batches, wait, steps)
        if trainer.flushes:
            figures["flush"] = seconds_each(trainer.flush, wait, 3)

    def farthest(others: list[Any]) -> float:
        return float(np.max([abs(dense - other).max() for dense, other in zip(trained["dense"], others)]))

    moved = farthest([initial(folder, case, number) for number in weights])
    figures |= {f"{title} distance": farthest(trained[title]) / moved for title in ("graphfix", "control", "lazy")}
    return figures | (measure_pytorch(rows, fields, drawn, steps) if importlib.util.find_spec("torch") else {})


def measure_pytorch(
    rows: int | None, fields: tuple[int, ...], drawn: list[list[np.ndarray]], steps: int
) -> dict[str, float]:
    import torch

    from benchmarks.torch_models import click_step, single_table_step

    device = "cuda" if torch.cuda.is_available() else "cpu"
    wait = torch.cuda.synchronize if device == "cuda" else lambda: None
    batches = [[torch.from_numpy(array).to(device) for array in batch] for batch in drawn]
    figures = {}
    for title, sparse in (("SparseAdam", True), ("fused Adam", False)):
        step = single_table_step(rows, sparse, device) if rows else click_step(sparse, device, fields)
        figures[title] = mean_step(step, batches, wait, min(steps, 40))
        del step
        torch.cuda.empty_cache()
    return figures


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--steps", type=int, default=1000, help="in each of the five timed rounds")
    parser.add_argument("--checked-steps", type=int, default=30, help="after which the weights are compared")
    arguments = parser.parse_args(argv)
    jax.config.update("jax_enable_x64", True)  # the history of idle steps is in float64
    print(f"JAX {jax.__version__} on {jax.devices()[0].device_kind}; times in ms", flush=True)
    far = []
    for case in json.loads((arguments.folder / "cases.json").read_text(encoding="utf-8")):
        figures = measure(arguments.folder, case, arguments.steps, arguments.checked_steps)
        cells = (f"{key} {x:.1e}" if "distance" in key else f"{key} {x * 1e3:.3f}" for key, x in figures.items())
        print(f"{case['name']}: {', '.join(cells)}", flush=True)
        if not figures["graphfix distance"] <= max(1e-3, 3 * figures["control distance"]):
            far.append(case["name"])
    if far:
        raise SystemExit(f"graphfix's weights are not those of the dense step on: {', '.join(far)}")
