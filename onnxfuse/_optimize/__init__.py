"""From a model to a fused model and its report."""

from onnxfuse._codegen.cuda.target import ARCHITECTURES
from onnxfuse._optimize.describe import Description, describe
from onnxfuse._optimize.result import OptimizeResult, optimize, report_path

__all__ = ["ARCHITECTURES", "Description", "OptimizeResult", "describe", "optimize", "report_path"]
