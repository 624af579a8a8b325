"""verify confirms right repairs, catches wrong ones, and says what it cannot check."""

import numpy as np
import pytest
import tensorflow as tf
from support import line_of, with_rules

import graphfix
from graphfix._engine.rules import Promise, Repaired, rule
from graphfix.passes.conditionals import select, trace

X = tf.constant([[-3.0, 0.5], [2.0, 0.0], [4.0, -1.0]])


def descent(loss, start, decorate=graphfix.optimize):
    weight = tf.Variable(start, name="weight")

    def step():
        with tf.GradientTape() as tape:
            value = tf.reduce_sum(loss(weight))
        weight.assign_sub(tf.tanh(tape.gradient(value, weight)))
        return value

    report = graphfix.verify(decorate(step, autograph=False))
    np.testing.assert_array_equal(weight, np.float32(start))
    return report


def answers(value):
    """A repair that puts the value where a quotient is NaN, in the forward pass and in the gradient."""

    @rule("guess", on="RealDiv", promise=Promise.KEEPS_FINITE_VALUES)
    def guess(node, context):
        if any(user.op == "IsNan" for user in node.output.users):
            return None
        mend = lambda a, b: tf.where(tf.math.is_nan(quotient := a / b), value, quotient)  # noqa: E731
        context.edit.replace(node.output, context.edit.emit(mend, *node.inputs))
        return Repaired("Guessed.")

    return with_rules(guess)


@pytest.mark.parametrize(
    ("loss", "start", "way"),
    [
        (lambda w: tf.math.log(tf.sigmoid(w)), [-200.0, 1.0], "in float64\n"),
        (lambda w: tf.sqrt(tf.reduce_sum(w * w, axis=1)), [[3.0, 4.0], [0.0, 0.0]], "at nearby points"),
        (lambda w: tf.where(w > 0, tf.math.log(w), 0.0), [2.0, 0.0], "at nearby points"),
    ],
    ids=["underflow", "norm", "mask"],
)
def test_a_right_repair_of_a_gradient_is_confirmed(loss, start, way):
    report = descent(loss, start)
    assert not report.remarks and not report.unchecked
    assert "of the gradient of `weight`" in str(report) and way in f"{report}\n"


def test_a_masked_nan_in_the_data_is_confirmed():
    def slope(w, y):
        return tf.gradients(tf.where(tf.math.is_nan(y), 0.0, (w - y) ** 2), w)

    report = graphfix.verify(slope, tf.ones(2), tf.constant([3.0, np.nan]))
    assert not report.remarks and not report.unchecked and "1 repaired element" in str(report)


def test_a_limit_is_confirmed_and_any_other_value_is_caught():
    right, wrong = (graphfix.verify(answers(x)(lambda x: tf.sin(x) / x), tf.constant([0.0, 2.0])) for x in (1.0, 0.9))
    assert not right.remarks and not right.unchecked
    assert "at [0] it is 0.9, and in float64 it is 1." in wrong.remarks[0].message


def test_a_wrong_gradient_is_caught():
    report = descent(lambda w: tf.sin(w) / w, [0.0, 2.0], lambda step, **_: answers(1.0)(step))
    assert ["the gradient of `weight`" in remark.message for remark in report.remarks] == [True]


def test_a_finite_value_for_a_real_infinity_is_not_confirmed():
    report = graphfix.verify(answers(0.0)(lambda x: x / (x * x)), tf.constant([0.0, 2.0]))
    assert "no finite limit" in report.unchecked[0] and "confirmed" not in str(report)


def test_a_repair_that_the_batch_does_not_need_is_unchecked():
    report = descent(lambda w: tf.sqrt(tf.reduce_sum(w * w)), [3.0, 4.0])
    assert not report.remarks and "safe-norm" in report.unchecked[0]


def shrink(x):
    if x > 1:
        return x - 1
    elif x < -1:
        return x + 1
    return 0


def by_row(x):
    index = tf.cast(x[:, 0], tf.int32)
    y = tf.switch_case(index, [lambda: x, lambda: 2 * x, lambda: -x])
    return y + (x if x[:, 1] < 0 else 1.0)


@pytest.mark.parametrize("step", [shrink, by_row])
def test_conditionals_agree_with_numpy(step):
    report = graphfix.verify(step, X)
    assert not report.remarks and not report.unchecked and "conditionals, against NumPy" in str(report)


def test_a_wrong_select_is_caught_at_its_line(monkeypatch):
    def flipped(x):
        return tf.cond(x > 0, lambda: x, lambda: 2 * x)

    right = select.takes
    monkeypatch.setattr(select, "takes", lambda *args: ~right(*args))
    (remark,) = graphfix.verify(flipped, X).remarks
    assert "at [0, 0] it is -3.0, not -6.0" in remark.message and remark.line == line_of(flipped, "tf.cond")


@pytest.mark.parametrize(
    ("branch", "reason"),
    [
        (lambda x: tf.random.normal([3, 2]), "random"),
        (lambda x: tf.gather(tf.range(5.0), tf.cast(x, tf.int32)), "every"),
    ],
)
def test_a_conditional_that_numpy_cannot_repeat_is_unchecked(branch, reason):
    report = graphfix.verify(lambda x: tf.cond(x > 0, lambda: branch(x), lambda: x), X)
    assert not report.remarks and reason in report.unchecked[0]


def scaled_by_row(w):
    rows = tf.cond(w[:, 0] > 0, lambda: w * w[0, 1], lambda: tf.reduce_sum(w, 1))
    return rows + tf.switch_case(tf.constant([0, 1]), [lambda: tf.sin(w), lambda: tf.ones(2)])


def nested(w):
    def negative():
        return tf.cond(w < -1, lambda: w + 1, lambda: 0.0)

    return tf.cond(w > 1, lambda: w - 1, negative)


@pytest.mark.parametrize("loss", [nested, scaled_by_row])
def test_the_gradient_of_a_conditional_is_confirmed(loss):
    report = descent(loss, X)
    assert not report.remarks and "the gradients of 2 conditionals, against" in str(report)


def test_a_wrong_gradient_of_a_right_select_is_caught(monkeypatch):
    def bent(w):
        return tf.cond(w > 0, lambda: w * w, lambda: 2 * w)

    monkeypatch.setattr(trace, "select", lambda *args: (y := select.select(*args)) / 2 + tf.stop_gradient(y) / 2)
    (remark,) = descent(bent, X).remarks
    assert "The gradient of this conditional differs" in remark.message and remark.line == line_of(bent, "tf.cond")


def test_a_slope_that_is_nan_in_the_other_branch_is_unchecked():
    report = descent(lambda w: tf.cond(w > 0, lambda: tf.math.log(w), lambda: w), X)
    assert not report.remarks and any("no finite slope" in item for item in report.unchecked)


def test_the_gradient_of_a_result_that_one_branch_leaves_unset_is_checked():
    def early(w):
        if w > 0:  # noqa: SIM102
            if w > 1:
                return w * w
        return 2 * w

    report = descent(early, X, lambda step, **_: graphfix.optimize(step))
    assert not report.remarks and "the gradients of 3 conditionals" in str(report)  # AutoGraph adds the third
