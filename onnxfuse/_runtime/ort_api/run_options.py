"""Honour ONNX Runtime's `RunOptions`, or refuse them."""

import functools
from collections.abc import Callable
from typing import Any

import onnx

from onnxfuse._graph.onnx_runtime import import_runtime, open_session
from onnxfuse._support.errors import InputError, OnnxfuseError


def termination_check(options: Any, has_overridable_initializers: bool) -> Callable[[], None]:
    """A function that raises once `terminate` is set. It has been called once."""
    if not isinstance(options, import_runtime().RunOptions):
        raise InputError(f"run_options must be an onnxruntime.RunOptions, not {options!r}")

    def check() -> None:
        if options.terminate:
            raise OnnxfuseError("the run was stopped, since run_options.terminate is set")

    check()
    # A LoRA adapter feeds these. Python cannot read adapters back, but a model without inputs refuses them.
    if has_overridable_initializers:
        try:
            _probe().run(None, {}, options)
        except Exception as error:
            check()
            # Arenas to shrink are looked for after the inputs, and the probe may lack them.
            if "arena" not in str(error):
                raise InputError(
                    "onnxfuse cannot honour run_options that hold an adapter: feed its parameters as inputs"
                ) from error
    return check


@functools.cache
def _probe() -> Any:
    model = onnx.parser.parse_model("""<ir_version: 8, opset_import: ["": 13]>
        probe () => (float y) { y = Constant<value_float = 0.0>() }""")
    return open_session(model, optimize=False, threads=1)
