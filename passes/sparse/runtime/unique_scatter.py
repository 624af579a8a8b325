"""A scatter that XLA is told has no repeated ids. Otherwise a GPU may not run it in parallel and deterministically.

TensorFlow's own scatter ops cannot say so, hence this one is written in StableHLO.
"""

import tensorflow as tf

from graphfix import _tf
from graphfix.passes.sparse.runtime.store import Table

_ELEMENTS = {tf.float32: "f32", tf.float64: "f64", tf.float16: "f16", tf.bfloat16: "bf16"}
_MODULE = """module @unique_scatter attributes {{jax.uses_shape_polymorphism = true}} {{
  func.func public @main(%table: {rows}, %ids: tensor<?xi64>, %new: {rows}) -> {rows} {{
    %0 = "stablehlo.scatter"(%table, %ids, %new) ({{
    ^bb0(%old: {element}, %given: {element}):
      stablehlo.return %given : {element}
    }}) {{
      scatter_dimension_numbers = #stablehlo.scatter<update_window_dims = {window}, inserted_window_dims = [0],
        scatter_dims_to_operand_dims = [0], index_vector_dim = 1>,
      unique_indices = true
    }} : ({rows}, tensor<?xi64>, {rows}) -> {rows}
    return %0 : {rows}
  }}
}}"""


def scatter_unique(table: Table, ids: tf.Tensor, rows: tf.Tensor) -> None:
    """In a compiled function. No id may repeat, apart from the padding, which is the table's length."""
    if table.dtype not in _ELEMENTS:
        return table.scatter(ids, rows)
    element, ids = _ELEMENTS[table.dtype], tf.cast(ids, tf.int64)
    ids = tf.where(ids < table.shape[0], ids, ids + tf.range(tf.size(ids, tf.int64)))
    module = _MODULE.format(
        rows=f"tensor<{'x'.join(['?', *map(str, table.shape[1:]), element])}>",
        element=f"tensor<{element}>",
        window=list(range(1, table.shape.rank)),
    )
    options = {"version": 9, "platforms": ["CUDA"], "disabled_checks": ["platform"]}
    (new,) = _tf.xla_call_module(
        [table.read(), ids, rows], module=module, Sout=[table.shape], Tout=[table.dtype], **options
    )
    table.assign(new)
