"""Judges a range of random programs, and prints a line for each harm: python -m tests.judge --count 200"""

import argparse
import gc
import logging
import os
import signal
import sys
import time
from collections import Counter, defaultdict

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")
os.environ.setdefault("TF_NUM_INTRAOP_THREADS", "1")

import tensorflow as tf

from .programs import FAMILIES, Program, family_of
from .trial import seeds, trial


class Stuck(BaseException):
    """Not an `Exception`, which graphfix would take for a crash of one rule."""


def _give_up(*_):
    raise Stuck


def _arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("seeds", nargs="*", type=int, help="run only these")
    parser.add_argument("--first", type=int, default=int(os.environ.get("GRAPHFIX_SEED") or 0))
    parser.add_argument("--count", type=int, default=int(os.environ.get("GRAPHFIX_LONG") or 100))
    parser.add_argument("--family", choices=FAMILIES, default=os.environ.get("GRAPHFIX_FAMILY") or None)
    parser.add_argument("--patience", type=float, default=30, help="CPU seconds after which a program is reported")
    return parser.parse_args()


def _judged(program, patience):
    signal.setitimer(signal.ITIMER_PROF, patience)
    try:
        return trial(program)
    except Stuck:
        return Counter(), f"{program}: did not end in {patience} s"
    except Exception as error:
        return Counter(), f"{program}: stock or the judge raises {type(error).__name__}: {str(error)[:200]!r}"
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)


def main():
    arguments, totals = _arguments(), defaultdict(Counter)
    logging.disable(logging.WARNING)
    tf.debugging.disable_traceback_filtering()  # it slows the making of every op
    signal.signal(signal.SIGPROF, _give_up)
    gc.freeze()
    gc.set_threshold(100_000)
    for seed in arguments.seeds or seeds(arguments.first, arguments.count, arguments.family):
        start = time.process_time()
        counts, harm = _judged(Program.draw(seed), arguments.patience)
        if harm:
            print(harm, flush=True)
        counts.update({"programs": 1, "programs harmed": int(bool(harm)), "CPU seconds": time.process_time() - start})
        totals[family_of(seed)] += counts
    totals["all"] = sum(totals.values(), Counter())
    for family, counts in totals.items():
        print(f"{family}: " + ", ".join(f"{name} {counts[name]:.0f}" for name in sorted(counts)))
    return int(totals["all"]["programs harmed"] > 0)


if __name__ == "__main__":
    sys.exit(main())
