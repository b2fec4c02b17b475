"""Sizes for the free dimensions of a model's inputs, which agree with each other."""

import contextlib
import itertools
import math
import re
from collections.abc import Iterator, Mapping, Sequence

import onnx_ir as ir

from onnxfuse._graph.tracing.example_shapes import Shapes, default_context, example_trace, input_shapes
from onnxfuse._support.errors import InputError
from onnxfuse._verify.data.input_roles import MASKS, Kind, Role

Sizes = Mapping[str, int]  # by dimension

# The size of a leading axis, and the sizes that the other free dimensions take in turn. Odd sizes
# leave ragged tiles, and different ones expose swapped axes. The later rows are for models that work only
# at batch 1, tie two dimensions together, halve an image many times, or take a stretch of sound.
_ODD = 37, 19, 11, 7, 5
_GUESSES = (
    *((3, x) for x in (_ODD, (7,), (3,), (64,))),
    *((1, x) for x in (_ODD, (37,), (224,))),
    *((3, (x,)) for x in (256, 512)),
    *((1, (x,)) for x in (256, 512, 16000, 1)),
)
_UNNAMED = "unnamed axis "
_FEW_TOKENS = 11  # beside a cache, which makes the sequence long enough
_LARGE_SAMPLE, _MOST_ELEMENTS = 2**17, 2**22


