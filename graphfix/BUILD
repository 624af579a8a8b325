# The globs follow the link to passes/, which is imported as graphfix.passes.
py_library(
    name = "graphfix",
    srcs = glob(["**/*.py"]),
    data = glob(
        ["**"],
        exclude = [
            "**/*.py",
            "**/__pycache__/**",
        ],
    ),
    visibility = ["//visibility:public"],
)
