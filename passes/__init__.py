"""The one list of rules, in the order in which they run. The rules of a stage repeat until none finds more to do."""

from dataclasses import replace

from graphfix._engine.rules import Rule
from graphfix.passes.conditionals.loop_condition import loop_condition
from graphfix.passes.conditionals.select_conditional import select_conditional
from graphfix.passes.conditionals.select_switch_merge import select_switch_merge
from graphfix.passes.devices.constant_tables import current_table, known_height
from graphfix.passes.devices.host_trip import host_trip
from graphfix.passes.devices.lazy_update import lazy_update
from graphfix.passes.devices.missing_kernel import missing_bfloat16_kernel, missing_gather_kernel, missing_kernel
from graphfix.passes.devices.portable_ops import portable_ops
from graphfix.passes.gradients.formulas.marked_tanh import tanh_slope
from graphfix.passes.gradients.formulas.overflow import (
    hidden_tanh,
    log_across_calls,
    stable_log,
    stable_quotient,
    unstable_log,
)
from graphfix.passes.gradients.formulas.rounding import expanded_distance, rounded_range
from graphfix.passes.gradients.formulas.shortcut import rare_fallback
from graphfix.passes.gradients.formulas.singularities import removable_singularity
from graphfix.passes.gradients.formulas.spectral import matrix_function
from graphfix.passes.gradients.gradient_hazards import infinite_slope
from graphfix.passes.gradients.masked_branch import masked_branch
from graphfix.passes.gradients.masked_gradient import masked_gradient
from graphfix.passes.gradients.safe_norm import safe_angle, safe_norm, weighted_norm
from graphfix.passes.gradients.tapes import no_gradient
from graphfix.passes.gradients.unit_vector import inverse_norm, unit_vector
from graphfix.passes.gradients.zero_factor import zero_factor
from graphfix.passes.gradients.zero_weight import zero_weight
from graphfix.passes.nonfinite.guard import nonfinite_guard
from graphfix.passes.nonfinite.side_effect_warnings import dead_assert, py_func
from graphfix.passes.sparse.dense_copy import dense_copy
from graphfix.passes.sparse.joined_gradients import joined_gradients
from graphfix.passes.sparse.moved_tables import moved_table
from graphfix.passes.sparse.repeated_ids import repeated_ids
from graphfix.passes.sparse.shims.replicas import sparse_all_reduce
from graphfix.passes.sparse.sparse_branches import sparse_branches
from graphfix.passes.sparse.sparse_clipping import sparse_check, sparse_clipping
from graphfix.passes.sparse.sparse_lookup import sparse_lookup
from graphfix.passes.sparse.sparse_loops import sparse_loops
from graphfix.passes.sparse.transformed_tables import shifted_gradient, transformed_table
from graphfix.passes.sparse.updates.sparse_apply import sparse_apply
from graphfix.passes.sparse.zero_penalty import zero_penalty

RULES: tuple[Rule, ...] = (
    # Stage.MEANING: what the step computes
    select_conditional,
    select_switch_merge,
    loop_condition,

    zero_penalty,  # before the gradient rules, which would look at the term and its gradient
    no_gradient,
    log_across_calls,
    matrix_function,
    removable_singularity,
    rounded_range,
    expanded_distance,
    stable_log,
    stable_quotient,
    unit_vector,
    inverse_norm,
    zero_weight,
    safe_norm,
    safe_angle,
    masked_gradient,
    weighted_norm,
    zero_factor,
    masked_branch,
    infinite_slope,
    hidden_tanh,
    unstable_log,

    nonfinite_guard,  # it works on the plain dense update

    sparse_all_reduce,
    repeated_ids,
    lazy_update,

    dead_assert,
    py_func,

    # Stage.SPEED: the same results for less work
    tanh_slope,
    sparse_loops,
    joined_gradients,
    moved_table,
    shifted_gradient,
    transformed_table,
    sparse_check,
    sparse_branches,
    sparse_clipping,
    replace(sparse_apply, waits=True),  # it must see each gradient as sparse as the rules above can make it
    sparse_lookup,
    dense_copy,

    # Stage.TARGET: what a device needs
    missing_kernel,
    missing_gather_kernel,
    missing_bfloat16_kernel,
    known_height,
    current_table,
    rare_fallback,
    portable_ops,
    host_trip,
)  # fmt: skip
