"""The report as one HTML file that needs nothing else.

Names reach the page only as JSON, and its script sets them only as text.
"""

import base64
import hashlib
import json
from collections.abc import Mapping
from importlib import resources
from typing import Any

from onnxfuse._report import digest
from onnxfuse._report.render.wording import printable
from onnxfuse._report.schema import Report
from onnxfuse._support.errors import InputError
from onnxfuse._targets.registry import gpu_rooflines

_SCRIPTS = ("elements", "graph", "charts", "details", "page")


def report_html(report: Report, sources: Mapping[str, str], gpu: str | None = None) -> str:
    """`sources` are the kernels' by name, as far as they are known. The roofline starts at `gpu`."""
    # Kernels share their headers, so each paragraph is stored once.
    paragraphs: dict[str, int] = {}
    kernels = {
        name: [paragraphs.setdefault(x, len(paragraphs)) for x in source.split("\n\n")]
        for name, source in sources.items()
    }
    shown = {
        "report": report,
        "changes": [x._asdict() for x in digest.changes(report)],
        "facts": list(digest.facts(report).items()),
        "caveats": digest.caveats(report),
        "layers": [
            {"id": x.first["id"], "repeats": x.repeats, "share": x.share} for x in digest.layers(report)
        ],
        "misses": [x._asdict() for x in digest.near_misses(report["refusals"])],
        "left": [x._asdict() for x in digest.left_nodes(report["fallbacks"])],
        "opLists": list(map(digest.op_list, report["fused_ops"])),
        "leftOps": digest.left_ops(report),
        "language": "C" if digest.is_for_cpu(report) else "CUDA",
        "gpus": [] if digest.is_for_cpu(report) else [x._asdict() for x in gpu_rooflines()],
        "gpu": _gpu_named(gpu, report["assumptions"]["arch"]),
    }
    data = json.dumps(
        _printable(shown) | {"kernels": kernels, "paragraphs": list(paragraphs)}, separators=(",", ":")
    )
    style, script = _asset("page.css"), "\n".join(_asset(f"{name}.js") for name in _SCRIPTS)
    parts = {
        "POLICY": f"default-src 'none'; style-src '{_hash(style)}'; script-src '{_hash(script)}'",
        "STYLE": style,
        "SCRIPT": script,
        # Last, so that nothing in it is taken for another part's place.
        "DATA": data.replace("&", "\\u0026").replace("<", "\\u003c").replace(">", "\\u003e"),
    }
    page = _asset("page.html")
    for name, text in parts.items():
        page = page.replace(f"@{name}@", text)
    return page


def _gpu_named(name: str | None, arch: str) -> str:
    gpus = gpu_rooflines()
    if name is None:
        return next((x.name for x in gpus if x.arch == arch.removesuffix("a")), "A100")
    if found := next((x.name for x in gpus if x.name.casefold() == name.casefold()), None):
        return found
    raise InputError(f"--gpu {name} is not one of {', '.join(x.name for x in gpus)}")


def _printable(value: Any) -> Any:
    if isinstance(value, dict):
        return {printable(key): _printable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_printable, value))
    return printable(value) if isinstance(value, str) else value


def _asset(name: str) -> str:
    return resources.files(__package__).joinpath("page", name).read_text(encoding="utf-8")


def _hash(text: str) -> str:
    return f"sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}"
