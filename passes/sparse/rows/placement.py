"""Where a table lives, and so where the work on its rows belongs."""

import tensorflow as tf

from graphfix import _tf
from graphfix._analysis.base import Facts
from graphfix._analysis.effects import holds
from graphfix._analysis.variables import outermost
from graphfix._engine.options import Options
from graphfix._ir.calls import is_compiled
from graphfix._ir.edit import Edit
from graphfix._ir.graph import Node, Value
from graphfix.passes.sparse.rows import costs


def is_remote(handle: Value, facts: Facts) -> bool:
    """Whether a variable is on another machine than the step, so that other workers may use it at any moment."""
    node = outermost(handle, facts).node
    if node.binding is None:
        return tf.DeviceSpec.from_string(node.device).job == "ps"
    home, here = (tf.DeviceSpec.from_string(device) for device in (node.binding.device, facts[_Here].device))
    return (home.job, home.task) != (here.job, here.task)


def costs_for(handle: Value, facts: Facts, options: Options) -> costs.Costs:
    """Those of the kind of device that the variable is on."""
    node = outermost(handle, facts).node
    device = node.device if node.binding is None else node.binding.device
    on_gpu = options.target == "gpu" or tf.DeviceSpec.from_string(device).device_type == "GPU"
    return costs.GPU if on_gpu else costs.CPU


def shape_of(handle: Value, facts: Facts) -> tf.TensorShape:
    """The shape of a captured variable, which a step that only gathers and scatters does not show."""
    binding = outermost(handle, facts).node.binding
    return tf.TensorShape(None) if binding is None else shape_behind(binding)


def shape_behind(handle: tf.Tensor) -> tf.TensorShape:
    known = getattr(_tf.resource_variable_ops.get_eager_safe_handle_data(handle), "shape_and_type", ())
    return tf.TensorShape(known[0].shape if known else None)


def colocate(edit: Edit, handle: Value, facts: Facts, since: int = 0) -> None:
    """Put an edit's new ops on the device of their table. TensorFlow does that only for ops that take its handle."""
    node = outermost(handle, facts).node
    home = node.device if node.binding is None else node.binding.device
    if not home or is_remote(handle, facts):
        return
    # An op that would run there anyway names no device, so that an exported step can run on another machine.
    default = "" if node.binding is None else facts[_Here].device
    for new in edit.created_since(since):
        asked = next((owner.device for owner in (new, *facts.sites.enclosing(new.graph)) if owner.device), default)
        # The caller's `tf.device` would move a compiled call away from the table. No export holds such a call.
        if (asked != home or holds(new, _compiles_on_variables)) and "_class" not in new.attrs:
            new.graph.assign(new, "device", home)


def _compiles_on_variables(node: Node) -> bool:
    return is_compiled(node) and any(value.dtype == tf.resource for value in node.inputs)


class _Here:
    """Where this process runs an op that asks for no device."""

    def __init__(self, facts: Facts) -> None:
        with tf.init_scope(), _tf.context.eager_mode(), tf.device(None):
            self.device = tf.raw_ops.ZerosLike(x=0.0).device
