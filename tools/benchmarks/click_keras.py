"""The click model in Keras: a DeepFM with a table of vectors and a table of linear weights for each field."""

from typing import Any

import keras
from keras import layers, ops

from benchmarks.click_data import FIELD_ROWS, HIDDEN, NUMBERS, WIDTH


def click_model(rows: tuple[int, ...] = FIELD_ROWS, l2: float | None = None) -> Any:
    """Its inputs are a column of ids for each field, and then the numeric features."""
    fields = [keras.Input([1], dtype="int32") for _ in rows]
    numbers = keras.Input([NUMBERS])

    def looked_up(kind: str, width: int) -> Any:
        penalty = None if l2 is None else keras.regularizers.L2(l2)
        tables = (
            layers.Embedding(n, width, embeddings_regularizer=penalty, name=f"{kind}_{i}") for i, n in enumerate(rows)
        )
        return layers.Concatenate(axis=1)([table(ids) for table, ids in zip(tables, fields)])

    vectors, weights = looked_up("vectors", WIDTH), looked_up("weights", 1)
    deep = layers.Concatenate()([layers.Flatten()(vectors), numbers])
    for units in HIDDEN:
        deep = layers.Dense(units, "relu")(deep)
    pairs = ops.square(ops.sum(vectors, axis=1)) - ops.sum(ops.square(vectors), axis=1)
    linear = ops.sum(weights, axis=1) + layers.Dense(1)(numbers)
    logit = linear + 0.5 * ops.sum(pairs, axis=1, keepdims=True) + layers.Dense(1)(deep)
    return keras.Model([*fields, numbers], layers.Activation("sigmoid")(logit))
