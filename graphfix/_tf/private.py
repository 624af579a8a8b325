"""The private attributes of TensorFlow and Keras objects that graphfix uses, each under a name of its own.

`private.functions(graph)` reads `graph._functions`. If a later release drops an attribute, using it raises an error
that names it, and `graphfix doctor` finds it beforehand by looking on a sample of its owner.
"""

import importlib
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from graphfix._errors import unsupported


@dataclass(frozen=True)
class Attribute:
    owner: str  # a key of `_samples`
    name: str

    def __call__(self, item: Any) -> Any:
        try:
            return getattr(item, self.name)
        except AttributeError:
            raise unsupported(f"{type(item).__name__}.{self.name}", tf.__version__) from None

    def get(self, item: Any, default: Any = None) -> Any:
        """For an item that may be of another kind than the owner."""
        return getattr(item, self.name, default)

    def set(self, item: Any, value: Any) -> None:
        self(item)  # assigning to a name that TensorFlow no longer reads would fail silently
        setattr(item, self.name, value)


autograph = Attribute("Function", "_autograph")
autograph_options = Attribute("Function", "_experimental_autograph_options")
call = Attribute("Function", "_call")
clone = Attribute("Function", "_clone")
created_variables = Attribute("Function", "_created_variables")
function_attributes = Attribute("Function", "_attributes")  # with those of `experimental_implements`
generate_tracing_options = Attribute("Function", "_generate_tracing_options")
get_concrete_function = Attribute("Function", "_get_concrete_function_garbage_collected")
initialize = Attribute("Function", "_initialize")
jit_compile = Attribute("Function", "_jit_compile")
no_variable_creation_config = Attribute("Function", "_no_variable_creation_config")
variable_creation_config = Attribute("Function", "_variable_creation_config")
reduce_retracing = Attribute("Function", "_reduce_retracing")

arg_keywords = Attribute("ConcreteFunction", "_arg_keywords")
call_flat = Attribute("ConcreteFunction", "_call_flat")
captured_inputs = Attribute("ConcreteFunction", "_captured_inputs")
get_gradient_function = Attribute("ConcreteFunction", "_get_gradient_function")
inference_function = Attribute("ConcreteFunction", "_inference_function")
num_positional_args = Attribute("ConcreteFunction", "_num_positional_args")

context_handle = Attribute("Context", "_handle")

cached_graph = Attribute("AtomicFunction", "_cached_graph")

add_function_recursive = Attribute("FuncGraph", "_add_function_recursive")
create_op = Attribute("FuncGraph", "_create_op_internal")
fallback_outer_graph = Attribute("FuncGraph", "_fallback_outer_graph")
functions = Attribute("FuncGraph", "_functions")
output_names = Attribute("FuncGraph", "_output_names")
weak_variables = Attribute("FuncGraph", "_weak_variables")

c_op = Attribute("Operation", "_c_op")
gradient_function = Attribute("Operation", "_gradient_function")
is_stateful = Attribute("Operation", "_is_stateful")
operation_id = Attribute("Operation", "_id")
set_attr = Attribute("Operation", "_set_attr")
update_input = Attribute("Operation", "_update_input")

handle = Attribute("Variable", "_handle")
shape_tuple = Attribute("handle", "_shape_tuple")
tensor_id = Attribute("handle", "_id")  # counts up as tensors are made
handle_data = Attribute("handle", "_handle_data")
distributed_container = Attribute("mirrored handle", "_distributed_container")
dataset_functions = Attribute("Dataset", "_functions")
dataset_inputs = Attribute("Dataset", "_inputs")
dataset_tensor = Attribute("Dataset", "_variant_tensor_attr")
dataset_data = Attribute("Dataset of tensors", "_tensors")
iterated_dataset = Attribute("Iterator", "_dataset")
iterator_resource = Attribute("Iterator", "_iterator_resource")
multi_device_resource = Attribute("multi-device iterator", "_multi_device_iterator_resource")
worker_iterator = Attribute("worker's iterator", "_iterator")
replica_values = Attribute("PerReplica", "_values")
replicas_in_sync = Attribute("StrategyExtended", "_num_replicas_in_sync")
registry = Attribute("Registry", "_registry")

keras_value = Attribute("keras.Variable", "_value")
keras_trainable_variables = Attribute("keras.Optimizer", "_trainable_variables")
keras_variable_indices = Attribute("keras.Optimizer", "_trainable_variables_indices")
keras_learning_rate = Attribute("keras.Optimizer", "_learning_rate")
keras_metrics = Attribute("keras.CompileMetrics", "_user_metrics")
keras_weighted_metrics = Attribute("keras.CompileMetrics", "_user_weighted_metrics")
keras_variable_key = Attribute("keras.Optimizer", "_var_key")
tf_keras_variable_indices = Attribute("tf_keras.Optimizer", "_index_dict")
tf_keras_update = Attribute("tf_keras.Optimizer", "_update_step")


def missing() -> list[str]:
    """The attributes that this release of TensorFlow or Keras lacks."""
    samples = _samples()
    attributes = [item for item in globals().values() if isinstance(item, Attribute)]
    return [f"{a.owner}.{a.name}" for a in attributes if a.owner in samples and not hasattr(samples[a.owner], a.name)]


def _samples() -> dict[str, Any]:
    from graphfix import _tf

    variable = tf.Variable([1.0])
    function = _tf.function(lambda: variable + 1, autograph=False)
    concrete = function.get_concrete_function()
    worker = _tf.WorkerIterator(tf.data.Dataset.range(1), "/device:CPU:0", ["/device:CPU:0"])
    samples = {
        "Context": _tf.context.context(),
        "Function": function,
        "ConcreteFunction": concrete,
        "AtomicFunction": inference_function.get(concrete),
        "FuncGraph": concrete.graph,
        "Operation": concrete.outputs[0].op,
        "Variable": variable,
        "handle": variable.handle,
        "Dataset": tf.data.Dataset.range(1),
        "Iterator": iter(tf.data.Dataset.range(1)),
        "Dataset of tensors": tf.data.Dataset.from_tensors(0),
        "worker's iterator": worker,
        "multi-device iterator": worker_iterator.get(worker),
        "PerReplica": _tf.PerReplica([1.0]),
        "StrategyExtended": tf.distribute.get_strategy().extended,
        "Registry": _tf.ops.gradient_registry,
    }
    keras = importlib.import_module("keras")
    if keras.backend.backend() == "tensorflow":
        samples |= {"keras.Variable": keras.Variable([1.0]), "keras.Optimizer": keras.optimizers.SGD()}
    return samples
