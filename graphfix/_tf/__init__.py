"""Every private name of TensorFlow and Keras that graphfix uses, so that a new release breaks one folder."""

import contextlib
from collections.abc import Iterator

import tensorflow as tf

from graphfix._errors import unsupported

try:
    from tensorflow.compiler.tf2xla.ops.gen_xla_ops import xla_call_module
    from tensorflow.core.framework.attr_value_pb2 import AttrValue
    from tensorflow.core.framework.function_pb2 import FunctionDef
    from tensorflow.core.framework.graph_debug_info_pb2 import GraphDebugInfo
    from tensorflow.core.framework.graph_pb2 import GraphDef
    from tensorflow.core.function import trace_type
    from tensorflow.core.protobuf.meta_graph_pb2 import AssetFileDef
    from tensorflow.core.protobuf.saved_model_pb2 import SavedModel
    from tensorflow.python import pywrap_tfe
    from tensorflow.python.autograph.core import ag_ctx
    from tensorflow.python.autograph.impl import api as autograph_api
    from tensorflow.python.autograph.impl.conversion import is_allowlisted
    from tensorflow.python.autograph.operators import control_flow as autograph_flow
    from tensorflow.python.autograph.operators.conditional_expressions import if_exp as autograph_if_exp
    from tensorflow.python.autograph.operators.variables import Undefined, UndefinedReturnValue
    from tensorflow.python.client.pywrap_tf_session import TF_SetOpStackTrace
    from tensorflow.python.data.ops.dataset_ops import DatasetV2
    from tensorflow.python.data.ops.dataset_ops import _VariantDataset as VariantDataset
    from tensorflow.python.data.ops.multi_device_iterator_ops import OwnedMultiDeviceIterator
    from tensorflow.python.distribute.input_lib import _SingleWorkerOwnedDatasetIterator as WorkerIterator
    from tensorflow.python.distribute.values import PerReplica
    from tensorflow.python.eager import context, execute, record
    from tensorflow.python.eager.core import _NotOkStatusException as NotOkStatusException
    from tensorflow.python.eager.core import _status_to_exception as status_to_exception
    from tensorflow.python.eager.polymorphic_function import (
        atomic_function,
        function_context,
        function_type_utils,
        tracing_compilation,
    )
    from tensorflow.python.eager.polymorphic_function.concrete_function import ConcreteFunction
    from tensorflow.python.eager.polymorphic_function.polymorphic_function import Function, function
    from tensorflow.python.framework import func_graph, kernels, meta_graph, op_def_registry, ops
    from tensorflow.python.framework.auto_control_deps import AutomaticControlDependencies
    from tensorflow.python.framework.composite_tensor import CompositeTensor
    from tensorflow.python.framework.func_graph import FuncGraph
    from tensorflow.python.framework.function_def_to_graph import function_def_to_graph
    from tensorflow.python.ops import control_flow_util, handle_data_util, resource_variable_ops
    from tensorflow.python.ops.control_flow_v2_func_graphs import WhileBodyFuncGraph
    from tensorflow.python.saved_model import save_context
    from tensorflow.python.saved_model.pywrap_saved_model import fingerprinting
    from tensorflow.python.util import tf_decorator, tf_stack
except ImportError as error:
    raise unsupported(f"a private module or name ({error})", tf.__version__) from error


@contextlib.contextmanager
def without_op_callbacks() -> Iterator[None]:
    """Keep `enable_check_numerics` and tfdbg off graphfix's own ops, which use infinities on purpose."""
    state = context.context()
    before, state.invoking_op_callbacks = state.invoking_op_callbacks, True
    try:
        yield
    finally:
        state.invoking_op_callbacks = before
