"""How far one step under graphfix is from the same step under stock TensorFlow."""

from dataclasses import replace

import numpy as np
from absl import logging

from graphfix._debug.call import Call
from graphfix._debug.differences import Arrays, gaps, largest
from graphfix._debug.state import State, same_noise
from graphfix._tracing.rewrite import Pipeline


def distance_from_stock(call: Call, pipeline: Pipeline, state: State, got: Arrays) -> str:
    """A sentence. `got` is what the call gave from this state, with `same_noise` if it draws random numbers."""
    try:
        stock = state.after(call.under(replace(pipeline, rules=(same_noise,), shims=(), raising=None)))[0]
    except Exception as error:  # as a conditional on a tensor does
        logging.vlog(1, "graphfix: the step fails under tf.function", exc_info=True)
        return f"Under stock TensorFlow this step fails, with {type(error).__name__}."
    if not state.differ(got, stock):
        return "On this batch, the step gives what stock TensorFlow gives, up to rounding."

    def share(name: str) -> float:
        scale = largest(gaps(stock[name], state.before.get(name, np.zeros_like(stock[name]))))
        return float(gaps(got[name], stock[name]).max()) / scale if scale else float("inf")

    differing = [name for name in stock if name in got and state.differ(got, {name: stock[name]})]
    # The weights say more than an optimizer's slots do.
    weights = [name for name in differing if name in state.variables and state.variables[name].trainable]
    name = max(weights or differing or stock, key=lambda name: share(name) if name in differing else 0)
    if name not in differing or share(name) == float("inf"):
        return f"On this batch, the step differs from stock TensorFlow's: there, {name} is not finite or does not move."
    measure = "stock's largest move" if name in state.before else "its largest element"
    return f"On this batch, the step differs from stock TensorFlow's: {name} is off by {share(name):.0%} of {measure}."
