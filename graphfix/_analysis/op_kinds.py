"""The families of floating-point ops that the range and gradient analyses know."""

from graphfix._ir.graph import Node


def _ops(names: str) -> frozenset[str]:
    return frozenset(names.split())


SELECTS = _ops("Select SelectV2")
ADDS = _ops("Add AddV2")
DIVISIONS = _ops("RealDiv Div")
RECIPROCALS = _ops("Reciprocal Inv")
LOGS = _ops("Log Log1p")
CLAMPS = _ops("Maximum Minimum Relu Relu6")
ROW_WISE = _ops("Softmax LogSoftmax")
CONTRACTIONS = _ops("MatMul BatchMatMul BatchMatMulV2 BatchMatMulV3 Einsum")
COMPARISONS = _ops("Less LessEqual Greater GreaterEqual Equal NotEqual")

# Each element of the output is an element of the first input.
RESHAPES = _ops("Reshape ExpandDims Squeeze Transpose")
COPIES = RESHAPES | _ops("Tile BroadcastTo ReverseV2 Roll")
PICKS = _ops("Gather GatherV2 GatherNd StridedSlice Slice DiagPart MatrixDiagPart MatrixDiagPartV2 MatrixDiagPartV3")
MOVES = COPIES | PICKS

# Each element of the output is an element of some floating input, or for a band, zero.
OVERWRITES = _ops("MatrixBandPart MatrixSetDiagV3 TensorScatterUpdate")
JOINS = OVERWRITES | _ops("Pack ConcatV2")

SUMS = _ops("Sum Mean")
SEGMENT_SUMS = _ops("UnsortedSegmentSum SegmentSum SegmentMean")
EXTREMES = _ops("Max Min")
WINDOWS = _ops("Cumsum AvgPool AvgPool3D MaxPool MaxPool3D Pad MirrorPad")  # sums or picks among neighbours
CONVOLUTIONS = _ops("Conv2D Conv3D DepthwiseConv2dNative")

# Elementwise, with a slope that does not depend on the input's size.
LINEAR = ADDS | _ops("Sub Neg AddN Cast BiasAdd Identity")

# Elementwise, with a gradient of the form `upstream * f(x)`.
SMOOTH = _ops(
    "Abs Acos Acosh Asin Asinh Atan Atanh Cos Cosh Digamma Erf Erfc Erfinv Expm1 Lgamma Log Log1p Ndtri Sin Sinh "
    "Square Tan"
)
CURVED = (
    SMOOTH
    | DIVISIONS
    | RECIPROCALS
    | _ops("Mul MulNoNan DivNoNan Pow SquaredDifference Xlogy Xlog1py Xdivy Atan2 Exp Sqrt Rsqrt Sigmoid Tanh")
    | _ops("Softplus Softsign Elu Selu")
)
ELEMENTWISE = LINEAR | CURVED | CLAMPS | SELECTS | _ops("LeakyRelu")

# These can give a finite value for an infinite input, and then have slope 0.
SATURATING = CLAMPS | EXTREMES | DIVISIONS | RECIPROCALS | _ops("Exp Expm1 Tanh Sigmoid Softplus Atan Erf Rsqrt Pow")

# These put their values among zeros: they are the gradients of PICKS. The number is the input that holds the values.
SCATTERS = {"UnsortedSegmentSum": 0, "ScatterNd": 1, "StridedSliceGrad": 4, "Pad": 0, "MatrixDiagV3": 0, "Diag": 0}
# In a gradient, so do these: they undo an overwrite or a partition.
ZERO_FILLS = SCATTERS | dict.fromkeys(OVERWRITES, 0) | {"ParallelDynamicStitch": -1}

# No gradient passes through these.
BARRIERS = _ops("StopGradient PreventGradient ZerosLike OnesLike OneHot Const Sign Floor Ceil Round Rint")


def is_reshape(node: Node) -> bool:
    """Whether every element is kept once, as also in `x[:, None]`."""
    if node.op != "StridedSlice":
        return node.op in RESHAPES
    whole = node.attr("begin_mask", 0) & node.attr("end_mask", 0)
    covered = whole | node.attr("new_axis_mask", 0) | node.attr("ellipsis_mask", 0)
    return bool(node.attr("new_axis_mask")) and covered + 1 == 1 << (node.inputs[1].shape.num_elements() or 0)
