KERNELS = "passes/sparse/kernels/"

# Where this fails to compile, the file is empty. graphfix then says so, and uses TensorFlow's own ops.
genrule(
    name = "kernels",
    srcs = glob([KERNELS + "c/*"]),
    outs = [KERNELS + "_native.so"],
    cmd = "cd graphfix/%sc && $${CC:-cc} @compile_flags.txt -shared -fPIC *.c -ldl -lm -o $$OLDPWD/$@ || touch $$OLDPWD/$@" % KERNELS,
)

# The globs follow the link to passes/, which is imported as graphfix.passes.
py_library(
    name = "graphfix",
    srcs = glob(["**/*.py"]),
    data = glob(
        ["**"],
        exclude = [
            "**/*.py",
            "**/*.so",
            "**/__pycache__/**",
        ],
    ) + [":kernels"],
    visibility = ["//visibility:public"],
)
