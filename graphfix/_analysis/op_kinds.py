"""The one table of what each op is. An op that it does not list is unknown to every analysis.

Each op has one row, which lists its traits. The sets below are read from the table.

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
    exponential  grows exponentially
    explodes     grows faster than any power, in another way
    logarithmic  where it is infinite, it grows only as a log does
    levels-off   nears a finite limit exponentially fast, at one end or both
    s-shaped     is one-to-one and bounded, so that in floats it is flat at both ends
    never-flat   its slope is not 0 at any finite input
    risky        its value or slope is not finite for some ordinary inputs, so an unused branch must not get those
    fused-gradient  its gradient is one op, named `<op>Grad`. With from-output, that op takes this one's result
    flat         no gradient passes through it
    moves        each output element is an element of the first input
    joins        each output element is an element of some float input, or zero
    reduces      takes a tensor and axes, and combines the elements along those axes

Any other trait is just the name of a family of ops.
"""

from collections import defaultdict

_TABLE = {
    # Elementwise
    "Abs": "broadcasts curved chain zero magnitude",
    "Acos": "broadcasts curved chain never-flat risky arc",
    "Acosh": "broadcasts curved chain",
    "Add": "broadcasts linear zero add total",
    "AddN": "broadcasts linear zero total",
    "AddV2": "broadcasts linear zero add total",
    "Angle": "broadcasts",
    "Asin": "broadcasts curved chain zero tangent never-flat risky arc",
    "Asinh": "broadcasts curved chain zero tangent",
    "Atan": "broadcasts curved chain zero saturates tangent s-shaped",
    "Atan2": "broadcasts curved",
    "Atanh": "broadcasts curved chain zero tangent never-flat risky",
    "BesselI0": "broadcasts curved chain special",
    "BesselI0e": "broadcasts curved chain",
    "BesselI1": "broadcasts curved chain special zero",
    "BesselI1e": "broadcasts curved chain zero tangent",
    "BesselJ0": "broadcasts curved chain",
    "BesselJ1": "broadcasts curved chain zero tangent",
    "BesselK0": "broadcasts curved chain special",
    "BesselK0e": "broadcasts curved chain special",
    "BesselK1": "broadcasts curved chain special",
    "BesselK1e": "broadcasts curved chain special",
    "BesselY0": "broadcasts curved chain special",
    "BesselY1": "broadcasts curved chain special",
    "Betainc": "broadcasts curved chain special",
    "BiasAdd": "linear bias",
    "BitwiseAnd": "broadcasts logical",
    "BitwiseOr": "broadcasts logical",
    "BitwiseXor": "broadcasts logical",
    "Cast": "broadcasts linear zero",
    "Ceil": "broadcasts flat zero",
    "ClipByValue": "broadcasts",
    "Complex": "broadcasts zero",
    "ComplexAbs": "broadcasts zero magnitude",
    "Conj": "broadcasts zero tangent",
    "Cos": "broadcasts curved chain",
    "Cosh": "broadcasts curved chain exponential risky",
    "Dawsn": "broadcasts curved chain zero tangent",
    "Digamma": "broadcasts curved chain risky",
    "Div": "broadcasts curved saturates division integer-division",
    "DivNoNan": "broadcasts curved zero",
    "Elu": "broadcasts curved zero tangent fused-gradient",
    "Equal": "broadcasts comparison",
    "Erf": "broadcasts curved chain zero saturates tangent levels-off s-shaped",
    "Erfc": "broadcasts curved chain underflows s-shaped",
    "Erfinv": "broadcasts curved chain zero tangent risky",
    "Exp": "broadcasts curved saturates underflows exponential levels-off risky",
    "Expint": "broadcasts curved chain special",
    "Expm1": "broadcasts curved chain zero saturates tangent exponential levels-off risky",
    "Floor": "broadcasts flat zero",
    "FloorDiv": "broadcasts integer-division",
    "FloorMod": "broadcasts curved chain special integer-division",
    "FresnelCos": "broadcasts curved chain zero tangent",
    "FresnelSin": "broadcasts curved chain zero",
    "Greater": "broadcasts comparison",
    "GreaterEqual": "broadcasts comparison",
    "Identity": "aligned linear zero",
    "Igamma": "broadcasts curved chain special",
    "Igammac": "broadcasts curved chain special",
    "Imag": "broadcasts zero",
    "Inv": "broadcasts curved saturates reciprocal never-flat fused-gradient from-output",
    "IsFinite": "broadcasts finiteness",
    "IsInf": "broadcasts finiteness",
    "IsNan": "broadcasts finiteness",
    "LeakyRelu": "broadcasts zero tangent fused-gradient",
    "Less": "broadcasts comparison",
    "LessEqual": "broadcasts comparison",
    "Lgamma": "broadcasts curved chain logarithmic explodes risky",
    "Log": "broadcasts curved chain log logarithmic never-flat risky",
    "Log1p": "broadcasts curved chain log zero tangent logarithmic never-flat risky",
    "LogicalAnd": "broadcasts logical",
    "LogicalNot": "broadcasts logical",
    "LogicalOr": "broadcasts logical",
    "Maximum": "broadcasts zero clamp saturates",
    "Minimum": "broadcasts zero clamp saturates",
    "Mod": "broadcasts integer-division",
    "Mul": "broadcasts curved zero product",
    "MulNoNan": "broadcasts curved zero product",
    "Ndtri": "broadcasts curved chain risky",
    "Neg": "broadcasts linear zero tangent",
    "NotEqual": "broadcasts comparison",
    "OnesLike": "broadcasts flat constant",
    "Polygamma": "broadcasts curved chain special",
    "Pow": "broadcasts curved saturates risky root",
    "PreventGradient": "aligned flat zero tangent",
    "Real": "broadcasts zero",
    "RealDiv": "broadcasts curved saturates division",
    "Reciprocal": "broadcasts curved saturates reciprocal never-flat risky fused-gradient from-output",
    "Relu": "broadcasts zero clamp saturates fused-gradient",
    "Relu6": "broadcasts zero clamp saturates fused-gradient",
    "Rint": "broadcasts flat zero",
    "Round": "broadcasts flat zero",
    "Rsqrt": "broadcasts curved saturates never-flat risky fused-gradient from-output",
    "Select": "aligned select",
    "SelectV2": "broadcasts select",
    "Selu": "broadcasts curved zero tangent fused-gradient",
    "Sigmoid": "broadcasts curved saturates underflows levels-off s-shaped fused-gradient from-output",
    "Sign": "broadcasts flat zero",
    "Sin": "broadcasts curved chain zero tangent",
    "Sinh": "broadcasts curved chain zero tangent exponential risky",
    "Snapshot": "aligned zero",
    "Softplus": "broadcasts curved saturates underflows levels-off fused-gradient",
    "Softsign": "broadcasts curved zero tangent s-shaped fused-gradient",
    "Spence": "broadcasts curved chain special",
    "Sqrt": "broadcasts curved zero never-flat risky root fused-gradient from-output",
    "Square": "broadcasts curved chain zero square",
    "SquaredDifference": "broadcasts curved zero square",
    "StopGradient": "aligned flat zero tangent",
    "Sub": "broadcasts linear zero total",
    "Tan": "broadcasts curved chain zero tangent",
    "Tanh": "broadcasts curved zero saturates tangent levels-off s-shaped fused-gradient from-output",
    "TruncateDiv": "broadcasts integer-division",
    "TruncateMod": "broadcasts integer-division",
    "Xdivy": "broadcasts curved zero",
    "Xlog1py": "broadcasts curved zero logarithmic",
    "Xlogy": "broadcasts curved zero logarithmic",
    "ZerosLike": "broadcasts flat zero constant",
    "Zeta": "broadcasts curved chain special",
    # Rearranging
    "BroadcastTo": "moves copies",
    "ConcatV2": "joins stacks",
    "DiagPart": "moves picks diagonal",
    "ExpandDims": "moves copies reshapes",
    "Gather": "moves picks gather",
    "GatherNd": "moves picks gather",
    "GatherV2": "moves picks gather",
    "MatrixBandPart": "joins overwrites",
    "MatrixDiagPart": "moves picks diagonal",
    "MatrixDiagPartV2": "moves picks diagonal",
    "MatrixDiagPartV3": "moves picks diagonal",
    "MatrixSetDiagV3": "joins overwrites",
    "Pack": "joins stacks",
    "Reshape": "moves copies reshapes",
    "ReverseV2": "moves copies",
    "Roll": "moves copies",
    "Slice": "moves picks",
    "Split": "splits",
    "SplitV": "splits",
    "Squeeze": "moves copies reshapes",
    "StridedSlice": "moves picks",
    "TensorScatterUpdate": "joins overwrites",
    "Tile": "moves copies",
    "Transpose": "moves copies reshapes",
    "Unpack": "splits",
    # Combining elements
    "All": "reduces",
    "Any": "reduces",
    "AvgPool": "window",
    "AvgPool3D": "window",
    "BatchMatMul": "contraction",
    "BatchMatMulV2": "contraction",
    "BatchMatMulV3": "contraction",
    "Conv2D": "convolution",
    "Conv3D": "convolution",
    "Cumprod": "long-product",
    "Cumsum": "window",
    "DepthwiseConv2dNative": "convolution",
    "Einsum": "contraction",
    "EuclideanNorm": "reduces zero norm",
    "L2Loss": "square norm",
    "LogSoftmax": "row-wise logarithmic",
    "MatMul": "contraction",
    "Max": "reduces zero extreme saturates",
    "MaxPool": "window",
    "MaxPool3D": "window",
    "Mean": "reduces zero sum",
    "Min": "reduces zero extreme saturates",
    "MirrorPad": "window",
    "Pad": "window",
    "Prod": "reduces long-product",
    "SegmentMean": "segment-sum",
    "SegmentSum": "segment-sum",
    "Softmax": "row-wise underflows",
    "Sum": "reduces zero sum",
    "UnsortedSegmentSum": "segment-sum",
    # Constants, sizes and variables
    "AssignAddVariableOp": "assigns",
    "AssignSubVariableOp": "assigns",
    "AssignVariableOp": "assigns",
    "Const": "flat constant",
    "OneHot": "flat constant",
    "Rank": "measures",
    "ReadVariableOp": "reads",
    "ResourceGather": "reads",
    "ResourceGatherNd": "reads",
    "ResourceScatterAdd": "scatters",
    "ResourceScatterSub": "scatters",
    "ResourceScatterUpdate": "scatters",
    "Shape": "measures",
    "Size": "measures",
}

