import pytest


@pytest.fixture
def report():
    """Three like layers, one other fused op, and something in every section."""

    def fused_op(kind, number, *op_types):
        return {
            "id": f"{kind}_{number}",
            "kind": kind,
            "function": f"{kind}_abc",
            "nodes": [{"name": f"/layer.{number}/{op_type}", "op_type": op_type} for op_type in op_types],
            "kernels": [f"{kind}_abc"],
            "schedule": "tile 64x64",
            "bytes": 1_500_000,
            "flops": 2_000_000_000,
        }

    return {
        "format_version": 1,
        "model": "model.onnx",
        "assumptions": {"shapes": {"ids": [1, 128]}, "arch": "sm_80", "precision": "tf32", "exact": True},
        "summary": {
            "kernels_before": 1200,
            "kernels_after": 4,
            "fallback_nodes": 1,
            "bytes_before": 999_999,
            "bytes_after": 512,
            "flops": 8_000_000_000,
            "fusions": {"reduce": 1, "gemm": 3, "conv": 0},
        },
        "simplifications": {"constants folded": 7},
        "fused_ops": [
            *(fused_op("gemm", layer, "MatMul", "Add", "Add") for layer in range(3)),
            fused_op("reduce", 3, "Softmax"),
        ],
        "refusals": [
            {"kind": "attention", "node": f"/layer.{layer}/Softmax", "reason": f"/layer.{layer}/Pad reads it"}
            for layer in range(3)
        ],
        "fallbacks": [{"node": "sum", "op_type": "CumSum", "reason": "it has no kernel"}],
    }
