# Builds with Bazel 7, against the Python environment that is first on PATH.
workspace(name = "graphfix_workspace")

load("//tools/bazel:repositories.bzl", "forward", "local_python", "stand_in")

local_python(name = "python")

# Bazel's own tools load these, which it would otherwise download.
stand_in(
    name = "rules_cc",
    file = "cc/defs.bzl",
    lines = forward("cc_binary", "cc_library", "cc_test", "cc_toolchain", "cc_toolchain_suite"),
)

stand_in(
    name = "rules_python",
    file = "python/defs.bzl",
    lines = forward("py_binary", "py_library", "py_test"),
)

stand_in(
    name = "bazel_skylib",
    file = "bzl_library.bzl",
    lines = ["def bzl_library(name, **kwargs): native.filegroup(name = name)"],
)
