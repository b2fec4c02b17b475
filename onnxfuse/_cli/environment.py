"""What this machine has, and what each device still needs."""

import contextlib
import importlib.metadata
import os
import platform
import shlex
import shutil
import sys
from collections.abc import Callable
from typing import NamedTuple

import onnx

from onnxfuse._graph.onnx_runtime import cuda_provider_works, listed_providers
from onnxfuse._runtime.session import InferenceSession
from onnxfuse._support.errors import OnnxfuseError
from onnxfuse._targets.registry import check_settings, require_device
from onnxfuse._toolchain import (
    build_shared_library,
    cache_folder,
    compile_cuda,
    find_c_compiler,
    nvrtc_version,
)
from onnxfuse._toolchain.c_compiler import zig_compiler

_PACKAGES = (
    "onnxfuse", "onnx", "onnx-ir", "onnxruntime", "onnxruntime-gpu", "numpy",
    "cupy-cuda13x", "cupy-cuda12x", "cuda-bindings", "mpi4py", "mpich", "ziglang",
)  # fmt: skip
_PIP = "python -m pip"


class Lack(NamedTuple):
    what: str
    command: str = ""


class Finding(NamedTuple):
    subject: str
    words: str
    lacks: list[Lack]


def installed() -> dict[str, str]:
    found = {"Python": f"{platform.python_version()} on {sys.platform}, {platform.machine()}"}
    found |= {name: version for name in _PACKAGES if (version := _version(name))}
    with contextlib.suppress(OnnxfuseError):
        found["NVRTC"] = "{}.{}".format(*nvrtc_version())
    with contextlib.suppress(OnnxfuseError, ValueError):
        found["C compiler"] = " ".join(find_c_compiler())
    return found | {"Kernel cache": str(cache_folder())}


def findings() -> list[Finding]:
    major = 12 if _version("cupy-cuda12x") or _version("nvidia-cuda-nvrtc-cu12") else 13
    runtime = _lack(listed_providers, f"{_PIP} install --force-reinstall onnxruntime-gpu")
    if _version("onnxruntime") and _version("onnxruntime-gpu"):
        again = f"{_PIP} uninstall -y onnxruntime onnxruntime-gpu && {_PIP} install onnxruntime-gpu"
        runtime.append(Lack("onnxruntime and onnxruntime-gpu overwrite each other's files", again))
    nvrtc = _lack(
        lambda: compile_cuda('extern "C" __global__ void probe() {}', "sm_80"),
        f'{_PIP} install "cuda-bindings=={major}.*" '
        + ('"nvidia-cuda-nvrtc==13.*"' if major == 13 else "nvidia-cuda-nvrtc-cu12"),
    )
    compiler = _lack(
        lambda: build_shared_library({"probe.c": "#include <math.h>\nint probe(void) { return 0; }"}),
        _compiler_remedy(),
    )
    settings = _lack(check_settings, "unset ONNXFUSE_DISTRUST")
    gpu, gpu_lacks = _gpu(major)
    found = [
        Finding("cuda", f"the generated kernels on {gpu}", gpu_lacks + nvrtc + settings),
        Finding("emulator", "the same kernels on the CPU, for verify", nvrtc + compiler + settings),
        Finding("cpu", "native kernels", runtime + compiler),
    ]
    if not gpu_lacks and not runtime:
        command = f'{_PIP} install "onnxruntime-gpu[cuda,cudnn]"'
        lacks = (
            [] if cuda_provider_works() else [Lack("ONNX Runtime's CUDA provider does not run here", command)]
        )
        found.append(Finding("cuda fallbacks", "nodes without a kernel stay on the GPU", lacks))
    return found


def _compiler_remedy() -> str:
    if os.environ.get("CC"):
        return "unset CC"
    if shutil.which("cc") and _version("ziglang"):  # as where the C library's headers are missing
        return f"export CC={shlex.quote(shlex.join(zig_compiler()))}"
    return f"{_PIP} install --force-reinstall ziglang"


def _gpu(major: int) -> tuple[str, list[Lack]]:
    try:
        gpu = require_device("cuda").machine
    except OnnxfuseError as error:
        lacks = []
        if isinstance(error.__cause__, ImportError):
            lacks.append(Lack("CuPy cannot be imported", f"{_PIP} install cupy-cuda{major}x"))
        if shutil.which("nvidia-smi") is None:
            lacks.append(
                Lack(
                    "No NVIDIA driver was found. A GPU needs one, and in a container --gpus all too.",
                    "sudo ubuntu-drivers install" if shutil.which("ubuntu-drivers") else "",
                )
            )
        return "a GPU", lacks or [
            Lack(f"{error}. CUDA 13 needs driver 580 or later; this shows yours", "nvidia-smi")
        ]
    return f"{gpu.name} ({gpu.arch})", _lack(_launch_a_kernel, "")


def _launch_a_kernel() -> None:
    """Twice, since the second run is a graph's."""
    model = onnx.parser.parse_model("""<ir_version: 8, opset_import: ["": 13]>
        g (float[1] x) => (float[1] y) { y = Neg(x) }""")
    session = InferenceSession(model, "cuda")
    for x in (1, 2):
        if session.run(None, {"x": [x]})[0] != -x or not session.stats.launches:
            raise OnnxfuseError("a kernel gave a wrong result, or did not run")


def _lack(attempt: Callable[[], object], command: str) -> list[Lack]:
    try:
        attempt()
    except (OnnxfuseError, ValueError) as error:
        return [Lack(str(error), command)]
    return []


def _version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None
