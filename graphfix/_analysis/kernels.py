"""What TensorFlow's kernel registry says about a node, and where the node will run."""

import enum
import functools
from typing import Any

import tensorflow as tf

from graphfix import _tf
from graphfix._analysis.base import Facts
from graphfix._engine.options import Options
from graphfix._errors import GraphfixError
from graphfix._ir.graph import Node
from graphfix._ir.ops import op_def
from graphfix._tf.eager import eagerly


class Target(enum.Enum):
    CPU = "CPU"
    GPU = "GPU"
    XLA = "XLA"


def target_of(node: Node, facts: Facts, options: Options) -> Target:
    """An op runs where its variable lives, or else where it was pinned, or else on the best device there is."""
    if options.target == "xla" or facts.sites.compiles(node):
        return Target.XLA
    if options.target == "gpu" and not _knows_gpu():
        raise GraphfixError("This build of TensorFlow has no GPU kernels, so it cannot rewrite for the target gpu.")
    if options.target == "cpu" or not _knows_gpu():
        return Target.CPU
    here = options.target == "auto" and not options.offline
    for device in devices_of(node, facts, live=here):
        if kind := tf.DeviceSpec.from_string(device).device_type:
            return Target.GPU if kind == "GPU" else Target.CPU
    return Target.GPU if options.target == "gpu" or (here and tf.config.list_logical_devices("GPU")) else Target.CPU


def devices_of(node: Node, facts: Facts, live: bool = True) -> list[str]:
    """The devices that bear on a node's placement, strongest first. `live` includes those of captured variables."""
    handles = [facts.root(value).node for value in node.inputs if value.dtype == tf.resource]
    if handles:  # TensorFlow moves such an op to its variable, whatever the op asks for
        devices = [
            handle.binding.device if live and handle.binding is not None else handle.device for handle in handles
        ]
        return [device for device in devices if device]
    return [owner.device for owner in (node, *facts.sites.enclosing(node.graph)) if owner.device]


def has_kernel(node: Node, target: Target) -> bool:
    """Whether the target can run the node's op with its dtypes."""
    if target is Target.XLA:
        return all(find_kernel(node, backend) is not None for backend in _xla_backends())
    return find_kernel(node, target.value) is not None


def find_kernel(node: Node, device_type: str) -> Any | None:
    """The KernelDef that TensorFlow would pick. A kernel for DEFAULT serves every device, but not XLA."""
    label = node.attr("_kernel", "")
    for kind in (device_type,) if device_type.endswith("_JIT") else (device_type, "DEFAULT"):
        for kernel in _registered(node.op, kind):
            if kernel.label == label and all(_satisfies(node, constraint) for constraint in kernel.constraint):
                return kernel
    return None


def type_names(node: Node) -> list[str]:
    """The dtypes among a node's attributes, for a message."""
    values = (node.attr(name) for name in sorted(node.attrs) if not name.startswith("_"))
    return list(dict.fromkeys(value.name for value in values if isinstance(value, tf.DType)))


def _satisfies(node: Node, constraint: Any) -> bool:
    allowed = constraint.allowed_values.list
    value = node.attrs.get(constraint.name)
    if value is None:  # a SavedModel leaves defaults out
        definition: Any = op_def(node.op)
        value = next(attr.default_value for attr in definition.attr if attr.name == constraint.name)
    kind = value.WhichOneof("value")
    if kind == "list":
        return set(value.list.type) <= set(allowed.type)
    return kind in ("type", "s", "i", "b") and getattr(value, kind) in getattr(allowed, kind)


@functools.cache
def _registered(op: str, device_type: str) -> list[Any]:
    kernels = _tf.kernels.get_registered_kernels_for_op(op).kernel
    return [kernel for kernel in kernels if kernel.device_type == device_type]


def _knows_gpu() -> bool:
    return bool(_registered("MatMul", "GPU"))


@functools.cache
def _xla_backends() -> list[str]:
    """XLA registers its kernels when it first compiles something."""
    with eagerly(), tf.device("CPU:0"):
        _tf.function(lambda: tf.constant(0), jit_compile=True, autograph=False)()
    return [backend for backend in ("XLA_CPU_JIT", "XLA_GPU_JIT") if _registered("MatMul", backend)]
