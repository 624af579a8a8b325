"""Keras's own layers, losses and metrics get no warning. The usual run takes a sample, and GRAPHFIX_LONG takes all."""

import inspect
import os

import keras
import pytest
import tensorflow as tf
from gradient_cases import optimize
from support import remarks

ROWS, SEQUENCES, IMAGES, VOLUMES = (4, 6), (4, 6, 4), (2, 8, 8, 3), (2, 4, 4, 4, 2)
BY_SUFFIX = {"1D": SEQUENCES, "2D": IMAGES, "3D": VOLUMES}

# What a constructor needs, by the name of its parameter.
ARGUMENTS = {
    **dict.fromkeys(["units", "filters", "kernel_size", "pool_size", "n", "num_heads", "key_dim", "head_dim"], 2),
    **dict.fromkeys(["num_query_heads", "num_key_value_heads", "num_classes", "output_size", "output_dim"], 2),
    **dict.fromkeys(["height", "width", "input_dim", "num_bins"], 6),
    **dict.fromkeys(["rate", "stddev", "factor", "height_factor", "width_factor", "scale"], 0.25),
    **dict.fromkeys(["precision", "recall", "sensitivity", "specificity"], 0.5),
    "activation": "gelu",
    "target_shape": (-1,),
    "dims": (1,),
    "target_class_ids": [0],
}
OPTIONS = {
    "GroupNormalization": {"groups": 2},
    "Normalization": {"mean": 1.0, "variance": 2.0},
    "EinsumDense": {"equation": "ab,bc->ac", "output_shape": 3},
    "CategoryEncoding": {"num_tokens": 3},
    "AugMix": {"num_chains": 1, "chain_depth": 2},
    "Equalization": {"bins": 4},
    "RandAugment": {"num_ops": 1},
    "Discretization": {"bin_boundaries": [0.0]},
    "Dot": {"axes": 1, "normalize": True},
    "MelSpectrogram": {"fft_length": 4, "sequence_stride": 2, "num_mel_bins": 2},
    "STFTSpectrogram": {"frame_length": 4, "window": None},
    "RandomPosterization": {"factor": 4},
    **{name: {"layer": lambda: keras.layers.Dense(2)} for name in ("SpectralNormalization", "TimeDistributed")},
    "Bidirectional": {"layer": lambda: keras.layers.GRU(2)},
}
MERGING = {"Add", "Average", "Concatenate", "Dot", "Maximum", "Minimum", "Multiply", "Subtract"}
ON_SEQUENCES = {"Bidirectional", "GRU", "LSTM", "SimpleRNN", "TimeDistributed"}
ON_IMAGES = (
    "Random",
    "Aug",
    "Auto",
    "Center",
    "Contrast",
    "CutMix",
    "Equal",
    "MixUp",
    "Mosaic",
    "RandAug",
    "Resizing",
    "Solar",
)
# These are abstract, only wrap the user's code, are covered by the layer that runs them, or take no numbers.
LEFT_OUT = ("Cell", "Cells", "Wrapper", "Layer", "Lookup", "Crossing", "Hashing", "Vectorization", "BoundingBoxes")
LEFT_OUT += ("Lambda", "Pipeline", "Loss", "Metric")


def classes(module, base):
    found = {name: item for name, item in vars(module).items() if inspect.isclass(item) and issubclass(item, base)}
    return [
        item for name, item in found.items() if name == item.__name__ and not name.endswith(LEFT_OUT) and name != "RNN"
    ]


def make(kind):
    parameters = inspect.signature(kind.__init__).parameters.values()
    needed = {p.name: ARGUMENTS[p.name] for p in parameters if p.default is p.empty and p.name in ARGUMENTS}
    options = {key: value() if callable(value) else value for key, value in OPTIONS.get(kind.__name__, {}).items()}
    return kind(**needed | options)


def shape_for(name):
    if name.startswith("ConvLSTM"):
        return (2, *BY_SUFFIX[name[-2:]])
    if name == "STFTSpectrogram":
        return (2, 8, 1)
    on_sequences = name in ON_SEQUENCES or name.endswith("Attention")
    return BY_SUFFIX.get(name.removesuffix("Transpose")[-2:]) or (
        SEQUENCES if on_sequences else IMAGES if name.startswith(ON_IMAGES) else ROWS
    )


def forward(kind):
    """A function of a float tensor that uses the class as documented, and that tensor's shape."""
    name, item = kind.__name__, make(kind)
    if not isinstance(item, keras.Layer):
        sparse = "Sparse" in name or name in ("Circle", "CategoricalGeneralizedCrossEntropy")

        def score(x, y):
            labels = tf.cast(y[:, :2] if name == "CTC" else y[:, 0], tf.int32) if sparse or name == "CTC" else y
            if name in ("Mean", "Sum"):
                return item(x)
            return item(labels, x[..., None] * tf.ones(3) if name == "CTC" else x)

        return score, ROWS
    training = {"training": True} if "training" in inspect.signature(item.call).parameters else {}

    def apply(x, y):
        if name in MERGING or name in ("Attention", "AdditiveAttention"):
            return item([x, y], **training)
        x = tf.cast(x, tf.int32) if name.endswith(("Embedding", "Encoding")) else x
        return item(x, y, **training) if name.endswith("Attention") else item(x, **training)

    return apply, shape_for(name)


EVERYTHING = [
    *classes(keras.losses, keras.Loss),
    *classes(keras.metrics, keras.Metric),
    *classes(keras.layers, keras.Layer),
]
SAMPLE = {"BinaryFocalCrossentropy", "CosineSimilarity", "Dice", "KLDivergence", "Poisson", "RootMeanSquaredError"}
SAMPLE |= {"BatchNormalization", "LayerNormalization", "MultiHeadAttention", "Softmax", "UnitNormalization"}


@pytest.mark.parametrize(
    "kind",
    [kind for kind in EVERYTHING if os.environ.get("GRAPHFIX_LONG") or kind.__name__ in SAMPLE],
    ids=lambda kind: kind.__name__,
)
def test_no_warning(kind):
    f, shape = forward(kind)
    f(tf.ones(shape), tf.ones(shape))  # makes the variables

    @optimize
    def step(x, y):
        with tf.GradientTape() as tape:
            tape.watch(x)
            result = f(x, y)
        return result, tape.gradient(result, x) if isinstance(result, tf.Tensor) and result.dtype.is_floating else None

    step.get_concrete_function(tf.TensorSpec(shape), tf.TensorSpec(shape))
    assert not [remark for remark in remarks(step) if remark.outcome == "warning" or "bug in graphfix" in remark.advice]
