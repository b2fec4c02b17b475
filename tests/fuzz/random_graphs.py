"""A Hypothesis strategy for valid graphs, with their feeds.

Each node is tried in ONNX Runtime as it is added, which settles whether it is valid and gives its values.
Inputs are small multiples of a quarter, so that most results are exact. An op that jumps or is steep gets
only those.
"""

from dataclasses import dataclass

import numpy as np
import onnx
from hypothesis import assume
from hypothesis import strategies as st
from onnx import helper, numpy_helper

from onnxfuse import InputError
from onnxfuse._graph.onnx_runtime import open_session, run_session
from onnxfuse._ops.registry import OPS, Kind
from tests.fuzz.op_recipes import RECIPES

DTYPES = ["float32"] * 9 + ["float16", "float16", "float64", "bool"]
DTYPES += [f"{sign}int{bits}" for bits in (8, 16, 32, 64) for sign in ("", "u")]
SIZES = [1, 1, 2, 2, 3, 3, 4, 4, 5, 7, 8, 8, 16, 17, 33]
OPSETS = [7, 9, 10, 11, 12, 13, 13, 17, 18, 18, 18, 21, 23]
MOST_ELEMENTS, MOST_NODES = 20_000, 16


def _names(text):
    return set(text.split())


VIEWS = {name for name, op in OPS.items() if op.kind == Kind.VIEW}
EXACT = VIEWS | _names("""
    Abs Add And ArgMax ArgMin BitwiseAnd BitwiseNot BitwiseOr BitwiseXor Cast CastLike Ceil Clip Conv
    ConvTranspose CumSum Equal Floor Gemm Greater GreaterOrEqual IsInf IsNaN Less LessOrEqual MatMul Max
    MaxPool Min Mul Neg Not Or ReduceL1 ReduceMax ReduceMin ReduceSum ReduceSumSquare Relu Round Shape
    Sign Sub Sum TopK Trilu Where Xor
""")
GENTLE = VIEWS | _names("""
    Abs Add Atan AveragePool Clip Conv Cos CumSum Elu Erf Gelu Gemm GlobalAveragePool GRU HardSigmoid
    LeakyRelu LSTM MatMul Max MaxPool Mean Min Mul Neg ReduceMax ReduceMean ReduceMin ReduceSum Relu Shape
    Sigmoid Sin Softmax Softplus Sub Sum Tanh Trilu Where
""")
# What the others make of NaN and infinity, ONNX leaves open or ONNX Runtime gets wrong.
TAKE_SPECIALS = VIEWS | _names("""
    Abs Add Div Equal Greater IsInf IsNaN Less Mul Neg ReduceSum Shape Sqrt Sub Trilu Where
""")
POINTWISE = sorted(
    name
    for name, op in OPS.items()
    if op.kind == Kind.POINTWISE
    and name not in RECIPES
    and onnx.defs.has(name)
    and onnx.defs.get_schema(name).min_input <= 2
    and not any(word in name for word in ("uantize", "Constant", "Size"))
)


@dataclass(eq=False)
class Tensor:
    name: str
    array: np.ndarray
    is_exact: bool = True
    scale: float = 1  # the largest magnitude on the way here, which its error follows
    coarsest: float = 0  # the last place of the narrowest float on the way


@dataclass
class Sample:
    model: onnx.ModelProto
    runs: list  # the feeds and the outputs of each

    def __repr__(self):
        shapes = [{name: x.shape for name, x in feeds.items()} for feeds, _ in self.runs]
        return f"{onnx.printer.to_text(self.model)[:3000]}\n{shapes}"


