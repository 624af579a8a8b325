"""The same as `python tools/benchmark.py overheads`."""

from benchmarks.overheads import main

main()
