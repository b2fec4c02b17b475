"""Which fusions the user wants, and which are left to ONNX Runtime."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass

from onnxfuse._errors import InputError
from onnxfuse._fusion.write_functions import Region
from onnxfuse._kinds import KINDS, is_of_kind


@dataclass(frozen=True)
class Selection:
    """`only` holds kinds; the other two hold kinds and ids."""

    only: tuple[str, ...] = ()
    skip: tuple[str, ...] = ()
    fallback: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        for kind in self.only:
            if kind not in KINDS:
                raise InputError(f"only: {kind!r} is not a kind; the kinds are {', '.join(KINDS)}")

    def reason_to_skip(self, region: Region) -> str | None:
        if name := _match(self.skip, region):
            return f"it was skipped on request ({name})"
        if self.only and not _match(self.only, region):
            return f"only {', '.join(self.only)} was asked for"
        return None

    def reason_to_fall_back(self, region: Region) -> str | None:
        name = _match(self.fallback, region)
        return name and f"it was left to ONNX Runtime on request ({name})"

    def reason_to_block(self, ring: Region) -> str | None:
        """Why a windowed op is taken apart into its collective and its products."""
        if name := _match(self.fallback, ring):
            raise InputError(f"fallback: ONNX Runtime cannot run the collective in {name}; skip it instead")
        of_parts = (_match((*self.skip, *self.fallback), x) for x in ring.parts)
        name = next(filter(None, of_parts), None)
        return self.reason_to_skip(ring) or (name and f"its product was left out on request ({name})")

    def require_known(self, ids: Collection[str]) -> None:
        """A mistyped id would otherwise change nothing, and say nothing."""
        for option, names in (("skip", self.skip), ("fallback", self.fallback)):
            for name in names:
                if name not in KINDS and name not in ids:
                    raise InputError(
                        f"{option}: {name!r} is neither a kind ({', '.join(KINDS)}) "
                        "nor the id of a fused op in this model's report"
                    )


def _match(names: Iterable[str], region: Region) -> str | None:
    return next((name for name in names if name == region.id or is_of_kind(region.kind, name)), None)
