"""Compiles, after a plan's first run, the kernels that other sizes would stall for.

Variants round differently, so a general one cannot stand in while a better one is built: a result would
depend on timing. This only fills the kernel cache, and changes no session's choice.
"""

from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager
from typing import Any

from onnxfuse._plan.partition import Partition
from onnxfuse._plan_ir.host_expr import Sizes
from onnxfuse._target_api.target import Target

_SIZES = (1, 2, 4, 16, 64, 256, 1024)  # most choices change at small ones


def precompile(
    partition: Partition, target: Target, loaded: Collection[str], build_lock: AbstractContextManager[Any]
) -> Iterator[None]:
    """Yields between steps. It compiles one kernel at a time, to leave the other cores to the runs."""
    done, sketches = set(loaded), [x.sketch() for x in partition.specializers]
    for sizes in filter(partition.plan.allows, _samples(partition)):
        for sketch in (x for x in sketches if not x.dispatch.select(sizes)):
            with build_lock:
                variant = sketch.variant_at(sizes)
            for launch in variant.launches:
                if launch.kernel and launch.name not in done:
                    done.add(launch.name)
                    yield
                    target.compile_all([launch.kernel.source])
            yield


def plan_and_precompile(
    plan: Callable[[], Partition],
    target: Target,
    loaded: Collection[str],
    build_lock: AbstractContextManager[Any],
) -> Iterator[None]:
    """For a plan that no run has needed yet. The plan itself is dropped, since its sizes were a guess."""
    with build_lock:
        partition = plan()
    yield from precompile(partition, target, loaded, build_lock)


def _samples(partition: Partition) -> Iterator[Sizes]:
    """Those of the first run, and then each symbol alone beside those and beside the least sizes."""
    hints = {str(symbol): hint for symbol, hint in partition.trace.shape_env.hints.items()}
    yield hints
    for size in _SIZES:
        for others in (dict.fromkeys(hints, 1), hints):
            yield from (others | {name: size} for name in partition.plan.symbols)
