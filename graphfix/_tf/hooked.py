"""The members of TensorFlow through which a variable is reached. `hooks.missing` tries each by its effect."""

CALL = "call_flat"  # of AtomicFunction: every call of a traced function
FAST_OP = "TFE_Py_FastPathExecute"  # of pywrap_tfe: an eager op, given (context, op, name, *inputs, *attrs)
SLOW_OP = "TFE_Py_Execute"  # of pywrap_tfe: one whose inputs Python converted, given (context, device, op, inputs, ...)

# The methods of a variable whose names begin like this read it, write it, or return an alias of it.
VARIABLE_METHODS = (
    "_lazy_read",
    "_read_variable_op",
    "_strided_slice_assign",
    "assign",
    "batch_scatter_",
    "gather_nd",
    "scatter_",
    "sparse_read",
)
