"""Lower a recurrence, with pointwise epilogues on its sequence and on its final states."""

from collections.abc import Iterator, Mapping, Sequence

from onnxfuse._ir.dtypes import compute_type
from onnxfuse._ir.recurrence import Recurrence, Stage
from onnxfuse._ir.scalar import Read, read
from onnxfuse._ir.tensor import Placeholder, Tensor
from onnxfuse._lowering.kernel_ir.kernels import Kernel, Store
from onnxfuse._lowering.kernel_ir.recurrence import EACH_STEP, FINAL, RecurrenceKernel, RecurrenceStage
from onnxfuse._lowering.region import NotOneKernelError, Region, axes_of, place_of
from onnxfuse._symbolic.expression import evaluate
from onnxfuse._symbolic.indexing import Index, loop_index


def lower_recurrence(region: Region, anchors: Sequence[Recurrence]) -> Kernel:
    cell = anchors[0].cell
    if len(anchors) < len(region.anchors) or any(x.cell is not cell for x in anchors):
        raise NotOneKernelError("a recurrence shares its kernel only with pointwise work")
    index = loop_index("i", (cell.steps, *cell.initial[0].shape))
    (k,) = loop_index("k", cell.initial[0].shape[-1:])
    finals = {x.final: read(x, index[1:]) for x in anchors if x.final is not None}
    result = next((read(x, index) for x in anchors if x.final is None), None)

    def supplied() -> Read:
        return read(Placeholder(compute_type(anchors[0].dtype), ()), ())

    states = tuple(finals.get(number) or supplied() for number in range(len(cell.initial)))

    def lowered(stage: Stage) -> RecurrenceStage:
        _, columns, units = stage.weight.shape
        (n,) = loop_index("n", (columns,))
        products = tuple(supplied() for _ in range(evaluate(columns // units, {})))
        updated = tuple(stage.update(region.at, index, products, states))
        weight = region.at(stage.weight, (index[1], n, k))
        return RecurrenceStage(stage.source, axes_of((n,)), weight, products, updated)

    time, directions, batch, units = (axes_of((x,)) for x in index)
    return RecurrenceKernel(
        kind="recurrence",
        stores=tuple(_stores(region, {EACH_STEP: [result] if result else [], FINAL: [*finals.values()]})),
        time=time,
        directions=directions,
        batch=batch,
        units=units,
        k=axes_of((k,)),
        forward=cell.forward,
        states=states,
        initial=tuple(region.at(x, index[1:]) for x in cell.initial),
        stages=tuple(map(lowered, cell.stages)),
        result=result,
    )


def _stores(region: Region, results: Mapping[int, Sequence[Read]]) -> Iterator[Store]:
    """Each output goes with the one part whose `results` are all that it needs."""
    places: dict[int, dict[Tensor, Index]] = {
        part: region.matching({x.tensor: x.index for x in reads}) for part, reads in results.items()
    }
    for output in region.outputs:
        for part, reads in results.items():
            if (index := place_of(output, places[part])) is not None:
                value = region.at(output, index)
                if set(region.anchor_reads([value])) <= set(reads):
                    yield Store(output, index, value, part)
                    break
        else:
            raise NotOneKernelError("an epilogue sees only its own element of a recurrence's state", output)
