"""From a model to a fused model and its report."""

from onnxfuse._optimize.describe import Description, describe

__all__ = ["Description", "describe"]
