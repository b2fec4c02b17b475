"""How to call each op that is not simply pointwise: its settings, by the names that its schema has for them.

A recipe takes the Draft and the first operand's array. A setting becomes an attribute or a constant input,
whichever the opset wants, and a Tensor among them is passed as it is.
"""

import numpy as np
from hypothesis import strategies as st


def _axis(draft, x):
    return draft.number(-x.ndim * (draft.opset >= 11), max(x.ndim - 1, 0))


def _some_axes(draft, x):
    return draft.draw(st.lists(st.integers(0, max(x.ndim - 1, 0)), min_size=1, max_size=3, unique=True))


def _reshape(draft, x):
    sizes = [*draft.draw(st.permutations(x.shape)), 1]
    if len(sizes) > 2 and draft.flag():
        sizes[:2] = [sizes[0] * sizes[1]]
    sizes[draft.number(0, len(sizes) - 1)] = -1
    return {"shape": sizes}


def _slice(draft, x):
    axes = _some_axes(draft, x)
    starts, ends = ([draft.choice([-100, -3, -1, 0, 0, 1, 2, 5, 100, 100]) for _ in axes] for _ in range(2))
    steps = {"steps": [draft.choice([1, 1, 2, -1, -2]) for _ in axes]} if draft.opset >= 10 else {}
    if draft.flag():
        starts, ends = zip(*map(sorted, zip(starts, ends, strict=True)), strict=True)
    return {"starts": list(starts), "ends": list(ends), "axes": axes, **steps}


def _gather(draft, x):
    axis = _axis(draft, x)
    size = max(x.shape[axis], 1) if x.ndim else 1
    indices = draft.random().integers(-size * (draft.opset >= 11), size, draft.shape(most_rank=2))
    return {"axis": axis, "indices": draft.source(np.asarray(indices))}


def _gather_elements(draft, x):
    axis = _axis(draft, x)
    indices = draft.random().integers(0, max(x.shape[axis], 1) if x.ndim else 1, x.shape)
    return {"axis": axis, "indices": draft.source(np.asarray(indices))}


def _scatter_elements(draft, x):
    reduction = {"reduction": "add"} if draft.opset >= 16 and draft.number(0, 3) else {}
    return _gather_elements(draft, x) | {"updates": draft.operand(x.dtype, x.shape)} | reduction


def _top_k(draft, x):
    axis, order = _axis(draft, x), {"largest": draft.number(0, 1)} if draft.opset >= 11 else {}
    count = draft.number(1, max(x.shape[axis], 1) if x.ndim else 1)
    return {"axis": axis, "k": [count] if draft.opset >= 10 else count} | order


def _recurrent(draft, x, gates):
    """Its weights are small, so that the steps do not amplify rounding."""
    direction, units = draft.choice(["forward", "reverse", "bidirectional"]), max(draft.size(), 1)
    rows = (1 + (direction == "bidirectional"), gates * units)
    weights = (draft.random().uniform(-1, 1, (*rows, n)) / max(n, 1) for n in (*(x.shape[-1:] or [1]), units))
    w, r = (draft.source(y.astype(x.dtype), draft.flag()) for y in weights)
    return {"direction": direction, "hidden_size": units, "W": w, "R": r}


def _pad(draft, x):
    mode = draft.choice(["constant", "edge", "reflect"])
    if mode == "constant":
        return {
            "pads": [draft.number(-min(size, 1) * (side == 0), 2) for side in range(2) for size in x.shape]
        }
    return {"pads": [draft.number(0, min(max(size - 1, 0), 2)) for size in x.shape * 2], "mode": mode}


def _product(draft, x):
    batch = draft.broadcastable(x.shape[:-2])
    return {"B": draft.operand(x.dtype, (*batch, *x.shape[-1:], draft.size()))}


def _gemm(draft, x):
    turned, columns = draft.number(0, 1), draft.size()
    b = draft.operand(x.dtype, (*x.shape[-1:], columns)[:: -1 if turned else 1])
    c = draft.operand(x.dtype, draft.broadcastable((*x.shape[:1], columns)))
    return {
        "B": b,
        "C": c,
        "transB": turned,
        "alpha": draft.choice([1.0, 0.5]),
        "beta": draft.choice([1.0, 2.0]),
    }


