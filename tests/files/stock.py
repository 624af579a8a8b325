"""Usage: python stock.py JOBS.json. Runs models as stock TensorFlow does, and prints the results as JSON."""

import json
import sys
from pathlib import Path

sys.modules["graphfix"] = None  # importing it is an error

import tensorflow as tf  # noqa: E402

v1 = tf.compat.v1


def load(path, batches):
    model = tf.saved_model.load(path)
    signature = model.signatures["serving_default"]
    (spec,) = signature.structured_input_signature[1].values()
    return [tf.nest.flatten(signature(tf.constant(batch, spec.dtype)))[0].numpy() for batch in batches][-1]


def session(path, batches):
    with tf.Graph().as_default(), v1.Session() as runner:
        signature = v1.saved_model.load(runner, ["serve"], path).signature_def["serving_default"]
        (fed,), (fetched,) = signature.inputs.values(), signature.outputs.values()
        return [runner.run(fetched.name, {fed.name: batch}) for batch in batches][-1]


def layer(path, batches):
    import keras

    served = keras.layers.TFSMLayer(path, call_endpoint="serving_default")
    return tf.nest.flatten(served(tf.constant(batches[-1], tf.float32)))[0].numpy()


def tape(path, batches):
    """The gradient that fine-tuning would get."""
    model, x = tf.saved_model.load(path), tf.Variable(batches[-1], dtype=tf.float32)
    with tf.GradientTape() as recorder:
        loss = tf.reduce_sum(model.serve(tf.identity(x)))
    return tf.convert_to_tensor(recorder.gradient(loss, x)).numpy()


def attempt(way, path, batches):
    try:
        return {"load": load, "session": session, "layer": layer, "tape": tape}[way](path, batches).tolist()
    except Exception as error:
        return f"{type(error).__name__}: {error}"[:1000]


print(json.dumps([attempt(*job) for job in json.loads(Path(sys.argv[1]).read_text())]))