_OPS_WITH: dict[str, set[str]] = defaultdict(set)
for _op, _traits in _TABLE.items():
    for _trait in _traits.split():
        _OPS_WITH[_trait].add(_op)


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
EXPONENTIALS = _having("exponential")
LOGARITHMIC = _having("logarithmic")
LEVELLING_OFF = _having("levels-off")
S_SHAPED = _having("s-shaped")
NEVER_FLAT = _having("never-flat")
RISKY = _having("risky")
# These turn a pole in their input into a singularity that no power of the distance cancels.
FASTER_THAN_POWERS = _having("exponential", "explodes", "levels-off", "underflows", "row-wise")

ADDS = _having("add")
ADDITIVE = _having("total")  # these add or subtract their inputs
PRODUCTS = _having("product")
DIVISIONS = _having("division")
INTEGER_DIVISIONS = _having("integer-division")  # on integers, these raise an error for a divisor of 0
RECIPROCALS = _having("reciprocal")
LOGS = _having("log")
MAGNITUDES = _having("magnitude")
SQUARES = _having("square")
ROOTS = _having("root")  # a power may be one
ARCS = _having("arc")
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
STACKS = _having("stacks")  # these keep every element of every input
SPLITS = _having("splits")
GATHERS = _having("gather")
OVERWRITES = _having("overwrites")

