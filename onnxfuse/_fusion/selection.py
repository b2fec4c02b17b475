"""Which fusions the user wants, and which are left to ONNX Runtime."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace

from onnxfuse._fusion.format.file_format import FusedOp
from onnxfuse._fusion.outline import Region
from onnxfuse._support.errors import InputError
from onnxfuse._support.kinds import KINDS, is_of_kind

_NONE = "none"  # among the fallbacks, it drops those that a fused file has


@dataclass(frozen=True)
class Selection:
    """The user's choice of fusions. `only` holds kinds; `skip` and `fallback` hold kinds and ids."""

    only: tuple[str, ...] = ()
    skip: tuple[str, ...] = ()
    fallback: tuple[str, ...] = ()
    # What a fused file had left to ONNX Runtime: the reasons, by the fused ops' ids and their nodes' names.
    kept: Mapping[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for kind in self.only:
            if kind not in KINDS:
                raise InputError(f"only: {kind!r} is not a kind; the kinds are {', '.join(KINDS)}")

    def keeping(self, earlier: Collection[FusedOp]) -> "Selection":
        """Keep a fused file's fallbacks. They follow their nodes, which may now be grouped otherwise."""
        return self if _NONE in self.fallback else replace(self, kept=_left_to_onnx_runtime(earlier))

    def reason_to_skip(self, region: Region) -> str | None:
        if name := _match(self.skip, region):
            return f"it was skipped on request ({name})"
        if self.only and not _match(self.only, region):
            return f"only {', '.join(self.only)} was asked for"
        return None

    def reason_to_fall_back(self, region: Region) -> str | None:
        if name := _match(self.fallback, region):
            return f"it was left to ONNX Runtime on request ({name})"
        names = [region.id, *(node.name or "" for node in region.members)]
        return min((self.kept[x] for x in names if x in self.kept), default=None)

    def reason_to_block(self, ring: Region) -> str | None:
        """Why a windowed op is taken apart into its collective and its GEMMs, or None if it stays."""
        if name := _match(self.fallback, ring):
            raise InputError(f"fallback: ONNX Runtime cannot run the collective in {name}; skip it instead")
        of_parts = (
            _match((*self.skip, *self.fallback), x) or (self.reason_to_fall_back(x) and x.id)
            for x in ring.parts
        )
        name = next(filter(None, of_parts), None)
        return self.reason_to_skip(ring) or (name and f"its GEMM was left out on request ({name})")

    def require_known(self, ids: Collection[str]) -> None:
        """Refuse an unknown id, since a mistyped one would otherwise be ignored silently."""
        for option, names in (("skip", self.skip), ("fallback", [x for x in self.fallback if x != _NONE])):
            for name in names:
                if name not in KINDS and name not in ids:
                    raise InputError(
                        f"{option}: {name!r} is neither a kind ({', '.join(KINDS)}) "
                        "nor the id of a fused op in this model's report"
                    )


def _match(names: Iterable[str], region: Region) -> str | None:
    return next((name for name in names if name == region.id or is_of_kind(region.kind, name)), None)


def _left_to_onnx_runtime(fused_ops: Collection[FusedOp]) -> dict[str, str]:
    """The reasons for fallbacks, by id and node name, without nodes that our kernels recompute too."""
    ours = {node.name for x in fused_ops if not x.fallback for node in x.nodes}
    return {
        name: x.fallback
        for x in fused_ops
        for name in (x.id, *(node.name for node in x.nodes))
        if x.fallback and name and name not in ours
    }
