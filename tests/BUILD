# The suites of the engine and of the offline tool. `pytest` runs these and all the others.
[
    py_test(
        name = suite + "_test",
        size = "large",
        srcs = glob([
            "*.py",
            suite + "/**/*.py",
        ]),
        args = ["tests/" + suite],
        data = [
            "//:pyproject.toml",
            "//tools:rewrite_saved_model.py",
        ],
        main = "bazel_main.py",
        deps = ["//graphfix"],
    )
    for suite in [
        "files",
        "tracing",
    ]
]
