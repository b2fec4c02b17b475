"""What no data set exercised, in sentences."""

from collections import Counter
from collections.abc import Iterator, Sequence

import onnx_ir as ir

from onnxfuse._fusion.format.file_format import FusedOp
from onnxfuse._graph.control_flow import If, control_flow
from onnxfuse._graph.edges import nested_graphs
from onnxfuse._report.render.wording import counted
from onnxfuse._runtime.debug.observation import RunLog

_MOST_NAMED = 6


class Coverage:
    """The coverage of the first session. Later sessions of the model are matched by position and name."""

    def __init__(self, model: ir.Model, fused_ops: Sequence[FusedOp]) -> None:
        self._model, self._fused_ops = model, fused_ops
        self._trips = Counter[int]()
        self._launched: set[str] = set()

    def add(self, model: ir.Model, log: RunLog) -> None:
        self._trips.update({place: log.trips[x] for place, x in enumerate(nested_graphs(model.graph))})
        self._launched.update(x.id for x in log.launched)

    def gaps(self) -> Iterator[str]:
        entered = {x for place, x in enumerate(nested_graphs(self._model.graph)) if self._trips[place]}
        for node, flow in control_flow(self._model).items():
            if node.graph not in entered:
                continue
            if isinstance(flow, If):
                branches = {"then": flow.then_branch, "else": flow.else_branch}
                for name in (name for name, x in branches.items() if x not in entered):
                    yield f"The {name} branch of the If {node.name}, which was never taken."
            elif flow.body not in entered:
                yield f"The body of the Loop {node.name}, which made no trip."
        idle = [x for x in self._fused_ops if x.id not in self._launched]
        for words, ids in (
            ("that never ran", [x.id for x in idle if not x.fallback]),
            ("left to ONNX Runtime", [x.id for x in idle if x.fallback]),
        ):
            if ids:
                yield f"{counted(len(ids), 'fused op')} {words}: {listed(ids)}."


def listed(names: Sequence[str]) -> str:
    rest = len(names) - _MOST_NAMED
    return ", ".join(names[:_MOST_NAMED]) + f" and {rest:,} more" * (rest > 0)
