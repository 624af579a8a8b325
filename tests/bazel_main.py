"""Runs pytest for Bazel's py_test, whose files are read-only."""

import sys

import pytest

sys.exit(pytest.main(["-p", "no:cacheprovider", *sys.argv[1:]]))
