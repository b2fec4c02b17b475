"""The report as one HTML file that needs nothing else.

Names reach the page only as JSON, and its script sets them only as text.
"""

import base64
import hashlib
import json
from collections.abc import Mapping
from importlib import resources
from typing import Any

from onnxfuse._report.commands import Commands
from onnxfuse._report.comparison import Comparison
from onnxfuse._report.profile import Profile
from onnxfuse._report.render.page_data import page_data
from onnxfuse._report.render.wording import printable

_SCRIPTS = (
    "dagre.min",
    "elements",
    "address",
    "sections",
    "calibration",
    "layout",
    "graph",
    "details",
    "search",
    "page",
)


def report_html(
    profile: Profile, commands: Commands, sources: Mapping[str, str], comparison: Comparison | None = None
) -> str:
    """`sources` are the kernels' by name, as far as they are known."""
    # Kernels share their headers, so each paragraph is stored once.
    paragraphs: dict[str, int] = {}
    kernels = {
        name: [paragraphs.setdefault(x, len(paragraphs)) for x in source.split("\n\n")]
        for name, source in sources.items()
    }
    shown = page_data(profile, commands, comparison)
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
