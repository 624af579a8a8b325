"""Small uses of public TensorFlow and Keras that must pass through the shims, which shows that the shims took.

Each probe is traced once in a process, into a graph that is thrown away. It is given the library that its shims patch.
"""

from typing import Any

import tensorflow as tf

from graphfix import _tf


def _python_control_flow(x: Any, flag: Any) -> Any:
    for _ in range(1):
        x = x if flag else -x
    if (flag and flag) or not flag:
        x = -x
    while flag:
        flag = ~flag
    return x


def conditionals(library: Any) -> None:
    x = tf.compat.v1.placeholder(tf.float32, [])
    flag = x > 0
    tf.autograph.to_graph(_python_control_flow, recursive=False)(x, flag)
    tf.case([(flag, lambda: x)], default=lambda: x)
    tf.switch_case(tf.compat.v1.placeholder(tf.int32, []), [lambda: x, lambda: x])
    tf.__internal__.smart_cond.smart_cond(True, lambda: x, lambda: x)
    tf.distribute.get_strategy().run(tf.identity, (x,))


def keras_code(library: Any) -> None:
    with tf.init_scope():
        layer, metric = library.layers.ReLU(name="probe"), library.metrics.MeanSquaredError()
    x = tf.compat.v1.placeholder(tf.float32, [1, 1])
    metric.update_state(x, layer(x))
    library.losses.MeanSquaredError()(x, x)
    if library.__name__ == "keras":
        with tf.init_scope():
            model = library.Model(name="probe")
            model.compile(None, metrics=[metric])
        model.compute_metrics(x, x, x), model.losses


def tapes(library: Any) -> None:
    x = tf.compat.v1.placeholder(tf.float32, [])
    with tf.GradientTape() as tape:
        tape.watch(x)
    tape.gradient(x, x)
    tf.gradients(x, x)
    tf.compat.v1.gradients(x, x)


def clipping(library: Any) -> None:
    x = tf.compat.v1.placeholder(tf.float32, [1])
    tf.clip_by_global_norm([tf.clip_by_norm(tf.clip_by_value(x, x, x), 1.0)], 1.0)


def optimizers(library: Any) -> None:

    with tf.init_scope():
        variable = tf.Variable([0.0])
        tried = [library.optimizers.SGD(clipvalue=1.0, name="probe")]
        if library.__name__ == "keras":
            tried.append(library.optimizers.LossScaleOptimizer(library.optimizers.SGD(name="inner"), name="scaled"))
        else:
            tried[0].jit_compile = False
        for optimizer in tried:
            optimizer.build([variable])
    for optimizer in tried:
        optimizer.apply_gradients([(tf.compat.v1.placeholder(tf.float32, [1]), variable)])


def replicas(library: Any) -> None:
    x, extended = tf.compat.v1.placeholder(tf.float32, []), tf.distribute.get_strategy().extended
    extended.reduce_to("SUM", x, x)
    extended.batch_reduce_to("SUM", [(x, x)])


def nested_function(library: Any) -> None:
    _tf.function(lambda: None, autograph=False).get_concrete_function()  # traces even under run_functions_eagerly