REDUCTIONS = _having("reduces")
SUMS = _having("sum")
EXTREMES = _having("extreme")
LONG_PRODUCTS = _having("long-product")
NORMS = _having("norm")
SEGMENT_SUMS = _having("segment-sum")
WINDOWS = _having("window")  # these sum or pick among neighbours
ROW_WISE = _having("row-wise")
CONTRACTIONS = _having("contraction")
CONVOLUTIONS = _having("convolution")

CONSTANTS = _having("constant")  # their elements do not vary with any float
MEASURES = _having("measures")
READS = _having("reads")
ASSIGNS = _having("assigns")
VARIABLE_SCATTERS = _having("scatters")
WRITES = ASSIGNS | VARIABLE_SCATTERS

# The gradients of PICKS put values among zeros. The number is the position of the input that holds the values.
SCATTERS = {"UnsortedSegmentSum": 0, "ScatterNd": 1, "StridedSliceGrad": 4, "Pad": 0, "MatrixDiagV3": 0, "Diag": 0}
# In a gradient these also fill with zeros, to undo an overwrite or a partition.
ZERO_FILLS = SCATTERS | dict.fromkeys(OVERWRITES, 0) | {"ParallelDynamicStitch": -1}
# Elementwise gradient ops. The number is the position of the upstream gradient, which the result is a multiple of.
FUSED_GRADIENTS = {f"{op}Grad": int(op in _having("from-output")) for op in sorted(_having("fused-gradient"))}
