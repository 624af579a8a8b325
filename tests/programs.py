"""Random training programs, as data, and a way to run one as a user wrote it or by its plain meaning.

The plain meaning is eager TensorFlow with dense gradients and a double `where`. It uses nothing of graphfix.
"""

from dataclasses import dataclass

import keras
import numpy as np
import tensorflow as tf
import tf_keras
from hypothesis import strategies as st
from program_parts import (
    CHOICES,
    CONSTRAINTS,
    LOOKUPS,
    MAPPERS,
    PENALTIES,
    ROWS,
    STAGES,
    STATEMENTS,
    TRANSFORMS,
    WIDTH,
    Batch,
    Meant,
    Written,
    by_columns,
)

import graphfix

OPTIMIZERS = {
    "SGD": [{}, {"momentum": 0.9}, {"momentum": 0.5, "nesterov": True}],
    "Adagrad": [{}],
    "RMSprop": [{}, {"momentum": 0.8}, {"centered": True}],
    "Adadelta": [{}],
    "Adam": [{}, {"amsgrad": True}, {"beta_1": 0.5, "beta_2": 0.9}],
    "Adamax": [{}],
    "Nadam": [{}],
    "Ftrl": [{}],
}
COMMON_OPTIONS = {
    "weight_decay": {"weight_decay": 0.3},
    "clipnorm": {"clipnorm": 0.1},
    "clipvalue": {"clipvalue": 0.05},
    "global_clipnorm": {"global_clipnorm": 0.1},
    "average": {"use_ema": True, "ema_momentum": 0.8},
    "overwrite": {"use_ema": True, "ema_momentum": 0.8, "ema_overwrite_frequency": 3},
    "accumulate": {"gradient_accumulation_steps": 2},
}
REPEATS = ["once", "twice", "in a loop", "if the batch says so", "in a called function", "after a nudge"]
PLACES = ["beside the tape", "in a branch", "in a loop", "in a called function"]
VISITS = ["nothing", "read", "read slots", "assign", "scatter", "function", "rate", "flush", "shorter batch"]


@dataclass(frozen=True)
class Program:
    lookup: str
    stages: tuple[str, ...]
    transforms: tuple[str, ...]
    optimizer: tuple  # ("by hand", statements, choice) or (library, name, options, common options)
    repeat: str = "once"
    looks_again: bool = False
    schedule: tuple[tuple[int, str], ...] = ((6, "nothing"),)  # so many steps, then a visit from outside
    options: tuple = ()
    any_batch: bool = False
    native: bool = True  # it may use the native kernels
    seed: int = 0
    applied: str = "beside the tape"
    penalty: str | None = None
    constraint: str | None = None  # optimizers by hand have statements for these
    by_columns: bool = False
    per_example: str | None = None


def _some(names, most, least=0):
    return st.lists(st.sampled_from(list(names)), min_size=least, max_size=most).map(tuple)


def _mostly(usual, others, odds):
    return st.sampled_from([usual] * odds * len(others) + others)


@st.composite
def _stock_optimizers(draw):
    library, name = draw(st.sampled_from(["keras", "keras", "tf_keras"])), draw(st.sampled_from(list(OPTIMIZERS)))
    if name == "Nadam":  # that of tf-keras counts steps in Python, and so means another thing eagerly
        library = "keras"
    common = [option for option in COMMON_OPTIONS if library == "keras" or option != "accumulate"]
    chosen = draw(_some(common, 2).filter(lambda names: sum("clip" in name for name in set(names)) < 2))
    return library, name, tuple(draw(st.sampled_from(OPTIMIZERS[name])).items()), chosen


_STATEMENT = st.sampled_from(list(STATEMENTS))
_CHOICE = st.tuples(st.sampled_from(list(CHOICES)), _STATEMENT, _STATEMENT)
_BY_HAND = st.one_of(
    st.tuples(st.just("by hand"), _some(STATEMENTS, 4, least=1)),
    st.tuples(st.just("by hand"), _some(STATEMENTS, 2), _CHOICE),
)
_RARE_OPTIONS = [(("jit_compile", True),), (("sparse", "immediate"),), (("on_nonfinite", "skip"),)]
_ANY_BATCH = [tf.TensorSpec([None], dtype) for dtype in (tf.int32, tf.int32, tf.float64)]


