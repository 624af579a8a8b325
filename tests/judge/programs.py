"""A program is a formula with its dtype, its tapes and the way in which it reaches graphfix."""

import random
import tempfile
from dataclasses import dataclass, replace

import numpy as np
import tensorflow as tf

import graphfix

from . import families, masks, on_tensors, reported, textbook
from .draws import Draws
from .formula import FALLBACK, Formula, direction, loss_weights
from .rounding import PRECISIONS

# A seed's family is the one at its place in this cycle. The families that are quick to trace come more often.
_CYCLE = [
    masks.masks, families.overflow, families.singularity, textbook.textbook, masks.masks, textbook.guarded,
    families.rounding, masks.masks, families.spectrum, textbook.textbook, masks.masks, families.overflow,
    families.singularity, textbook.layers, masks.masks, textbook.guarded, textbook.textbook, masks.masks,
    masks.masks, textbook.guarded,
]  # fmt: skip
# Seeds from this one on go round a second cycle. Its last place has a loss that holds a derivative, in turn of these.
REPORTED = 1_000_000
_REPORTED = [reported.infinite_masks, reported.clamped_powers, reported.determinants, reported.half_precision]
_DIFFERENTIATED = [families.overflow, families.singularity, textbook.textbook, families.overflow, families.rounding]
_DIFFERENTIATED += [textbook.guarded, families.overflow, masks.masks, families.spectrum, families.singularity]
# A seed from this one on draws the program of the seed that is this much lower, on huge or tiny inputs.
EXTREME = 2_000_000
FAMILIES = sorted({family.__name__ for family in _CYCLE + _REPORTED})


def _holds_a_derivative(seed):
    return seed >= REPORTED and seed % (len(_REPORTED) + 1) == len(_REPORTED)


def _family(seed):
    if seed < REPORTED:
        return _CYCLE[seed % len(_CYCLE)]
    turn, place = divmod(seed, len(_REPORTED) + 1)
    return _DIFFERENTIATED[turn % len(_DIFFERENTIATED)] if _holds_a_derivative(seed) else _REPORTED[place]


def family_of(seed):
    return _family(seed % EXTREME).__name__


@dataclass(frozen=True)
class Program:
    formula: Formula
    dtype: str = "float32"
    order: int = 1  # of the highest derivative
    tapes_inside: int = 1  # how many of the tapes stand inside the function
    is_training: bool = False  # the function assigns its gradients to variables, and does not return them
    route: str = "decorator"
    has_open_batch: bool = False
    has_fallback: bool = False  # the program puts a value of its own in place of a NaN
    seed: int = 0

    @classmethod
    def draw(cls, seed):
        if seed >= EXTREME:
            return replace(cls.draw(seed - EXTREME), seed=seed)._at_extremes()
        rng, family = random.Random(f"program {seed}"), _family(seed)
        dtype = rng.choices(["float32", "float64", "float16", "bfloat16"], [55, 25, 12, 8])[0]
        if family in (families.spectrum, reported.determinants) and "16" in dtype:
            dtype = "float32"  # TensorFlow decomposes no matrix in half precision
        dtype = "float16" if family is reported.half_precision else dtype
        formula = family(Draws(f"formula {seed}", PRECISIONS[dtype]))
        order, inside = rng.choices([(1, 0), (1, 1), (2, 0), (2, 1), (2, 2)], [34, 52, 5, 5, 4])[0]
        if _holds_a_derivative(seed):
            order, inside = 2, 2
        if formula.uses("cross_entropy"):  # TensorFlow's own second derivative takes the labels to be constants
            order, inside = 1, min(inside, 1)
        if formula.uses("loop") or family is textbook.layers:  # their second derivatives take seconds to trace
            order, inside = 1, min(inside, 1)
        route = rng.choices(["decorator", "concrete function", "xla", "saved model"], [88, 9, 2, 1])[0]
        route = "decorator" if route == "xla" and formula.uses("det") else route  # XLA has no determinant
        is_training = inside == order and rng.random() < 0.5
        has_open_batch = formula.by_rows and rng.random() < 0.2
        return cls(formula, dtype, order, inside, is_training, route, has_open_batch, rng.random() < 0.04, seed)

    def _at_extremes(self):
        """Each call's x, w or both are scaled until their squares, or at least their fourth powers, leave the range."""
        draw, calls = Draws(f"extremes {self.seed}", PRECISIONS[self.dtype]), []
        decades = draw.decades / (2 if self.formula.uses("eigh") else 1)  # it raises on an infinite `x @ transpose(x)`
        for call in self.formula.calls:
            factor = 10.0 ** (draw.choice([-1, 1]) * draw.uniform(0.3, 0.8) * decades)
            powers = draw.choice([(1, 0), (1, 1), (1, 1), (0, 1)])
            with np.errstate(over="ignore"):
                calls.append(tuple(x * factor**power for x, power in zip(call, powers)))
        return replace(self, formula=replace(self.formula, calls=calls))

    def __str__(self):
        tapes = f"order {self.order}, {self.tapes_inside} tape(s) inside"
        flags = {"training": self.is_training, "open batch": self.has_open_batch, "fallback": self.has_fallback}
        setting = ", ".join([self.dtype, tapes, self.route, *(name for name, is_on in flags.items() if is_on)])
        return f"seed {self.seed}: `{self.formula.text}` ({setting})"

    def inputs(self):
        return [[PRECISIONS[self.dtype].rounded(array) for array in call] for call in self.formula.calls]


