"""The same as `python tools/benchmark.py offline`."""

from benchmarks.offline import main

main()