def _runs_on_stock(program):
    """XLA has no sparse segment mean, and vectorized_map cannot take the gradient of a conditional."""
    if program.lookup == "segment mean" and "jit_compile" in dict(program.options):
        return False
    return program.per_example != "vectorized_map" or "scalar if, with a lookup" not in program.stages


programs = st.builds(
    Program,
    lookup=st.sampled_from(list(LOOKUPS)),
    stages=_some(STAGES, 3),
    transforms=_some(TRANSFORMS, 2),
    optimizer=st.booleans().flatmap(lambda by_hand: _BY_HAND if by_hand else _stock_optimizers()),
    repeat=_mostly("once", REPEATS[1:], odds=2),
    looks_again=st.booleans(),
    schedule=st.lists(st.tuples(st.integers(2, 4), st.sampled_from(VISITS)), min_size=2, max_size=3).map(tuple),
    options=_mostly((), _RARE_OPTIONS, odds=3),
    any_batch=st.booleans(),
    native=_mostly(True, [False], odds=2),
    seed=st.integers(0, 2**32),
    applied=_mostly(PLACES[0], PLACES[1:], odds=2),
    penalty=_mostly(None, list(PENALTIES), odds=2),
    constraint=_mostly(None, list(CONSTRAINTS), odds=3),
    by_columns=_mostly(False, [True], odds=4),
    per_example=_mostly(None, list(MAPPERS), odds=5),
).filter(_runs_on_stock)


class ByHand:
    """Runs its statements on the first table, and plain descent on whatever else there is."""

    def __init__(self, statements, choice, table):
        self.statements, self.choice, self.count = statements, choice, tf.Variable(0)
        self.learning_rate = tf.Variable(0.05, dtype=tf.float64)
        self.variables = [tf.Variable(tf.zeros_like(table)), tf.Variable(tf.fill(table.shape, np.float64(0.01)))]

    def apply_gradients(self, pairs):
        for index, (gradient, variable) in enumerate(pairs):
            gradient = tf.convert_to_tensor(gradient)
            for statement in () if index else self.statements:
                STATEMENTS[statement](gradient, variable, *self.variables, self.learning_rate)
            if self.choice and not index:
                choose, *sides = CHOICES[self.choice[0]], *map(STATEMENTS.get, self.choice[1:])
                choose(self.count.assign_add(1), *sides, gradient, variable, *self.variables, self.learning_rate)
            variable.assign_sub(self.learning_rate * gradient)


