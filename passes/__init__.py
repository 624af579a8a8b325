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
from graphfix.passes.gradients.backward.marked_tanh import tanh_slope
from graphfix.passes.gradients.backward.shortcut import rare_fallback
from graphfix.passes.gradients.backward.tapes import no_gradient
from graphfix.passes.gradients.masks.clamped_power import clamped_power
from graphfix.passes.gradients.masks.masked_branch import masked_branch
from graphfix.passes.gradients.masks.masked_gradient import masked_gradient
from graphfix.passes.gradients.masks.minus_infinity import impossible_state, masked_logit
from graphfix.passes.gradients.masks.zero_factor import zero_factor
from graphfix.passes.gradients.masks.zero_weight import zero_weight
from graphfix.passes.gradients.norms.half_norm import half_precision
from graphfix.passes.gradients.norms.infinite_slope import infinite_slope
from graphfix.passes.gradients.norms.safe_norm import safe_angle, safe_norm, weighted_norm
from graphfix.passes.gradients.norms.unit_vector import inverse_norm, unit_vector
from graphfix.passes.gradients.overflow.after_overflow import after_overflow
from graphfix.passes.gradients.overflow.determinants import log_determinant
from graphfix.passes.gradients.overflow.rules import (
    hidden_tanh,
    log_across_calls,
    stable_log,
    stable_quotient,
    unstable_log,
)
from graphfix.passes.gradients.rounding.rules import expanded_distance, rounded_range
from graphfix.passes.gradients.singularities.rules import removable_singularity
from graphfix.passes.gradients.spectral.rules import matrix_function
from graphfix.passes.nonfinite.guard import nonfinite_guard
from graphfix.passes.nonfinite.side_effect_warnings import dead_assert, py_func
from graphfix.passes.sparse.allocator import keep_memory
from graphfix.passes.sparse.clipping.joined_gradients import joined_gradients
from graphfix.passes.sparse.clipping.repeated_ids import repeated_ids
from graphfix.passes.sparse.clipping.sparse_clipping import sparse_check, sparse_clipping
from graphfix.passes.sparse.kernels.native_merge import native_merge
from graphfix.passes.sparse.lookups.hidden_lookups import hidden_lookup
from graphfix.passes.sparse.lookups.moved_tables import moved_table
from graphfix.passes.sparse.lookups.per_example import per_example_gradients
from graphfix.passes.sparse.lookups.sparse_branches import sparse_branches
from graphfix.passes.sparse.lookups.sparse_lookup import sparse_lookup
from graphfix.passes.sparse.lookups.sparse_loops import sparse_loops
from graphfix.passes.sparse.lookups.transformed_tables import shifted_gradient, transformed_table
from graphfix.passes.sparse.lookups.zero_penalty import zero_penalty
from graphfix.passes.sparse.shims.replicas import sparse_all_reduce
from graphfix.passes.sparse.updates.dense_copy import dense_copy
from graphfix.passes.sparse.updates.native_choice import native_kernels
from graphfix.passes.sparse.updates.scalar_choices import scalar_choice
from graphfix.passes.sparse.updates.sparse_apply import sparse_apply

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
    log_determinant,
    stable_log,
    stable_quotient,
    half_precision,
    masked_logit,
    impossible_state,
    clamped_power,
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
    hidden_lookup,
    sparse_loops,
    per_example_gradients,
    joined_gradients,
    moved_table,
    shifted_gradient,
    transformed_table,
    sparse_check,
    sparse_branches,
    sparse_clipping,
    replace(scalar_choice, runs_last=True),
    replace(sparse_apply, runs_last=True),  # it must see each gradient as sparse as the rules above can make it
    native_kernels,
    keep_memory,
    sparse_lookup,
    dense_copy,

    # Stage.TARGET: what a device needs
    missing_kernel,
    missing_gather_kernel,
    missing_bfloat16_kernel,
    known_height,
    current_table,
    after_overflow,
    rare_fallback,
    native_merge,
    portable_ops,
    host_trip,
)  # fmt: skip
