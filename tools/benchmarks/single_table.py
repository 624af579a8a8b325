"""Exact Adam under graphfix beside its peers, on a GPU if TensorFlow finds one.

python tools/benchmark.py [headline] [accuracy] [memory] [sizes] [--plot FILE]

With no section named, all run. PyTorch and the plot need `pip install ".[benchmark]"`.
"""

import argparse
import ctypes
import dataclasses
import gc
import importlib.util
import multiprocessing
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import tensorflow as tf

import graphfix
from benchmarks.headline import CONTENDERS, Run, Workload, with_keras
from benchmarks.references import CONTROLS, dense_adam
from benchmarks.timing import Timing, interleaved

HEADLINE = Workload()
UNCLIPPED = dataclasses.replace(HEADLINE, clipnorm=None)
TORCH = "PyTorch SparseAdam"
NAMES = [name for name in CONTENDERS if name != TORCH or importlib.util.find_spec("torch")]
SIZES = [10**power for power in range(3, 8)]
BATCHES = 200
LONGEST_SPAN = 1024  # of the headline's history: a run this long includes a periodic flush


def race(workload: Workload, names: list[str], rounds: int = 21) -> dict[str, Timing]:
    runs = {name: CONTENDERS[name](workload, BATCHES) for name in names}
    for name, run in runs.items():
        for _ in range(BATCHES if name.startswith("graphfix") else 0):  # meets every size that it compiles for
            run.step()
    timings = interleaved({name: run.step for name, run in runs.items()}, rounds)
    del runs
    gc.collect()
    return timings


def seconds(action: Callable[[], object]) -> float:
    began = time.perf_counter()
    action()
    return time.perf_counter() - began


def headline(_: argparse.Namespace) -> None:
    timings = race(HEADLINE, [name for name in NAMES if name != TORCH])
    print(f"{'':20}{'median ms':>10}{'mean ms':>10}   time over graphfix's (quartiles)")
    for name, timing in timings.items():
        print(f"{name:20}{timing.median * 1e3:10.2f}{timing.mean * 1e3:10.2f}   {timing.over(timings['graphfix'])}")
    print("tf.function over graphfix, both under XLA:", timings["tf.function, XLA"].over(timings["graphfix, XLA"]))
    print("graphfix over the floor:", timings["graphfix"].over(timings["floor"]))
    if TORCH in NAMES:
        unclipped = race(UNCLIPPED, [TORCH, "graphfix"])
        print(f"{TORCH} over graphfix, without clipping:", unclipped[TORCH].over(unclipped["graphfix"]))

    run = CONTENDERS["graphfix"](HEADLINE, BATCHES)
    for _step in range(BATCHES):
        run.step()
    graphfix.flush()
    steps = [seconds(run.step) for _step in range(LONGEST_SPAN + 1)]
    print(f"graphfix's mean step over its median, a periodic flush included: {np.mean(steps) / np.median(steps):.2f}")
    print(f"a full flush over one tf.function step: {seconds(graphfix.flush) / timings['tf.function'].median:.2f}")


