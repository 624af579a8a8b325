"""The ops that TensorFlow writes for the gradient of each forward op, as patterns.

A pattern is a tuple of an op and its inputs. G is the upstream gradient; X, Y and OUT are the first input, the second
input and the output of the forward op; ANY is anything. Earlier entries win.
"""

from typing import Any

from graphfix._analysis.op_kinds import CONTRACTIONS, LOGS, SELECTS, SMOOTH, SPECIAL

Pattern = Any
G, X, Y, OUT, ANY = "G", "X", "Y", "OUT", "ANY"
SLOPE = "SLOPE"  # any backward expression of the forward op's inputs and output

SPELLINGS = {"AddV2": "Add", "Div": "RealDiv", "Inv": "Reciprocal", "SelectV2": "Select", "MulNoNan": "Mul"}
SPELLINGS |= dict.fromkeys(CONTRACTIONS, "MatMul")

_OTHERS = SMOOTH - LOGS - {"Square", "Acos", "Asin"}  # those that have no pattern of their own
_ARC = ("Reciprocal", ("Sqrt", ("Sub", ANY, ("Square", X))))

FORMULAS: list[tuple[frozenset[str] | set[str], Pattern]] = [
    *(({op}, (f"{op}Grad", OUT, G)) for op in ("Sqrt", "Rsqrt", "Sigmoid", "Tanh", "Reciprocal")),
    *(({op}, (f"{op}Grad", G, OUT)) for op in ("Relu", "Relu6", "Elu", "Selu")),
    *(({op}, (f"{op}Grad", G, X)) for op in ("Softplus", "Softsign", "LeakyRelu")),
    ({"Log"}, ("Mul", G, ("Reciprocal", X))),
    ({"Log1p"}, ("Mul", G, ("Reciprocal", ("Add", ANY, X)))),
    ({"Square"}, ("Mul", G, ("Mul", X, ANY))),
    ({"Acos"}, ("Mul", ("Neg", G), _ARC)),
    ({"Asin"}, ("Mul", G, _ARC)),
    ({"Acosh"}, ("RealDiv", G, ("Sinh", OUT))),
    ({"Asinh"}, ("RealDiv", G, ("Cosh", OUT))),
    ({"Atan2"}, ("RealDiv", G, ("Add", ("Square", X), ("Square", Y)))),
    ({"Atan2"}, ("RealDiv", G, ("Add", ("Square", Y), ("Square", X)))),
    ({"Angle"}, ("Mul", ("Neg", ("Complex", G, ANY)), ("Reciprocal", ("Complex", ("Imag", X), ANY)))),
    ({"RealDiv"}, ("Mul", G, ("RealDiv", ("RealDiv", ("Neg", X), Y), Y))),
    ({"DivNoNan"}, ("Mul", G, ("DivNoNan", ("DivNoNan", ("Neg", X), Y), Y))),
    ({"Pow"}, ("Mul", G, ("Pow", X, ("Sub", Y, ANY)))),
    ({"Pow"}, ("Mul", G, ("Select", ("Greater", X, ANY), ANY, ANY))),
    ({"SquaredDifference"}, ("Mul", G, ("Sub", X, Y))),
    ({"Xlogy"}, ("Mul", ("Log", Y), G)),
    ({"Xlogy"}, ("Mul", ("Xlogy", ANY, Y), G)),
    ({"Xlogy"}, ("Mul", ("Xdivy", X, Y), G)),
    ({"Xlog1py"}, ("Mul", ("Log1p", Y), G)),
    ({"Xlog1py"}, ("Mul", ("Xlog1py", ANY, Y), G)),
    ({"Xlog1py"}, ("Mul", ("Xdivy", X, ("Add", Y, ANY)), G)),
    ({"Xdivy"}, ("Mul", ("Xdivy", ("Neg", X), ("Pow", Y, ANY)), G)),
    ({"Xdivy"}, ("Mul", ("Xdivy", ("Cast", ("NotEqual", X, ANY)), Y), G)),
    ({"Softmax"}, ("Mul", ("Sub", G, ANY), OUT)),
    ({"LogSoftmax"}, ("Mul", G, ("Exp", OUT))),
    ({"Max", "Min"}, ("Mul", ("RealDiv", ("Cast", ("Equal", ANY, X)), ANY), G)),
    ({"Exp", "Softmax", "Pow"}, ("Mul", G, OUT)),
    ({"Softplus"}, ("Mul", G, ("Sigmoid", X))),
    ({"SqrtGrad"}, ("RealDiv", G, X)),
    ({"SqrtGrad"}, ("Mul", ("Neg", G), OUT)),
    ({"RsqrtGrad"}, ("RsqrtGrad", X, G)),
    ({"ReciprocalGrad"}, ("ReciprocalGrad", X, G)),
    ({"RsqrtGrad", "ReciprocalGrad"}, ("Mul", G, ("Square", X))),
    ({"RsqrtGrad", "ReciprocalGrad"}, ("Mul", G, Y)),
    ({"ReciprocalGrad"}, ("Mul", G, X)),
    ({"RealDiv"}, ("RealDiv", G, Y)),
    ({"Expint"}, ("RealDiv", G, X)),
    *(
        ({op}, ("Select", (test, X, Y), *branches))
        for op, test in (("Maximum", "GreaterEqual"), ("Minimum", "LessEqual"))
        for branches in ((G, ANY), (ANY, G))
    ),
    (SELECTS, ("Select", X, G, ANY)),
    (SELECTS, ("Select", X, ANY, G)),
    *(({"Mul"}, ("Mul", *pair)) for pair in ((G, Y), (G, X), (X, G))),
    *(({"MatMul"}, ("MatMul", *pair)) for pair in ((G, Y), (X, G), (G, X), (Y, G))),
    ({"Atan2"}, ("Mul", Y, G)),
    ({"Atan2"}, ("Mul", ("Neg", X), G)),
    (_OTHERS, ("Mul", G, SLOPE)),
    (SPECIAL | {"Tan"}, ("Mul", SLOPE, G)),
]
