"""The members of TensorFlow's classes through which a variable is reached. `hooks.missing` tries each by its effect."""

CALL = "call_flat"  # of AtomicFunction: every call of a traced function
REDUCE = "reduce"  # of Dataset
DATASET = "_variant_tensor"  # of Dataset: every use of a pipeline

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
