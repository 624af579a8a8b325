"""The repositories that let Bazel build graphfix with the Python on PATH, and download nothing."""

_RUNTIME = """
py_runtime(name = "runtime", interpreter_path = %r, python_version = "PY3", visibility = ["//visibility:public"])
"""

def _local_python(context):
    python = context.which("python3")
    if not python:
        fail("There is no python3 on PATH. Activate an environment that has TensorFlow.")
    context.file("BUILD", _RUNTIME % str(python))

local_python = repository_rule(_local_python, environ = ["PATH"], local = True)

def _stand_in(context):
    package, _, _ = context.attr.file.rpartition("/")
    context.file((package or ".") + "/BUILD")
    context.file(context.attr.file, "\n".join(context.attr.lines))

stand_in = repository_rule(
    _stand_in,
    doc = "A repository of one .bzl file.",
    attrs = {"file": attr.string(), "lines": attr.string_list()},
)

def forward(*rules):
    """Lines that give native rules under their own names."""
    return ["%s = native.%s" % (rule, rule) for rule in rules]