class Draft:
    def __init__(self, draw):
        # Hypothesis's own draws shrink well, but favour the first of each list.
        self.draw, self.dice = (
            draw,
            draw(st.randoms(use_true_random=True)) if draw(st.integers(0, 4)) else None,
        )
        self.opset = self.choice(OPSETS)
        self.has_specials, self.has_empties = self.number(0, 7) == 7, self.number(0, 9) == 9
        self.nodes, self.inputs, self.weights, self.results, self.names = [], [], [], [], 0

    def number(self, low, high):
        return self.dice.randint(low, high) if self.dice else self.draw(st.integers(low, high))

    def flag(self):
        return bool(self.number(0, 1))

    def choice(self, options):
        return options[self.number(0, len(options) - 1)]

    def random(self):
        return np.random.default_rng(self.number(0, 255))

    def size(self):
        return self.choice(SIZES + [0, 0] * self.has_empties)

    def shape(self, least_rank=0, most_rank=4):
        return tuple(self.size() for _ in range(self.number(least_rank, most_rank)))

    def dtype(self):
        return np.dtype(self.choice(DTYPES))

    def element_type(self):
        return helper.np_dtype_to_tensor_dtype(self.dtype())

    def broadcastable(self, shape):
        return tuple(
            self.choice([size, size, 1]) for size in shape[self.choice([0, 0, self.number(0, len(shape))]) :]
        )

    def operand(self, dtype, shape):
        """One that exists, which makes a fan-out, or a new one."""
        alike = [x for x in self.inputs + self.results if (x.array.dtype, x.array.shape) == (dtype, shape)]
        if alike and self.number(0, 2):
            return self.choice(alike)
        assume(np.prod(shape) <= MOST_ELEMENTS)
        random = self.random()
        values = random.integers(0 if dtype.kind in "bu" else -8, 2 if dtype.kind == "b" else 9, shape)
        values = np.asarray(values / 4 if dtype.kind == "f" else values).astype(dtype)
        if self.has_specials and dtype.kind == "f" and values.size and self.flag():
            values.flat[random.integers(values.size, size=4)] = np.nan, np.inf, -np.inf, -0.0
        return self.source(values)

    def source(self, array, is_constant=False):
        tensor = self._named(array)
        (self.weights if is_constant or (self.inputs and self.flag()) else self.inputs).append(tensor)
        return tensor

    def add_node(self):
        op_type = self.choice(
            self.choice([POINTWISE, list(RECIPES), list(RECIPES), ["Add", "Mul", "MatMul", "Relu"]])
        )
        if not onnx.defs.has(op_type, self.opset):
            return
        schema, pool = onnx.defs.get_schema(op_type, self.opset), self.inputs + self.results
        first = self.choice(pool[-1:] * len(pool) + pool)
        if op_type in RECIPES:
            settings = RECIPES[op_type](self, first.array)
        else:
            others = range(1, max(schema.min_input, min(schema.max_input, 2)))
            settings = {
                x: self.operand(first.array.dtype, self.broadcastable(first.array.shape)) for x in others
            }
        attributes = {
            key: x.item() if isinstance(x, np.generic) else x
            for key, x in settings.items()
            if key in schema.attributes
        }
        rest = [x for key, x in settings.items() if key not in attributes]
        operands = [
            first,
            *(
                x
                if isinstance(x, Tensor)
                else self.source(np.asarray(x, getattr(x, "dtype", np.int64)), True)
                for x in rest
            ),
        ]
        if op_type in POINTWISE and op_type != "PRelu" and self.flag():
            operands.reverse()
        if any(x == [] for x in attributes.values()):
            return
        names = [
            self._named(None).name for _ in range(2 if op_type in ("Split", "TopK", "GRU", "LSTM") else 1)
        ]
        node = helper.make_node(op_type, [x.name for x in operands], names, **attributes)
        if results := self._results(node, operands):
            self.nodes.append(node)
            self.results += results

    def sample(self):
        assume(self.nodes)
        read = {name for node in self.nodes for name in node.input}
        outputs = [x for x in self.results if x.name not in read or self.number(0, 4) == 4]
        inputs, symbolic = (
            [x for x in self.inputs if x.name in read],
            {n for n in {0, *SIZES} if self.flag()} if self.flag() else set(),
        )
        shapes = {x: [f"size{n}" if n in symbolic else n for n in x.array.shape] for x in inputs}
        model = self._model(self.nodes, shapes, outputs, [x for x in self.weights if x.name in read])
        resized = self._resized(inputs, outputs, {n: self.size() for n in sorted(symbolic)})
        return Sample(model, [({x.name: x.array for x in inputs}, outputs), *resized])

    def _resized(self, inputs, outputs, sizes):
        """A second run at other sizes, if the graph is as valid there. It tries the first plan's guards."""
        feeds = {x.name: np.resize(x.array, [sizes.get(n, n) for n in x.array.shape]) for x in inputs}
        if all(feeds[x.name].shape == x.array.shape for x in inputs):
            return []
        tensors = {x.name: x for x in self.weights} | {name: Tensor(name, x) for name, x in feeds.items()}
        for node in self.nodes:
            if not (results := self._results(node, [tensors[name] for name in node.input])):
                return []
            tensors |= {x.name: x for x in results}
        if any(tensors[x.name].array.ndim != x.array.ndim for x in outputs):
            return []
        return [(feeds, [tensors[x.name] for x in outputs])]

    def _results(self, node, operands):
        attributes = {x.name: helper.get_attribute_value(x) for x in node.attribute}
        if not _is_well_defined(node.op_type, operands, attributes):
            return None
        arrays = self._tried(node, list(dict.fromkeys(operands)))
        if arrays is None or not all(_is_tame(node.op_type, operands, x) for x in arrays):
            return None
        return [_result(node.op_type, operands, *pair) for pair in zip(node.output, arrays, strict=True)]

    def _named(self, array):
        self.names += 1
        return Tensor(f"t{self.names}", array)

    def _tried(self, node, operands):
        model = self._model([node], {x: x.array.shape for x in operands}, [], [])
        model.graph.output.extend(map(helper.make_empty_tensor_value_info, node.output))
        try:
            onnx.shape_inference.infer_shapes(model, check_type=True, strict_mode=True)
            return run_session(
                open_session(model, optimize=False, threads=1), None, {x.name: x.array for x in operands}
            )
        except (InputError, onnx.shape_inference.InferenceError):
            return None

    def _model(self, nodes, shapes, outputs, weights):
        def described(x, shape):
            return helper.make_tensor_value_info(
                x.name, helper.np_dtype_to_tensor_dtype(x.array.dtype), shape
            )

        graph = helper.make_graph(
            nodes,
            "random",
            [described(*x) for x in shapes.items()],
            [described(x, [None] * x.array.ndim) for x in outputs],
            [numpy_helper.from_array(x.array, x.name) for x in weights],
        )
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", self.opset)], ir_version=10)


