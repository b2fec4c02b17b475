"""Lower a ranking along rows, with its pointwise prologue and epilogue."""

from onnxfuse._ir.scalar import read
from onnxfuse._ir.tensor import Ranking
from onnxfuse._lowering.kernel_ir.kernels import Kernel, RankingKernel
from onnxfuse._lowering.region import Region, axes_of
from onnxfuse._ops.compose import replaced
from onnxfuse._symbolic.indexing import loop_index


def lower_ranking(region: Region, ranking: Ranking) -> Kernel:
    (x,), axis, index = ranking.operands, ranking.axis, loop_index("i", ranking.shape)
    column, result = loop_index("c", (x.shape[axis],)), read(ranking, index)
    return RankingKernel(
        kind="reduce",
        stores=region.epilogue(result),
        rows=axes_of(replaced(index, axis)),
        columns=axes_of(column),
        ranks=axes_of((index[axis],)),
        value=region.at(x, replaced(index, axis, *column)),
        is_descending=ranking.is_descending,
        result=result,
    )