class Run:
    """One training run. `seen` collects everything that it lets a user see."""

    def __init__(self, program, optimized):
        self.program, self.style = program, Written if optimized else Meant
        self.random = np.random.default_rng(program.seed)
        self.axis = int(program.by_columns)
        shape = (WIDTH, ROWS) if program.by_columns else (ROWS, WIDTH)
        shapes = {"table": shape, "other": shape, "kernel": (WIDTH, WIDTH)}
        self.weights = {
            name: tf.Variable(self.random.normal(0, 0.5, shape), constraint=CONSTRAINTS.get(program.constraint))
            for name, shape in shapes.items()
        }
        self.table = self.weights["table"]
        self.trained = [v for name, v in self.weights.items() if name == "table" or name in " ".join(program.stages)]
        self.optimizer = self._make_optimizer(*program.optimizer)
        options = dict(program.options, input_signature=_ANY_BATCH if program.any_batch else None)
        self.step = graphfix.optimize(self._step, **options) if optimized else self._step
        self.seen, self.size = [], 5

    def _make_optimizer(self, library, name, options=(), common=()):
        if library == "by hand":
            return ByHand(name, options, self.table)
        options = dict(options) | {key: value for each in common for key, value in COMMON_OPTIONS[each].items()}
        optimizer = getattr({"keras": keras, "tf_keras": tf_keras}[library].optimizers, name)(0.05, **options)
        optimizer.build(self.trained)
        return optimizer

    def _gradients(self, ids, more, targets):
        program = self.program
        look_up = by_columns(program.lookup) if program.by_columns else LOOKUPS[program.lookup]
        batch = Batch(self.style, look_up, ids, more, targets, **self.weights, by_columns=program.by_columns)
        with tf.GradientTape() as tape:
            x = batch.look_up(self.table, ids)
            for stage in program.stages:
                x = STAGES[stage](x, batch)
            loss = tf.reduce_mean(tf.square(tf.tanh(x) - targets[:, None]))
            loss += PENALTIES[program.penalty](self.table) if program.penalty else 0
        return loss, [self.style.gradient(g) for g in tape.gradient(loss, self.trained)]

    def _of_one_example(self, example):
        loss, gradients = self._gradients(*(tf.stack([part, part]) for part in example))
        return loss, [tf.clip_by_norm(tf.convert_to_tensor(gradient), 0.2) for gradient in gradients]

    def _train(self, ids, more, targets):
        program, style = self.program, self.style
        if program.repeat == "after a nudge":
            rows = more % self.table.shape[0]
            nudge = tf.math.unsorted_segment_sum(tf.sin(tf.gather(self.table, rows)), rows, self.table.shape[0])
            self.table.assign_add(nudge)
        if program.per_example:
            each = style.each(MAPPERS[program.per_example], self._of_one_example, ids, more, targets)
            loss, gradients = tf.nest.map_structure(lambda x: tf.reduce_mean(x, 0), each)
        else:
            loss, gradients = self._gradients(ids, more, targets)
        if program.repeat == "after a nudge":
            self.table.assign_sub(nudge)
        if program.applied == "in a branch":
            if targets[1] > -0.5:
                self._apply(gradients)
        elif program.applied == "in a loop":
            for _ in tf.range(2):
                self._apply(gradients)
        elif program.applied == "in a called function":
            style.function(self._apply)(gradients)
        else:
            self._apply(gradients)
        return loss

    def _apply(self, gradients):
        for transform in self.program.transforms:
            gradients = TRANSFORMS[transform](gradients)
        self.optimizer.apply_gradients(list(zip(gradients, self.trained)))

    def _step(self, ids, more, targets):
        repeat, loss = self.program.repeat, tf.constant(0.0, tf.float64)
        if repeat == "in a loop":
            for turn in tf.range(2):
                loss += self._train((ids + turn) % ROWS, more, targets)
        elif repeat == "if the batch says so":
            if targets[0] > -0.3:
                loss = self._train(ids, more, targets)
        elif repeat == "in a called function":
            loss = self.style.function(self._train)(ids, more, targets)
        else:
            loss = self._train(ids, more, targets)
        if repeat == "twice":
            loss += self._train(more, ids, -targets)
        return [loss, tf.gather(self.table, (ids + 1) % ROWS, axis=self.axis)] if self.program.looks_again else [loss]

    def _ids(self):
        """Few rows, so that they repeat and come back. The last is among them, since padding is clamped to it."""
        return tf.constant(self.random.integers(-1, 11, self.size) % ROWS, tf.int32)

    def _slots(self):
        return [variable for variable in self.optimizer.variables if len(variable.shape)]

    def _visit(self, visit):
        match visit:
            case "read":
                self.seen.append(tf.gather(self.table, self._ids(), axis=self.axis).numpy())
            case "read slots":
                self.seen += [slot.numpy() for slot in self._slots()]
            case "assign":
                self.table.assign(self.random.normal(0, 0.5, self.table.shape))
            case "scatter":
                self.table.scatter_add(tf.IndexedSlices(np.float64(0.1), self._ids() % self.table.shape[0]))
            case "function":
                self.seen.append(self.style.function(lambda: self.table * 2)().numpy())
            case "rate":
                lowest = 0.001 if "Ftrl" in self.program.optimizer else 0.0  # Ftrl divides by it
                self.optimizer.learning_rate.assign(self.random.choice([lowest, 0.01, 0.1]))
            case "flush":
                graphfix.flush()
            case "shorter batch":
                self.size = 2

    def finish(self):
        for steps, visit in self.program.schedule:
            for _ in range(steps):
                results = self.step(self._ids(), self._ids(), tf.constant(self.random.normal(size=self.size)))
                self.seen += [result.numpy() for result in results]
            self._visit(visit)
        return self.seen + [variable.numpy() for variable in (*self.weights.values(), *self._slots())]