class Execution:
    """A program, traced and called, under graphfix or under stock `tf.function`."""

    def __init__(self, program, rewritten):
        self.program, self.rewritten, self.dtype = program, rewritten, tf.as_dtype(program.dtype)
        self.traces, self.counter, self.kept = 0, tf.Variable(0), []
        tf.random.set_seed(program.seed)
        # Only a generator keeps its stream through a file or XLA.
        self.generator = tf.random.Generator.from_seed(program.seed) if program.route != "decorator" else None
        inputs = [[tf.constant(array.astype(self.dtype.as_numpy_dtype)) for array in call] for call in program.inputs()]
        function = self._forward
        for order in range(program.order + 1):
            function = self._differentiated(function, order) if order else function
            if order == program.tapes_inside:
                function = self._compiled(function, inputs[0])
        # For each call: the random mask, the value, and each order's derivatives for x and w.
        self.results = [[result.numpy().astype(np.float64) for result in function(*call)] for call in inputs]
        self.side_effects = self.traces, int(self.counter)

    def _forward(self, x, w):
        self.traces += 1
        calls = self.counter.assign_add(1)
        mask = (self.generator or tf.random).uniform(x.shape if x.shape.is_fully_defined() else tf.shape(x)) > 0.4
        flag = calls > 0 if self.program.formula.uses("cond") else True
        y = self.program.formula.evaluate(on_tensors.names(self.dtype, flag) | {"x": x, "w": w, "m": mask})
        if self.program.has_fallback:
            y = tf.where(tf.math.is_nan(y), tf.constant(FALLBACK, self.dtype), y)
        return [mask, y]

    def _differentiated(self, function, order):
        """The function, with two more results: the gradients for x and w of its loss, or of its gradient for x."""

        def with_gradients(x, w):
            with tf.GradientTape() as tape:
                tape.watch([x, w])
                results = function(x, w)
                shape = results[order].shape[1:] if self.program.formula.by_rows else results[order].shape
                weights = (loss_weights if order == 1 else direction)(shape).astype(self.dtype.as_numpy_dtype)
                target = tf.reduce_sum(results[order] * weights)
            return [*results, *map(tf.convert_to_tensor, tape.gradient(target, [x, w], unconnected_gradients="zero"))]

        return with_gradients

    def _compiled(self, function, example):
        program = self.program
        shapes = [[None, *x.shape[1:]] if program.has_open_batch else x.shape for x in example]
        signature = [tf.TensorSpec(shape, self.dtype) for shape in shapes]
        if program.is_training:
            self.kept = [tf.Variable(x) for x in example * program.order]
            function = self._assigning(function)
        decorate = graphfix.optimize if self.rewritten and program.route in ("decorator", "xla") else tf.function
        step = decorate(
            function, input_signature=signature, autograph=False, jit_compile=program.route == "xla" or None
        )
        self.concrete = step.get_concrete_function()
        if program.route == "saved model":
            step = self._saved_and_loaded(step)
        elif self.rewritten:
            if program.route == "concrete function":
                step = self.concrete = graphfix.rewrite_concrete_function(self.concrete)
            self.report = graphfix.report(step)
        return lambda x, w: [*step(x, w), *self.kept]

    def _assigning(self, function):
        def train(x, w):
            results = function(x, w)
            for variable, gradient in zip(self.kept, results[2:]):
                variable.assign(gradient)
            return results[:2]

        return train

    def _saved_and_loaded(self, step):
        model = tf.Module()
        model.step, model.kept, model.counter, model.generator = step, self.kept, self.counter, self.generator
        with tempfile.TemporaryDirectory() as folder:
            tf.saved_model.save(model, f"{folder}/stock")
            if self.rewritten:
                self.report = graphfix.rewrite_saved_model(f"{folder}/stock", f"{folder}/rewritten")
            self.loaded = tf.saved_model.load(f"{folder}/{'rewritten' if self.rewritten else 'stock'}")
        self.kept, self.counter = self.loaded.kept, self.loaded.counter
        self.concrete = self.loaded.step.get_concrete_function()
        return self.loaded.step

    def op_names(self):
        proto = self.concrete.graph.as_graph_def()
        return [node.name for nodes in (proto.node, *(f.node_def for f in proto.library.function)) for node in nodes]
