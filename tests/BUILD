# A sample of the decorator's tests, the kernels' and the offline tool's. `pytest` runs these and all the others.
[
    py_test(
        name = suite + "_test",
        size = "large",
        srcs = glob([
            "*.py",
            suite + "/**/*.py",
        ]),
        args = ["tests/%s/%s" % (suite, sample)],
        data = [
            "//:pyproject.toml",
            "//tools:rewrite_saved_model.py",
        ],
        main = "bazel_main.py",
        deps = ["//graphfix"],
    )
    for suite, sample in [
        ("files", "test_source.py"),
        ("passes", "sparse/kernels/test_kernels.py"),
        ("tracing", "test_function.py"),
    ]
]
