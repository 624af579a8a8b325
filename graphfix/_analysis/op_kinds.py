"""The one table of what each op is. An op that it does not list is unknown to every analysis.

Each op stands in one row, under its traits. The sets below are read from the table.

    broadcasts   each output element comes from the same place in the inputs, after NumPy's broadcasting
    aligned      the same, but the op has its own way to line its inputs up
    zero         gives 0 where all of its float inputs are 0
    linear       its slope does not depend on the inputs
    curved       its slope does, and has no jumps except at single points
    chain        its gradient is written as `upstream * f(x)`, with ordinary ops
    saturates    can give a finite value for an infinite input, and then has slope 0
    special      has poles or a limited domain, which the analyses know in no more detail
    underflows   is never 0, but falls off exponentially, and so rounds to 0 for inputs of ordinary size
    tangent      is 0 at 0, and near 0 is about as large as its input
    flat         no gradient passes through it
    moves        each output element is an element of the first input
    joins        each output element is an element of some float input, or zero
    reduces      takes a tensor and axes, and combines the elements along those axes

Any other trait is just the name of a family of ops.
"""

from collections import defaultdict

from graphfix._ir.graph import Node

_TABLE = {
    # Elementwise
    "broadcasts linear zero add": "Add AddV2",
    "broadcasts linear zero": "AddN Cast Sub",
    "broadcasts linear zero tangent": "Neg",
    "broadcasts zero": "Complex ComplexAbs Imag Real",
    "broadcasts zero tangent": "Conj LeakyRelu",
    "broadcasts": "Angle ClipByValue",
    "broadcasts zero clamp saturates": "Maximum Minimum Relu Relu6",
    "broadcasts curved zero": "DivNoNan Mul MulNoNan Sqrt SquaredDifference Xdivy Xlog1py Xlogy",
    "broadcasts curved zero tangent": "Elu Selu Softsign",
    "broadcasts curved zero saturates tangent": "Tanh",
    "broadcasts curved": "Atan2",
    "broadcasts curved saturates": "Pow Rsqrt",
    "broadcasts curved saturates underflows": "Exp Sigmoid Softplus",
    "broadcasts curved saturates division": "RealDiv",
    "broadcasts curved saturates division integer-division": "Div",
    "broadcasts curved saturates reciprocal": "Inv Reciprocal",
    "broadcasts curved chain zero": "Abs FresnelSin Square",
    "broadcasts curved chain zero tangent": "Asin Asinh Atanh BesselI1e BesselJ1 Dawsn Erfinv FresnelCos Sin Sinh Tan",
    "broadcasts curved chain zero saturates tangent": "Atan Erf Expm1",
    "broadcasts curved chain": "Acos Acosh BesselI0e BesselJ0 Cos Cosh Digamma Lgamma Ndtri",
    "broadcasts curved chain underflows": "Erfc",
    "broadcasts curved chain special": (
        "BesselI0 BesselK0 BesselK0e BesselK1 BesselK1e BesselY0 BesselY1 Betainc Expint Igamma Igammac Polygamma "
        "Spence Zeta"
    ),
    "broadcasts curved chain special zero": "BesselI1",
    "broadcasts curved chain special integer-division": "FloorMod",
    "broadcasts curved chain log": "Log",
    "broadcasts curved chain log zero tangent": "Log1p",
    "broadcasts integer-division": "FloorDiv Mod TruncateDiv TruncateMod",
    "broadcasts flat zero": "Ceil Floor Rint Round Sign ZerosLike",
    "broadcasts flat": "OnesLike",
    "broadcasts comparison": "Equal Greater GreaterEqual Less LessEqual NotEqual",
    "broadcasts finiteness": "IsFinite IsInf IsNan",
    "broadcasts logical": "BitwiseAnd BitwiseOr BitwiseXor LogicalAnd LogicalNot LogicalOr",
    "broadcasts select": "SelectV2",
    "aligned select": "Select",
    "aligned linear zero": "Identity",
    "aligned zero": "Snapshot",
    "aligned flat zero tangent": "PreventGradient StopGradient",
    "linear bias": "BiasAdd",
    # Rearranging
    "moves copies reshapes": "ExpandDims Reshape Squeeze Transpose",
    "moves copies": "BroadcastTo ReverseV2 Roll Tile",
    "moves picks": "Gather GatherNd GatherV2 Slice StridedSlice",
    "moves picks diagonal": "DiagPart MatrixDiagPart MatrixDiagPartV2 MatrixDiagPartV3",
    "joins": "ConcatV2 Pack",
    "joins overwrites": "MatrixBandPart MatrixSetDiagV3 TensorScatterUpdate",
    # Combining elements
    "reduces zero sum": "Mean Sum",
    "reduces zero extreme saturates": "Max Min",
    "reduces zero": "EuclideanNorm",
    "reduces": "All Any Prod",
    "segment-sum": "SegmentMean SegmentSum UnsortedSegmentSum",
    "window": "AvgPool AvgPool3D Cumsum MaxPool MaxPool3D MirrorPad Pad",
    "row-wise": "LogSoftmax",
    "row-wise underflows": "Softmax",
    "contraction": "BatchMatMul BatchMatMulV2 BatchMatMulV3 Einsum MatMul",
    "convolution": "Conv2D Conv3D DepthwiseConv2dNative",
    # Making tensors
    "flat": "Const OneHot",
}

