"""Seeded inputs for a model that comes with none.

A file does not say which sizes and values its model accepts, so this offers guesses, the most
telling first, and the caller keeps the first that the reference can run.
"""

import itertools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from onnxfuse._errors import InputError
from onnxfuse._report.wording import shape_text

Feeds = dict[str, np.ndarray]

# The size of a leading axis, and the sizes that the other free dimensions take in turn. Odd sizes
# leave ragged tiles, and different ones expose swapped axes. The later rows are for models that tie
# two dimensions together, halve an image many times, or only work at batch 1.
_SIZE_GUESSES = ((3, (37, 19, 11, 7, 5)), (3, (7,)), (3, (3,)), (3, (64,)), (1, (37,)), (1, (224,)))
_KEEPS_VALUES = {
    "Cast",
    "Expand",
    "Flatten",
    "Identity",
    "Reshape",
    "Slice",
    "Squeeze",
    "Transpose",
    "Unsqueeze",
}
# By op, the position of each input that holds indices, and that of the table that they index.
_TABLE_POSITIONS = {
    "Gather": {1: 0},
    "GatherElements": {1: 0},
    "GatherBlockQuantized": {1: 0},
    "EmbedLayerNormalization": {0: 2, 1: 4, 8: 3},
    "QEmbedLayerNormalization": {0: 2, 1: 4},
}


class _Recipe(NamedTuple):
    words: str
    draw: Callable[[np.random.Generator, tuple[int, ...]], Any]


@dataclass
class Guess:
    inputs: dict[str, tuple[tuple[int, ...], np.dtype[Any], _Recipe]]

    def feeds(self, seed: int) -> Feeds:
        random = np.random.default_rng(seed)
        return {
            name: np.asarray(x.draw(random, shape)).astype(dtype)
            for name, (shape, dtype, x) in self.inputs.items()
        }

    @property
    def contents(self) -> dict[str, str]:
        return {name: f"{shape_text(shape)}, {x.words}" for name, (shape, _, x) in self.inputs.items()}


def guess_inputs(model: ir.Model, shapes: Mapping[str, Sequence[int]]) -> Iterator[Guess]:
    """Each is for every required input. `shapes` fixes some of them, and their named dimensions."""
    inputs = {value.name: value for value in model.graph.inputs if value.name and not value.is_initializer()}
    dimensions = {name: _dimensions(name, value, shapes) for name, value in inputs.items()}
    stated = {
        dimension: size
        for name in dimensions.keys() & shapes.keys()
        for dimension, size in zip(dimensions[name], shapes[name], strict=False)
        if isinstance(dimension, str)
    }
    types = {name: value.dtype.numpy() for name, value in inputs.items() if value.dtype}
    tables = {name: min(_table_sizes(model, value, {}), default=0) for name, value in inputs.items()}
    # Whatever its name, an integer for each token that indexes nothing is likely to be a mask.
    tokens = [dimensions[name] for name in inputs if tables[name] and len(dimensions[name]) == 2]
    masks = {
        name
        for name, declared in dimensions.items()
        if declared
        and (_is_mask(name) or (declared in tokens and types[name].kind in "bi" and not tables[name]))
    }
    tried = []
    for leading, others in _SIZE_GUESSES:
        sizes = _choose_sizes(dimensions, stated, leading, others)
        guess = {
            name: shapes.get(name) or [sizes[size] if isinstance(size, str) else size for size in declared]
            for name, declared in dimensions.items()
        }
        if guess in tried:
            continue
        tried.append(guess)
        # Positive values are for models that begin with a logarithm or a root.
        for positive in (False, True):
            yield Guess(
                {
                    name: (
                        tuple(guess[name]),
                        types[name],
                        _recipe(value, tables[name], name in masks, positive),
                    )
                    for name, value in inputs.items()
                }
            )


def _dimensions(name: str, value: ir.Value, shapes: Mapping[str, Sequence[int]]) -> list[int | str]:
    if not isinstance(value.type, ir.TensorType) or value.dtype == ir.DataType.STRING:
        raise InputError(f"cannot make up the input {name!r}, which is not a numeric tensor: pass --data")
    if value.shape is None:
        if name not in shapes:
            raise InputError(f"cannot make up the input {name!r}, which has no stated rank: pass --data")
        return list(shapes[name])
    # Unnamed dimensions on the same axis usually mean the same thing.
    return [
        size if isinstance(size, int) and size >= 0 else getattr(size, "value", None) or f"axis {axis}"
        for axis, size in enumerate(value.shape)
    ]


