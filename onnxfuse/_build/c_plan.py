"""Compiles an execution plan to the tables and functions of runtime/library.h."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from onnx_ir import DataType

from onnxfuse._build.c_expressions import Body, bounds_of, literal, signed, type_of
from onnxfuse._build.c_source import Source, string, struct
from onnxfuse._ir import real_sizes
from onnxfuse._ir.dtypes import compute_type
from onnxfuse._plan_ir.host_expr import SYMBOL, HostExpr, HostOp, evaluate, postorder
from onnxfuse._plan_ir.launches import (
    BufferRef,
    Dispatch,
    GlobalScratch,
    KernelSource,
    Launch,
    TensorMap,
    Variant,
)
from onnxfuse._plan_ir.plan import BufferKind, ExecutionPlan, Output
from onnxfuse._plan_ir.printer import condition_text
from onnxfuse._target_api.library import CACHE_BYTES, THREADS

_MACHINE_SIZES = [x.operands[0] for x in (THREADS, CACHE_BYTES)]
_HEADER_BUFFERS = 2  # the counters and the status word


class Capacity(NamedTuple):
    """As in library.h."""

    sizes: int
    values: int
    buffers: int
    dispatches: int
    dispatch_values: int
    commands: int
    arguments: int
    scalars: int


class Linkage(NamedTuple):
    """Where a plan finds what lies outside it."""

    inputs: Sequence[int]  # the partition's input for each of the plan's
    outputs: Sequence[int]  # the plan's output for each of the partition's
    weight_offsets: Mapping[int, int]  # by buffer
    kernel_number: Callable[[KernelSource], int]


class _Values(list[HostExpr]):
    """What an `Evaluate` function is to write."""

    def __init__(self) -> None:
        self._places: dict[tuple[HostExpr, ...], int] = {}

    def place(self, *run: HostExpr) -> int:
        """Where `run` starts. Layers share their sizes, so each distinct run is there once."""
        if run not in self._places:
            self._places[run] = len(self)
            self.extend(run)
        return self._places[run]


def compile_plan(plan: ExecutionPlan, linkage: Linkage, source: Source) -> tuple[str, Capacity]:
    """The initializer of an `ExecutionPlan`. What it refers to is added to `source`."""
    return _PlanCompiler(plan, linkage, source).compile()


def used_weights(plan: ExecutionPlan) -> list[int]:
    """The weight buffers that some launch or output takes."""
    positions = [
        {x for variant in dispatch.variants for launch in variant.launches for x in launch.buffers}
        for dispatch in plan.dispatches
    ]
    used = [
        x for step in plan.steps for place, x in enumerate(step.buffers) if place in positions[step.dispatch]
    ]
    used += [x.buffer for x in plan.outputs if x.buffer is not None]
    return [x for x in dict.fromkeys(used) if plan.buffers[x].kind == BufferKind.WEIGHT]


def has_c_types(plan: ExecutionPlan) -> bool:
    """Whether C has the type of every element that the host computes from sizes."""
    elements = (
        x for output in plan.outputs if compute_type(output.dtype) != output.dtype for x in output.elements
    )
    return all(x.op != SYMBOL for x in postorder(elements))


class _PlanCompiler:
    def __init__(self, plan: ExecutionPlan, linkage: Linkage, source: Source) -> None:
        self._plan, self._linkage, self._source = plan, linkage, source
        self._symbols = {name: place for place, name in enumerate([*_MACHINE_SIZES, *plan.symbols])}
        self._signature, self._layout, self._dispatch_values = _Values(), _Values(), 0
        self._layout.place(plan.temporary_bytes)

    def compile(self) -> tuple[str, Capacity]:
        plan, source = self._plan, self._source
        steps = (struct(dispatch=x.dispatch, buffers=source.array("int", x.buffers)) for x in plan.steps)
        tables = {
            ("input", "inputs", "PlanInput"): self._inputs(),
            ("symbol", "symbols", "Symbol"): (struct(input=a, position=b) for a, b in plan.symbols.values()),
            ("guard", "guards", "Guard"): self._guards(),
            ("buffer", "buffers", "Buffer"): self._buffers(),
            ("dispatch", "dispatches", "Dispatch"): map(self._dispatch, plan.dispatches),
            ("step", "steps", "Step"): steps,
            ("output", "outputs", "PlanOutput"): (
                self._output(plan.outputs[x]) for x in self._linkage.outputs
            ),
        }
        fields: dict[str, object] = {}
        for (noun, plural, element), rows in tables.items():
            listed = list(rows)
            fields |= {f"{noun}_count": len(listed), plural: source.array(element, listed)}
        fields["signature"] = source.evaluator("signature", self._symbols, self._signature)
        fields["layout"] = source.evaluator("layout", self._symbols, self._layout)
        return struct(**fields), self._capacity()

    def _inputs(self) -> Iterator[str]:
        for x, number in zip(self._plan.inputs, self._linkage.inputs, strict=True):
            assert x.dtype
            yield struct(
                input=number,
                type=int(x.dtype),
                rank=len(x.shape),
                element_count=len(x.elements or ()),
                dims_at=self._signature.place(*x.shape, *(x.elements or ())),
            )

    def _guards(self) -> Iterator[str]:
        plan, names = self._plan, {}
        for name, (number, position) in plan.symbols.items():
            x = plan.inputs[number]
            names[name] = x.name + (
                f".shape[{position}]" if position < len(x.shape) else f"[{position - len(x.shape)}]"
            )
        for guard in plan.guards:
            blamed = (plan.symbols[x.operands[0]][0] for x in postorder([guard.value]) if x.op == SYMBOL)
            low, high = map(literal, bounds_of(guard))
            yield struct(
                value_at=self._signature.place(guard.value),
                low=low,
                high=high,
                input=self._linkage.inputs[next(blamed, 0)],
                text=string(condition_text(guard, names)),
            )

    def _buffers(self) -> Iterator[str]:
        plan, linkage = self._plan, self._linkage
        places = {x.buffer: number for x, number in zip(plan.inputs, linkage.inputs, strict=True)}
        for number, own in enumerate(linkage.outputs):
            places.setdefault(plan.outputs[own].buffer, number)
        for number, x in enumerate(plan.buffers):
            if x.kind == BufferKind.WEIGHT:
                place = linkage.weight_offsets.get(number, 0)
            else:
                place = self._layout.place(x.offset) if x.kind == BufferKind.TEMPORARY else places[number]
            yield struct(kind=x.kind.name, nbytes_at=self._layout.place(x.nbytes), place=place)

    def _output(self, x: Output) -> str:
        return struct(
            type=int(x.dtype),
            rank=len(x.shape),
            dims_at=self._layout.place(*x.shape),
            buffer=-1 if x.buffer is None else x.buffer,
            element_count=len(x.elements),
            elements_at=self._layout.place(*(_stored_as(element, x.dtype) for element in x.elements)),
        )

    def _dispatch(self, dispatch: Dispatch) -> str:
        body = Body(self._symbols)
        tests = [(body.test(x.conditions), x.variant) for x in dispatch.rules]
        ending = ["if (fault) return -1;", *(f"if ({test}) return {number};" for test, number in tests[:-1])]
        select = self._source.function(
            "select", "const Index* sizes", body, [*ending, f"return {tests[-1][1]};"]
        )
        rows, counts = zip(*map(self._variant, dispatch.variants), strict=True)
        first, self._dispatch_values = self._dispatch_values, self._dispatch_values + max(counts)
        places = {min(self._symbols[x], 63) for x in (*_MACHINE_SIZES, *dispatch.symbols)}
        return struct(
            select=select,
            variants=self._source.array("Variant", rows),
            sizes_used=f"{sum(1 << x for x in places):#x}",
            first_value=first,
        )

    def _variant(self, variant: Variant) -> tuple[str, int]:
        """With the count of its values."""
        values, scratch = _Values(), [name for name, _ in variant.scratch]
        values.place(*(nbytes for _, nbytes in variant.scratch))
        launches = [self._launch(x, scratch, values) for x in variant.launches]
        row = struct(
            evaluate=self._source.evaluator("variant", self._symbols, values),
            scratch_count=len(scratch),
            launch_count=len(launches),
            launches=self._source.array("PlanLaunch", launches),
        )
        return row, len(values)

    def _launch(self, launch: Launch[HostExpr], scratch: Sequence[str], values: _Values) -> str:
        def buffer(x: BufferRef) -> object:
            if isinstance(x, GlobalScratch):
                return x.name
            return x if isinstance(x, int) else f"SCRATCH - {scratch.index(x)}"

        own, tensor_maps = [*launch.grid, launch.shared_bytes, *launch.scalars], []
        for x in launch.tensor_maps:
            tensor_maps.append(self._tensor_map(x, len(own)))
            own += (x.start, *x.extents, *x.strides, *(x.im2col.lower + x.im2col.upper if x.im2col else ()))
        assert launch.kernel
        return struct(
            kernel=self._linkage.kernel_number(launch.kernel),
            threads=launch.threads,
            buffer_count=len(launch.buffers),
            tensor_map_count=len(tensor_maps),
            scalar_count=len(launch.scalars),
            values_at=values.place(*own),
            buffers=self._source.array("int", map(buffer, launch.buffers)),
            tensor_maps=self._source.array("PlanTensorMap", tensor_maps),
        )

    def _tensor_map(self, x: TensorMap[HostExpr], values_at: int) -> str:
        return struct(
            buffer=x.buffer,
            element_bytes=x.element_bytes,
            rounds_to_tf32=int(x.rounds_to_tf32),
            rank=len(x.extents),
            values_at=values_at,
            box=self._source.array("unsigned", x.box),
            im2col_strides=self._source.array("unsigned", x.im2col.traversal_strides if x.im2col else ()),
        )

    def _capacity(self) -> Capacity:
        plan = self._plan

        def in_all_steps(count: Callable[[Launch[HostExpr]], int]) -> int:
            most = [max(sum(map(count, x.launches)) for x in one.variants) for one in plan.dispatches]
            return sum(most[x.dispatch] for x in plan.steps)

        scratch = sum(max(len(x.scratch) for x in dispatch.variants) for dispatch in plan.dispatches)
        return Capacity(
            sizes=len(self._symbols),
            values=max(len(self._signature), len(self._layout)),
            buffers=len(plan.buffers) + _HEADER_BUFFERS + scratch,
            dispatches=len(plan.dispatches),
            dispatch_values=self._dispatch_values,
            commands=in_all_steps(lambda _: 1),
            arguments=in_all_steps(lambda x: len(x.buffers)),
            scalars=in_all_steps(lambda x: len(x.scalars)),
        )


def _stored_as(element: HostExpr, dtype: DataType) -> HostExpr:
    """An expression whose lowest bytes are the element's."""
    if all(x.op != SYMBOL for x in postorder([element])):
        return signed(real_sizes.bits_of(dtype.numpy().type(evaluate(element, {}))))
    assert isinstance(element, HostOp)
    return HostOp(
        f"{dtype.name.lower()}.cast", element if type_of(element) else HostOp("int64.from_size", element)
    )
