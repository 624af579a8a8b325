"""Usage: python installed.py CLONE native|portable. Checks an installed graphfix against the clone of its source."""

import subprocess
import sys
import tempfile
from importlib import metadata
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

import graphfix

clone, package = Path(sys.argv[1]), Path(graphfix.__file__).parent
assert package.is_relative_to(sys.prefix), package

installed = {file.as_posix() for file in metadata.files("graphfix") or () if file.suffix != ".pyc"}
listed = subprocess.check_output(["git", "ls-files", "graphfix", "passes"], cwd=clone, text=True).split()
wanted = {f"graphfix/{name.removeprefix('graphfix/')}" for name in listed} - {"graphfix/passes", "graphfix/BUILD"}
shipped = {name for name in installed if ".dist-info/" not in name and not name.endswith("bin/graphfix")}
is_native = sys.argv[2] == "native"
wanted |= {"graphfix/passes/sparse/kernels/_native.abi3.so"} if is_native else set()
assert shipped == wanted and "graphfix/py.typed" in shipped, shipped ^ wanted

present = {distribution.name.lower().replace("_", "-") for distribution in metadata.distributions()}
assert "tensorflow-cpu" in present and "tensorflow" not in present
for requirement in metadata.requires("graphfix") or ():
    name = requirement.partition(">")[0].partition("<")[0].partition("=")[0].strip()
    assert "extra ==" in requirement or name in {*present, "tensorflow"}, f"docs/installing.md leaves out {name}"

table, optimizer = tf.Variable(tf.zeros([100_000, 8])), keras.optimizers.Adam(0.1)


@graphfix.optimize
def step(ids):
    with tf.GradientTape() as tape:
        loss = tf.reduce_sum(tf.gather(table, ids))
    optimizer.apply_gradients([(tape.gradient(loss, table), table)])


step(tf.constant([1, 1, 1, 1]))
np.testing.assert_allclose(table[:2, 0], [0, -0.1], rtol=1e-4)  # Adam's first step is its rate, whatever the repeats
assert ("kernels are not used" in str(graphfix.report(step))) != is_native, graphfix.report(step)
assert "<html" in graphfix.report(step).to_html()

module = tf.Module()
module.serve = tf.function(lambda x: tf.cond(x > 0, lambda: x, lambda: -x), input_signature=[tf.TensorSpec([None])])
command = Path(sys.prefix, "bin", "graphfix")
with tempfile.TemporaryDirectory() as folder:
    tf.saved_model.save(module, f"{folder}/old")
    subprocess.run([command, "rewrite", f"{folder}/old", f"{folder}/new"], check=True)
    repaired = tf.saved_model.load(f"{folder}/new")
    np.testing.assert_array_equal(repaired.serve([-1.0, 2.0]), [1, 2])

    script = Path(folder, "script.py")
    script.write_text(
        "import tensorflow as tf\nprint(tf.function(lambda x: x if x > 0 else -x)(tf.range(-1, 2)).numpy())"
    )
    ran = subprocess.run([command, "run", script], check=True, capture_output=True, text=True)
    assert ran.stdout == "[1 0 1]\n" and "[select]" in ran.stderr, ran
print(f"graphfix works from {package}")