def _choose_sizes(
    dimensions: Mapping[str, list[int | str]], stated: Mapping[str, int], leading: int, others: Sequence[int]
) -> dict[str, int]:
    sizes = dict(stated)
    upcoming = itertools.cycle(others)
    for declared in dimensions.values():
        for axis, dimension in enumerate(declared):
            if isinstance(dimension, str) and dimension not in sizes:
                sizes[dimension] = next(upcoming) if axis else leading
    for dimension, terms in _sums(dimensions).items():
        if dimension not in stated and all(term.isdecimal() or term in sizes for term in terms):
            sizes[dimension] = sum(int(term) if term.isdecimal() else sizes[term] for term in terms)
    return sizes


def _sums(dimensions: Mapping[str, list[int | str]]) -> dict[str, list[str]]:
    """Dimensions that are sums of others: by their name, or as the length of a decoder's mask."""
    names = [size for declared in dimensions.values() for size in declared if isinstance(size, str)]
    sums = {name: re.split(r"\s*\+\s*", name) for name in names if "+" in name}
    lengths = list(
        dict.fromkeys(
            size
            for name, declared in dimensions.items()
            for size in declared[1:]
            if isinstance(size, str) and not _is_mask(name)
        )
    )
    if len(lengths) == 2:
        for name, declared in dimensions.items():
            last = declared[-1] if len(declared) > 1 else None
            if _is_mask(name) and isinstance(last, str) and last not in lengths:
                sums[last] = lengths
    return sums


def _is_mask(name: str) -> bool:
    return "mask" in name.lower()


def _recipe(value: ir.Value, table_rows: int, is_mask: bool, positive: bool) -> _Recipe:
    assert value.dtype is not None
    if is_mask:
        return _Recipe("a mask with right, left and no padding", lambda _, shape: _padding_mask(shape))
    if value.dtype == ir.DataType.BOOL:
        return _Recipe("true or false", lambda random, shape: random.integers(2, size=shape))
    if not value.dtype.is_integer() and positive:
        return _Recipe("uniform from 0.1 to 1", lambda random, shape: random.uniform(0.1, 1, shape))
    if not value.dtype.is_integer():
        return _Recipe("standard normal", lambda random, shape: random.standard_normal(shape))
    # The last are small and never zero: safe as a divisor, a length, a count or an exponent.
    low, high = (
        (0, table_rows - 1)
        if table_rows
        else (value.dtype.min, value.dtype.max)
        if value.dtype.bitwidth == 8
        else (1, 3)
    )
    words = f"{'indices' if table_rows else 'integers'} from {low} to {high:,}"
    return _Recipe(words, lambda random, shape: random.integers(int(low), int(high) + 1, shape))


def _padding_mask(shape: tuple[int, ...]) -> np.ndarray:
    """Rows padded in turn on the right, on the left and not at all. None is all padding."""
    mask = np.ones((int(np.prod(shape[:-1])), shape[-1]), np.int8)
    if shape[-1] > 1:
        padding = max(1, shape[-1] // 4)
        mask[0::3, -padding:] = 0
        mask[1::3, :padding] = 0
    return mask.reshape(shape)


def _table_sizes(model: ir.Model, value: ir.Value, arguments: Mapping[ir.Value, ir.Value]) -> Iterator[int]:
    """The length of every axis that `value` indexes. `arguments` maps a function's inputs to its call's."""
    pending = [value]
    while pending:
        for node, position in pending.pop().uses():
            if function := model.functions.get(node.op_identifier()):
                pairs = zip(function.inputs, node.inputs, strict=False)
                inner = {formal: arguments.get(actual, actual) for formal, actual in pairs if actual}
                yield from _table_sizes(model, function.inputs[position], inner)
            elif node.op_type in _KEEPS_VALUES and position == 0:
                pending.append(node.outputs[0])
            elif table := _indexed_table(node, position):
                table = arguments.get(table, table)
                constant = ir.convenience.get_const_tensor(table)
                shape = table.shape if constant is None else constant.shape
                stated = node.attributes.get("axis") or node.attributes.get("gather_axis")
                axis = stated.value if stated else 0
                is_known = shape is not None and axis in range(-len(shape), len(shape))
                if shape is not None and is_known and isinstance(size := shape[axis], int):
                    yield size


def _indexed_table(node: ir.Node, position: int) -> ir.Value | None:
    place = _TABLE_POSITIONS.get(node.op_type, {}).get(position)
    return node.inputs[place] if place is not None and place < len(node.inputs) else None