def accuracy(arguments: argparse.Namespace) -> None:
    """What is far from dense Adam stops at a tenth of the steps."""
    marks = [arguments.steps // 10, arguments.steps]
    start = HEADLINE.start()

    def tables(run: Run, stops: list[int], *others: Callable[[], np.ndarray]) -> list[list[np.ndarray]]:
        found: list[list[np.ndarray]] = []
        for step in range(1, stops[-1] + 1):
            run.step()
            found += [[np.array(read(), np.float32) for read in (run.table, *others)]] if step in stops else []
        return [list(series) for series in zip(*found)]

    def show(name: str, own: list[np.ndarray], dense: list[np.ndarray]) -> None:
        gaps = (np.abs(got - want).max(1) / np.abs(want - start).max() for got, want in zip(own, dense))
        print(f"{name:26}" + "".join(f"{x.max():12.1e}{np.count_nonzero(x > 1e-3):9,}" for x in gaps), flush=True)

    print(f"after {marks[0]} and {marks[1]} steps: the farthest weight from dense Adam over the farthest that any")
    print("moved, and the rows in which that passes a thousandth")
    workload = dataclasses.replace(HEADLINE, seed=arguments.seed)
    reference, follower = dense_adam(workload, arguments.steps)
    dense, followed = tables(reference, marks, follower)
    del reference, follower
    show("graphfix, same gradients", followed, dense)
    exact = {name: make for name, make in CONTENDERS.items() if name.startswith("graphfix")} | CONTROLS
    for name, make in exact.items():
        show(name, tables(make(workload, arguments.steps), marks)[0], dense)
    for name in NAMES:
        if name not in (*exact, TORCH, "floor"):
            show(name, tables(CONTENDERS[name](workload, arguments.steps), marks[:1])[0], dense)
    if TORCH in NAMES:
        workload = dataclasses.replace(workload, clipnorm=None)
        unclipped = with_keras(workload, arguments.steps, tf.function, densify=True)
        runs = CONTENDERS[TORCH](workload, arguments.steps), unclipped
        show(TORCH, *(tables(run, marks[:1])[0] for run in runs))


def _resident(field: str) -> int:
    lines = Path("/proc/self/status").read_text().splitlines()
    return 1024 * next(int(line.split()[1]) for line in lines if line.startswith(field))


def _peak_bytes(name: str) -> list[int]:
    """With compiling, and once warm. A run on a smaller table first loads the libraries, which are not counted."""

    def train(run: Run) -> None:
        for _ in range(5):
            run.step()
        graphfix.flush()

    train(CONTENDERS[name](dataclasses.replace(HEADLINE, rows=70_000), 5))
    gc.collect()
    trim = ctypes.CDLL("libc.so.6").malloc_trim  # gives back what the compiler has freed
    trim(0)
    before = _resident("VmRSS")
    run = CONTENDERS[name](HEADLINE, 5)
    run.step()
    peaks = []
    for _ in range(2):
        Path("/proc/self/clear_refs").write_text("5")  # forget the peak so far
        train(run)
        peaks.append(_resident("VmHWM") - before)
        trim(0)
    return peaks


def memory(_: argparse.Namespace) -> None:
    print("peak host memory while training, over the table and its two slots: with compiling, and once warm")
    for name in NAMES if Path("/proc/self/clear_refs").exists() else ():
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            peaks = np.divide(pool.submit(_peak_bytes, name).result(), 3 * 4 * HEADLINE.rows * HEADLINE.width)
        print(f"{name:20}{peaks[0]:8.2f}{peaks[1]:8.2f}", flush=True)


def sizes(arguments: argparse.Namespace) -> None:
    """Width 32, so that ten million rows fit. At that size the contenders meet graphfix one at a time."""
    medians: dict[str, list[float]] = {name: [] for name in NAMES}
    print(f"time over graphfix's, at width 32\n{'rows':>12}" + "".join(f"{name:>27}" for name in NAMES))
    for rows in SIZES:
        workload = dataclasses.replace(HEADLINE, rows=rows, width=32)
        groups = [NAMES] if rows < 10**7 else [[name, "graphfix"] for name in NAMES if name != "graphfix"]
        ratios: dict[str, str] = {}
        for timings in (race(workload, group, rounds=11 if rows < 10**7 else 3) for group in groups):
            for name in timings.keys() - ratios.keys():
                ratios[name] = timings[name].over(timings["graphfix"])
                medians[name].append(timings[name].median)
        print(f"{rows:12,}" + "".join(f"{ratios[name]:>27}" for name in NAMES), flush=True)
    ends = {rows: CONTENDERS["graphfix"](Workload(rows, 32), BATCHES).step for rows in (10**5, 10**7)}
    growth = interleaved({str(rows): step for rows, step in ends.items()}, warm_up=BATCHES)
    print("graphfix at ten million rows over 100,000:", growth[str(10**7)].over(growth[str(10**5)]))
    if arguments.plot:
        plot(medians, arguments.plot)


def plot(medians: dict[str, list[float]], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7.5, 4.2), layout="constrained")
    axes = figure.subplots()
    for name, times in medians.items():
        ours, exact = name.startswith("graphfix"), name.startswith(("graphfix", "tf.function"))
        style = {"linewidth": 2.6 if ours else 1.3, "linestyle": "-" if exact else "--", "marker": "o"}
        axes.loglog(SIZES, np.array(times) * 1e3, label=name, markersize=4, **style)
    axes.set(xlabel="rows in the table", ylabel="median step (ms)", title="One Adam step on 4,096 ids, width 32")
    axes.legend(frameon=False, title="dashed: idle rows stand still")
    axes.grid(alpha=0.25)
    figure.savefig(path, dpi=130)


def main(epilog: str) -> None:
    sections = {section.__name__: section for section in (headline, accuracy, memory, sizes)}
    parser = argparse.ArgumentParser(
        description=__doc__, epilog=epilog, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("sections", nargs="*", help=", ".join(sections))
    parser.add_argument("--steps", type=int, default=1000, help="how long the accuracy runs are")
    parser.add_argument("--seed", type=int, default=0, help="of the accuracy runs' batches")
    parser.add_argument("--plot", type=Path, help="where to draw the sizes")
    arguments = parser.parse_args()
    if unknown := set(arguments.sections) - set(sections):
        parser.error(
            f"no section named {', '.join(sorted(unknown))}; they are {', '.join(sections)}, and there are {epilog}"
        )
    print(f"TensorFlow {tf.__version__} on {'a GPU' if tf.config.list_logical_devices('GPU') else 'the CPU'}")
    for name in arguments.sections or sections:
        print(f"\n== {name}", flush=True)
        sections[name](arguments)
