"""Finds the nodes that XLA may compute.

XLA differs from TensorFlow in more than its rounding: it clamps a bad index, ignores a check and
draws other random numbers. And it compiles again for each new shape. So it gets only listed ops,
and no index, size or count of turns may come from data.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from fedexec.graphs.nodes import LOOP_OPS, FunctionDef, NodeDef, data_inputs, in_order, producer

# XLA gives NaN for a label that is out of range, so TensorFlow has to compute this one too.
CHECKS_LABELS = "SparseSoftmaxCrossEntropyWithLogits"
MEASURES = frozenset({"Rank", "Shape", "Size", "TensorListElementShape", "TensorListLength"})
_ON_VALUES = f"""Abs AddN AddV2 BatchMatMulV2 BiasAdd BiasAddGrad Cast Const DivNoNan Einsum Elu
    EluGrad Equal Erf Erfc Exp Greater GreaterEqual Identity Less LessEqual Log Log1p LogSoftmax
    LogicalAnd LogicalNot LogicalOr MatMul Maximum Minimum Mul Neg NoOp NotEqual OnesLike Pack
    RealDiv Reciprocal ReluGrad Rsqrt RsqrtGrad Select SelectV2 Sigmoid SigmoidGrad Sign Softmax
    SoftmaxCrossEntropyWithLogits Softplus Sqrt SqrtGrad Square SquaredDifference Squeeze
    StopGradient Sub Tanh TanhGrad TensorListPushBack Unpack ZerosLike {CHECKS_LABELS}"""
_ON_ONE_VALUE = """All Any BroadcastTo Cumsum ExpandDims FloorDiv FloorMod GatherV2 Max Mean Min
    Pad Prod Reshape ReverseV2 Slice SplitV StridedSlice Sum TensorListFromTensor TensorListGetItem
    TensorListPopBack TensorListStack Tile Transpose"""
_ON_SHAPES = """BroadcastGradientArgs ConcatOffset DynamicStitch EmptyTensorList InvertPermutation
    Range TensorListReserve"""
# The inputs that may be data. The others are shapes, indices or divisors.
_DATA_INPUTS = {
    **dict.fromkeys(_ON_VALUES.split(), slice(None)),
    **dict.fromkeys(_ON_ONE_VALUE.split(), slice(1)),
    **dict.fromkeys(_ON_SHAPES.split(), slice(0)),
    **dict.fromkeys(("Fill", "Split", "StridedSliceGrad"), slice(-1, None)),
    "ConcatV2": slice(-1),
    "TensorListSetItem": slice(0, None, 2),
}


def unfit_nodes(function: FunctionDef, library: Mapping[str, FunctionDef]) -> set[str]:
    unfit, _ = _follow(function, range(len(function.signature.input_arg)), library)
    # XLA makes room for a whole list at once, and nothing can stop its loops. So each needs a
    # limit, which is its second input. Keras 2 gives none.
    constants = [node for node in function.node_def if node.op == "Const"]
    endless = {node.name for node in constants if node.attr["value"].tensor.int_val == [-1]}
    limited = [node for node in function.node_def if node.op in ("EmptyTensorList", *LOOP_OPS)]
    return unfit | {node.name for node in limited if endless & set(map(producer, node.input[1:2]))}


def _follow(
    function: FunctionDef, given: Iterable[int], library: Mapping[str, FunctionDef]
) -> tuple[set[str], set[int]]:
    """From the arguments that are data, to the unfit nodes and the results that are data."""
    data = {function.signature.input_arg[index].name for index in given}
    unfit = set()

    def data_among(tensors: Iterable[str]) -> set[int]:
        return {i for i, tensor in enumerate(tensors) if data & {tensor, producer(tensor)}}

    for node in in_order(function):
        inputs = data_inputs(node)
        taken = data_among(inputs)
        if node.op in LOOP_OPS and (carried := _carried_data(node, taken, library)) is not None:
            data.update(f"{node.name}:output:{index}" for index in carried)
        elif node.op in _DATA_INPUTS and taken.issubset(range(len(inputs))[_DATA_INPUTS[node.op]]):
            data.update([node.name] if taken else [])
        elif node.op not in MEASURES and node.op != "ShapeN":
            unfit.add(node.name)
            data.add(node.name)
    return unfit, data_among(function.ret[each.name] for each in function.signature.output_arg)


def _carried_data(
    loop: NodeDef, carried: set[int], library: Mapping[str, FunctionDef]
) -> set[int] | None:
    """None if the loop is unfit."""
    body, condition = (library[loop.attr[key].func.name] for key in ("body", "cond"))
    unfit, results = _follow(body, carried, library)
    if unfit or any(node.op == CHECKS_LABELS for node in body.node_def):
        return None
    if not results <= carried:
        return _carried_data(loop, carried | results, library)
    return None if any(_follow(condition, carried, library)) else carried
