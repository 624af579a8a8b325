"""The same as `python tools/benchmark.py nonfinite`."""

from benchmarks.nonfinite import main

main()
