"""A generated kernel, with the meaning of each of its parameters."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from types import MappingProxyType

from onnxfuse._plan_ir.host_expr import HostExpr, host
from onnxfuse._plan_ir.launches import BufferRef, KernelSource, Launch, TensorMap, Text
from onnxfuse._symbolic.expression import Dim


@dataclass(frozen=True)
class KernelFunction:
    source: KernelSource
    buffers: tuple[BufferRef, ...]
    scalars: tuple[Dim | str, ...]  # a size, or the name of a setting that the launch supplies
    tensor_maps: tuple[TensorMap[HostExpr], ...] = ()

    def launch(
        self,
        schedule: str | Text,
        blocks: HostExpr,
        *,
        splits: HostExpr = 1,
        threads: int = 1,
        shared_bytes: HostExpr = 0,
        settings: Mapping[str, HostExpr] = MappingProxyType({}),
    ) -> Launch[HostExpr]:
        """The grid is `blocks` x `splits`."""
        return Launch(
            kernel=self.source,
            buffers=self.buffers,
            grid=(blocks, splits, 1),
            threads=threads,
            shared_bytes=shared_bytes,
            scalars=tuple(settings[x] if isinstance(x, str) else host(x) for x in self.scalars),
            tensor_maps=self.tensor_maps,
            schedule=(schedule,) if isinstance(schedule, str) else schedule,
        )


def kernel_name(kind: str, text: str) -> str:
    """Kernels with the same `text` share a name, and so are compiled once."""
    return f"{kind}_{hashlib.sha256(text.encode()).hexdigest()[:10]}"
