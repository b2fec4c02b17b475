"""How to install an extra. onnxfuse itself is on no package index, so the command names the packages."""

import importlib.metadata

from packaging.requirements import Requirement


def install_command(extra: str) -> str:
    try:
        requirements = list(map(Requirement, importlib.metadata.requires("onnxfuse") or ()))
    except importlib.metadata.PackageNotFoundError:
        return f'pip install ".[{extra}]" in the onnxfuse folder'
    packages = (
        f'"{x.name}{x.specifier}"'
        for x in requirements
        if x.marker and x.marker.evaluate({"extra": extra}) and not x.marker.evaluate({"extra": ""})
    )
    return " ".join(["pip install", *packages])


def cuda_advice() -> str:
    return (
        f"for the [cuda13] extra, run {install_command('cuda13')}; "
        f"or, with a CUDA 12 driver, {install_command('cuda12')}"
    )