def _is_well_defined(op_type, operands, attributes):
    arrays = [x.array for x in operands]
    if (op_type.startswith("Reduce") and not arrays[0].ndim) or max(x.size for x in arrays) > MOST_ELEMENTS:
        return False
    if op_type not in GENTLE and not all(x.is_exact for x in operands):
        return False
    if op_type not in TAKE_SPECIALS and not all(np.isfinite(x).all() for x in arrays):
        return False
    if (
        not arrays[0].size
        and op_type not in VIEWS
        and op_type not in [*POINTWISE, "Cast", "Where", "Shape", "ReduceSum"]
    ):
        return False
    if op_type in ("Div", "Mod", "Reciprocal", "Pow") and not arrays[0 if op_type == "Pow" else -1].all():
        return False  # the sign of a zero is not settled, and whole numbers may trap
    if op_type in ("Cast", "CastLike"):
        target = helper.tensor_dtype_to_np_dtype(attributes["to"]) if attributes else arrays[1].dtype
        limits = np.iinfo(target) if target.kind in "iu" else np.finfo(np.float16)
        wide = arrays[0].astype(np.float64)
        return bool(((wide >= float(limits.min)) & (wide <= float(limits.max))).all())
    return True


def _largest(array):
    return float(np.abs(array[np.isfinite(array)].astype(np.float64)).max(initial=0))


def _is_tame(op_type, operands, result):
    """Large values may have wrapped, saturated or overflowed on their way."""
    return (
        result.size <= MOST_ELEMENTS
        and result.ndim <= 6
        and _largest(result) < (127 if result.itemsize == 1 else 1000)
        and (op_type in TAKE_SPECIALS or np.isfinite(result).all())
    )


def _result(op_type, operands, name, array):
    scale, coarsest = max(_largest(array), *(x.scale for x in operands)), max(x.coarsest for x in operands)
    if array.dtype.kind != "f":
        return Tensor(name, array)
    steps, most = (4, 256) if array.dtype == np.float16 else (256, 1000)
    fits = (array[np.isfinite(array)].astype(np.float64) * steps % 1 == 0).all() and scale < most
    is_coarse = array.dtype == np.float16 and op_type not in VIEWS and _largest(array) > 32
    is_exact = op_type in EXACT and fits and not is_coarse and all(x.is_exact for x in operands)
    return Tensor(
        name, array, is_exact, scale, 0 if is_exact else max(coarsest, np.finfo(array.dtype).eps, 2**-23)
    )


@st.composite
def graphs(draw):
    draft = Draft(draw)
    draft.operand(draft.dtype(), draft.shape(least_rank=draft.choice([0, 1, 2, 2, 3])))
    for _ in range(draft.number(2, 2 * MOST_NODES)):
        if len(draft.nodes) < MOST_NODES:
            draft.add_node()
    return draft.sample()
