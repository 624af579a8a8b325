"""Builds the native CPU kernels. All else is in pyproject.toml."""

from pathlib import Path

from setuptools import Extension, setup

SOURCES = Path("passes/sparse/kernels/c")

kernels = Extension(
    "graphfix.passes.sparse.kernels._native",  # loaded by ctypes, so it needs no header of Python's
    sources=sorted(map(str, SOURCES.glob("*.c"))),
    depends=sorted(map(str, SOURCES.glob("*.h"))),
    extra_compile_args=(SOURCES / "compile_flags.txt").read_text().split(),
    extra_link_args=["-pthread"],
    libraries=["dl", "m"],
    py_limited_api=True,
    optional=True,  # without a compiler, graphfix uses TensorFlow's own ops
)

setup(ext_modules=[kernels], options={"bdist_wheel": {"py_limited_api": "cp311"}})