class Dimensions:
    """Unnamed dimensions are taken to be the same on the same axis or, with `by_order`, in the same order."""

    def __init__(self, model: ir.Model, roles: Mapping[str, Role], shapes: Shapes, by_order: bool) -> None:
        self._model, self._roles, self._shapes, self._by_order = model, roles, shapes, by_order
        self.declared = {
            x.name: _declared(x, shapes, by_order) for x in model.graph.inputs if x.name and x.name in roles
        }
        for name, role in roles.items():
            if role.kind == Kind.CACHE and str(self.declared[name][role.axis]).startswith(_UNNAMED):
                self.declared[name][role.axis] = f"{_UNNAMED}of the cache"
        self._stated = self._named(shapes)
        caches = [self.declared[name][x.axis] for name, x in roles.items() if x.kind == Kind.CACHE]
        sequences = [
            self.declared[name]
            for name, x in roles.items()
            if x.kind not in (*MASKS, Kind.CACHE) and len(self.declared[name]) > 1
        ]
        self._past, self._new = caches[0] if caches else 0, sequences[0][1] if sequences else 1
        self.pasts = {x for x in caches if isinstance(x, str)} - self._stated.keys()
        self._leading = {x[0] for x in self.declared.values() if x} - {self._new, *caches}
        # A mask that is as long as some floats is theirs: an encoder's, or that of a cache of fixed size.
        floats = (x.name or "" for x in model.graph.inputs if x.dtype and x.dtype.is_floating_point())
        of_floats = {
            size
            for name in floats
            if name in roles and roles[name].kind not in MASKS
            for size in self.declared[name]
        } - {self._new}
        self._whole_masks = [
            name
            for name, x in roles.items()
            if x.kind in MASKS and caches and isinstance(last := self.declared[name][-1], str)
            if last not in of_floats
        ]

    def guesses(self) -> Iterator[Sizes]:
        """Candidate sizes. Tracing is slow, so it is tried only once the likeliest guess has failed."""
        yield self._chosen(*_GUESSES[0], {})
        traced, solved = self._traced()
        for leading, others in _GUESSES:
            sizes = self._chosen(leading, others, solved)
            if self._shapes or all(math.prod(x) <= _MOST_ELEMENTS for x in self.shapes(sizes).values()):
                yield sizes
        yield {**self._chosen(*_GUESSES[0], {}), **traced}

    def shapes(self, sizes: Sizes) -> dict[str, tuple[int, ...]]:
        shapes = {name: [_size(x, sizes) for x in declared] for name, declared in self.declared.items()}
        for name in self._whole_masks:
            shapes[name][-1] = self.past(sizes) + self.new(sizes)
        return {name: tuple(self._shapes.get(name, shape)) for name, shape in shapes.items()}

    @property
    def has_free_length(self) -> bool:
        return isinstance(self._past, str) or isinstance(self._new, str)

    def past(self, sizes: Sizes) -> int:
        return _size(self._past, sizes)

    def new(self, sizes: Sizes) -> int:
        return _size(self._new, sizes)

    def single(self, sizes: Sizes, new: int | None = None, past: int | None = None) -> Sizes:
        """One sequence of these lengths, as far as the model and the stated shapes leave them free."""
        wanted = [*((x, 1) for x in self._leading), (self._new, new), *((x, past) for x in self.pasts)]
        changed = {key: x for key, x in wanted if isinstance(key, str) and x is not None}
        return self._settled({**sizes, **changed, **self._stated})

    def prompt(self, sizes: Sizes) -> tuple["Dimensions", Sizes]:
        """The sizes of the prefill run that leaves the cache of `sizes`. Stated shapes do not apply to it."""
        free = Dimensions(self._model, self._roles, {}, self._by_order)
        new = {self._new: self.past(sizes)} if isinstance(self._new, str) else {}
        return free, free._settled({**sizes, **new, **dict.fromkeys(free.pasts, 0)})

    def _chosen(self, leading: int, others: Sequence[int], solved: Sizes) -> Sizes:
        upcoming = itertools.cycle(others)
        sizes = (
            {self._new: _FEW_TOKENS} if self.pasts and others == _ODD and isinstance(self._new, str) else {}
        )
        fixed = (math.prod(x for x in declared if isinstance(x, int)) for declared in self.declared.values())
        batch = min(leading, 2) if max(fixed, default=0) > _LARGE_SAMPLE else leading
        for declared in self.declared.values():
            for x in declared:
                if isinstance(x, str) and x not in sizes:
                    sizes[x] = batch if x in self._leading else next(upcoming)
        return self._settled({**sizes, **solved, **self._stated})

    def _settled(self, sizes: dict[str, int]) -> Sizes:
        """Apply the sums written in dimensions' names, and size the cache to fill a mask of stated length."""
        for total in (self._shapes[name][-1] for name in self._whole_masks if name in self._shapes):
            if isinstance(self._new, str) and self._new not in self._stated:
                rest = total - self.past(sizes) if not self.pasts else min(sizes[self._new], total)
                sizes[self._new] = max(rest, 1)
            sizes |= dict.fromkeys(self.pasts, max(total - self.new(sizes), 0))
        for name in (x for x in sizes if "+" in x and x not in self._stated):
            terms = re.split(r"\s*\+\s*", name)
            if all(x.isdecimal() or x in sizes for x in terms):
                sizes[name] = sum(int(x) if x.isdecimal() else sizes[x] for x in terms)
        return sizes

    def _traced(self) -> tuple[Sizes, Sizes]:
        """The sizes that a report assumes, and those of them that the model leaves no choice in."""
        with contextlib.suppress(InputError):
            trace = example_trace(self._model, default_context(self._model), self._shapes).trace
            tensors = {x.name: trace.find(x) for x in self._model.graph.inputs if x.name in self.declared}
            solved = {
                dimension: size
                for name, tensor in tensors.items()
                for dimension, size in zip(self.declared[name], tensor.shape if tensor else (), strict=False)
                if isinstance(dimension, str) and isinstance(size, int)
            }
            return self._named(input_shapes(trace)), solved
        return {}, {}

    def _named(self, shapes: Shapes) -> dict[str, int]:
        return {
            dimension: size
            for name, declared in self.declared.items()
            for dimension, size in zip(declared, shapes.get(name, ()), strict=False)
            if isinstance(dimension, str)
        }


def _size(dimension: int | str, sizes: Sizes) -> int:
    return sizes[dimension] if isinstance(dimension, str) else dimension


def _declared(value: ir.Value, shapes: Shapes, by_order: bool) -> list[int | str]:
    name = value.name or ""
    if not isinstance(value.type, ir.TensorType) or value.dtype == ir.DataType.STRING:
        raise InputError(f"cannot make up the input {name!r}, which is not a numeric tensor: pass --data")
    if value.shape is None:
        if name not in shapes:
            raise InputError(f"cannot make up the input {name!r}, which has no stated rank: pass --data")
        return list(shapes[name])
    order = itertools.count()
    return [
        size
        if isinstance(size, int) and size >= 0
        else getattr(size, "value", None) or f"{_UNNAMED}{next(order) if by_order else axis}"
        for axis, size in enumerate(value.shape)
    ]