def _window(draft, x):
    kernel = [draft.number(1, max(min(size, 3), 1)) for size in x.shape[2:]] or [1]
    pads = [draft.number(0, size - 1) for size in kernel * 2]
    return {"kernel_shape": kernel, "strides": [draft.number(1, 2) for _ in kernel], "pads": pads}


def _convolution(draft, x, is_transposed=False):
    window, channels = _window(draft, x), max(x.shape[1], 1) if x.ndim > 1 else 1
    groups = draft.choice([n for n in (1, 2, channels) if channels % n == 0])
    each = draft.choice([1, 2, 3, 8])
    sides = (channels, each) if is_transposed else (groups * each, channels // groups)
    weight = draft.operand(x.dtype, (*sides, *window["kernel_shape"]))
    return window | {"group": groups, "W": weight, "B": draft.operand(x.dtype, (groups * each,))}


def _concat(draft, x):
    axis, shape = _axis(draft, x), list(x.shape) or [1]
    shape[axis] = draft.choice([shape[axis], draft.size()])
    return {"axis": axis, "inputs": draft.operand(x.dtype, tuple(shape))}


def _split(draft, x):
    axis = _axis(draft, x)
    size = x.shape[axis] if x.ndim else 0
    return {"axis": axis, "split": [first := draft.number(0, size), size - first]}


def _reduction(draft, x):
    return {"axes": _some_axes(draft, x), "keepdims": draft.number(0, 1)}


def _extreme(draft, x):
    return {"axis": _axis(draft, x), "keepdims": draft.number(0, 1)}


def _clip(draft, x):
    return {"min": x.dtype.type(draft.number(0, 1)), "max": x.dtype.type(draft.number(1, 3))}


RECIPES = {
    "Reshape": _reshape,
    "Transpose": lambda draft, x: {"perm": draft.draw(st.permutations(range(x.ndim)))} if x.ndim else {},
    "Flatten": lambda draft, x: {"axis": draft.number(0, x.ndim)},
    "Unsqueeze": lambda draft, x: {"axes": [draft.number(0, x.ndim)]},
    "Squeeze": lambda draft, x: {
        "axes": [axis for axis, size in enumerate(x.shape) if size == 1][:1] or [99]
    },
    "Expand": lambda draft, x: {"shape": [draft.size(), *(draft.size() if n == 1 else 1 for n in x.shape)]},
    "Tile": lambda draft, x: {"repeats": [draft.number(1, 2) for _ in x.shape]},
    "Slice": _slice,
    "Gather": _gather,
    "GatherElements": _gather_elements,
    "ScatterElements": _scatter_elements,
    "TopK": _top_k,
    "GRU": lambda draft, x: _recurrent(draft, x, gates=3),
    "LSTM": lambda draft, x: _recurrent(draft, x, gates=4),
    "Pad": _pad,
    "Concat": _concat,
    "Split": _split,
    "Identity": lambda draft, x: {},
    "Shape": lambda draft, x: {},
    "Trilu": lambda draft, x: {"k": np.int64(draft.number(-2, 2)), "upper": draft.number(0, 1)},
    "Cast": lambda draft, x: {"to": draft.element_type()},
    "Clip": _clip,
    "Where": lambda draft, x: {
        name: draft.operand(dtype, draft.broadcastable(x.shape)) for dtype in [draft.dtype()] for name in "XY"
    },
    "CumSum": lambda draft, x: {
        "axis": np.int64(_axis(draft, x)),
        "reverse": draft.number(0, 1),
        "exclusive": draft.number(0, 1),
    },
    "MatMul": _product,
    "Gemm": _gemm,
    "Conv": _convolution,
    "ConvTranspose": lambda draft, x: _convolution(draft, x, is_transposed=True),
    "MaxPool": _window,
    "AveragePool": lambda draft, x: _window(draft, x) | {"count_include_pad": draft.number(0, 1)},
    "GlobalAveragePool": lambda draft, x: {},
    "LayerNormalization": lambda draft, x: {"Scale": draft.operand(x.dtype, x.shape[-1:])},
    **dict.fromkeys(["Softmax", "LogSoftmax"], lambda draft, x: {"axis": _axis(draft, x)}),
    **dict.fromkeys(["ArgMax", "ArgMin"], _extreme),
    **{f"Reduce{x}": _reduction for x in ("Sum", "Mean", "Max", "Min", "L1", "L2", "SumSquare", "LogSumExp")},
}
