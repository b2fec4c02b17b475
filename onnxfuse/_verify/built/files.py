"""The files of a built model, and the faults in them that ONNX Runtime would name badly or crash on."""

import json
import platform
import re
import struct
import sys
from dataclasses import dataclass
from pathlib import Path

import onnx_ir as ir

from onnxfuse._build.built_model import DOMAIN_PREFIX
from onnxfuse._graph.io.built import BUILD_KEY
from onnxfuse._graph.io.load import load_model
from onnxfuse._support.errors import InputError, OnnxfuseError
from onnxfuse._support.precision import PRECISIONS

# Of a little-endian 64-bit ELF file: its machine, and the offset, size and count of its section headers.
_ELF_START, _ELF_HEADER = b"\x7fELF\x02\x01", struct.Struct("<18xH20xQ10xHH2x")
_ELF_MACHINES = {62: "x86_64", 183: "aarch64"}


@dataclass(frozen=True)
class BuiltModel:
    path: Path
    model: ir.Model
    library: Path
    device: str
    targets: list[str]
    precision: str


def load_built(path: Path, device: str | None, precision: str | None, **others: object) -> BuiltModel:
    """Refuses the options that the build has settled. `others` are named as their flags."""
    built = _load(path)
    for name, given, own in (("device", device, built.device), ("precision", precision, built.precision)):
        if given not in (None, "auto", own):
            raise InputError(f"--{name} {given} cannot apply to {path}, which was built for {own}")
    for name in (name for name, given in others.items() if given):
        raise InputError(f"--{name} is for a fused or a plain model, and {path} is a built one")
    _check_library(built)
    return built


def _load(path: Path) -> BuiltModel:
    model = load_model(path, may_be_built=True)
    try:
        stated = json.loads(model.metadata_props[BUILD_KEY])
    except (ValueError, RecursionError):
        stated = None
    match stated:
        # With a path for its library, a model could have any code on this machine run.
        case {"library": str(name), "device": "cpu" | "cuda", "targets": list(), "precision": precision} if (
            re.fullmatch(r"lib\w{1,200}\.so", name) and precision in PRECISIONS
        ):
            return BuiltModel(
                path=path,
                model=model,
                library=path.with_name(name),
                device=stated["device"],
                targets=list(map(str, stated["targets"])),
                precision=precision,
            )
    raise InputError(f"cannot load {path}: its metadata {BUILD_KEY} is damaged, or is a later release's")


def _check_library(built: BuiltModel) -> None:
    """That it is there, whole, this model's, and for this kind of machine."""
    library = built.library
    if not library.is_file():
        raise InputError(f"the library {library} is missing, and {built.path} cannot run without it")
    try:
        content = library.read_bytes()
    except OSError as error:
        raise InputError(f"cannot read the library {library}: {error.strerror}") from error
    if not content.startswith(_ELF_START) or len(content) < _ELF_HEADER.size:
        raise InputError(f"{library} is not a shared library")
    number, offset, size, count = _ELF_HEADER.unpack_from(content)
    # The section headers come last. The dynamic loader would map the missing part and die of SIGBUS.
    if len(content) < (end := offset + size * count):
        raise InputError(f"the library {library} is truncated: it has {len(content)} bytes of {end}")
    if any(x.startswith(DOMAIN_PREFIX) and x.encode() not in content for x in built.model.opset_imports):
        raise InputError(f"the library {library} is another model's or another build's, not {built.path}'s")
    machine = _ELF_MACHINES.get(number, f"ELF machine {number}")
    # Not an UnavailableError, which would end the run: other builds in the folder may suit this machine.
    if (sys.platform, platform.machine()) != ("linux", machine):
        raise OnnxfuseError(
            f"the library {library} is for Linux on {machine}, "
            f"and this is {platform.system()} on {platform.machine()}: run this command there"
        )