_OPS_WITH: dict[str, set[str]] = defaultdict(set)
for _traits, _ops in _TABLE.items():
    for _trait in _traits.split():
        _OPS_WITH[_trait].update(_ops.split())


def _having(*traits: str) -> frozenset[str]:
    """The ops that have any of the traits."""
    assert _OPS_WITH.keys() >= set(traits)
    return frozenset().union(*(_OPS_WITH[trait] for trait in traits))


BROADCASTING = _having("broadcasts")
ELEMENTWISE = _having("broadcasts", "aligned")
KEEPS_ZERO = _having("zero")
LINEAR = _having("linear")
CURVED = _having("curved")
SMOOTH = _having("chain")
SPECIAL = _having("special")
SATURATING = _having("saturates")
BARRIERS = _having("flat")
UNDERFLOWING = _having("underflows")
LINEAR_AT_ZERO = _having("tangent")

ADDS = _having("add")
DIVISIONS = _having("division")
INTEGER_DIVISIONS = _having("integer-division")  # on integers, these raise an error for a divisor of 0
RECIPROCALS = _having("reciprocal")
LOGS = _having("log")
CLAMPS = _having("clamp")
SELECTS = _having("select")
COMPARISONS = _having("comparison")
FINITENESS_TESTS = _having("finiteness")

# The elementwise ops on real numbers through which a gradient passes.
DIFFERENTIABLE = LINEAR | CURVED | CLAMPS | SELECTS | {"LeakyRelu"}

MOVES = _having("moves")
COPIES = _having("copies")  # these keep every element
RESHAPES = _having("reshapes")  # these keep every element once
PICKS = _having("picks")  # these may leave elements out
DIAGONALS = _having("diagonal")
JOINS = _having("joins")
OVERWRITES = _having("overwrites")

REDUCTIONS = _having("reduces")
SUMS = _having("sum")
EXTREMES = _having("extreme")
SEGMENT_SUMS = _having("segment-sum")
WINDOWS = _having("window")  # these sum or pick among neighbours
ROW_WISE = _having("row-wise")
CONTRACTIONS = _having("contraction")
CONVOLUTIONS = _having("convolution")

# The gradients of PICKS put values among zeros. The number is the position of the input that holds the values.
SCATTERS = {"UnsortedSegmentSum": 0, "ScatterNd": 1, "StridedSliceGrad": 4, "Pad": 0, "MatrixDiagV3": 0, "Diag": 0}
# In a gradient these also fill with zeros, to undo an overwrite or a partition.
ZERO_FILLS = SCATTERS | dict.fromkeys(OVERWRITES, 0) | {"ParallelDynamicStitch": -1}
# Elementwise gradient ops. The number is the position of the upstream gradient, which the result is a multiple of.
FUSED_GRADIENTS = {f"{op}Grad": 1 for op in ("Inv", "Reciprocal", "Rsqrt", "Sigmoid", "Sqrt", "Tanh")}
FUSED_GRADIENTS |= {f"{op}Grad": 0 for op in ("Elu", "LeakyRelu", "Relu", "Relu6", "Selu", "Softplus", "Softsign")}


def is_reshape(node: Node) -> bool:
    """Whether the op keeps every element once. A slice such as `x[:, None]` does too."""
    if node.op != "StridedSlice":
        return node.op in RESHAPES
    whole = node.attr("begin_mask", 0) & node.attr("end_mask", 0)
    covered = whole | node.attr("new_axis_mask", 0) | node.attr("ellipsis_mask", 0)
    return bool(node.attr("new_axis_mask")) and covered + 1 == 1 << (node.inputs[1].shape.num_elements() or 0)
