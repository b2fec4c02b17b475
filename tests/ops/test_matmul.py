import pytest

from tests.ops.tables import Table, ops_without_a_case

TABLES = {
    "einsum": Table(
        "float[2, N, 3, 8] a, float[2, 5, 3, 8] b, float[3, 8, 4] w, float[8, 4] v",
        [
            "Einsum(a, b, equation='bqhd,bkhd->bhqk')",
            "Einsum(a, w, equation='...hd, hdo -> ...o')",
            "Einsum(a, v, equation='...z,za')",
        ],
        sizes={"N": [7, 1]},
        launches=3,
    ),
    "einsum that is no product": Table(
        "float[3, 3] a", ["Einsum(a, equation='ii')", "Einsum(a, a, equation='ij,jk->i')"], fallback_nodes=2
    ),
    "batches broadcast": Table("float[2, 1, 5, 7] a, float[3, 7, 4] b", ["MatMul(a, b)"]),
    "vectors": Table("float[2, 7, 7] a, float[7] v", ["MatMul(a, v)", "MatMul(v, a)", "MatMul(v, v)"]),
    "degenerate sizes": Table(
        "float[M, K] a, float[K, 3] b", ["MatMul(a, b)"], sizes={"M": [2, 0, 1], "K": [0, 5, 1]}
    ),
    "integers": Table("int64[5, 7] a, int64[7, 3] b", ["MatMul(a, b)"]),
    "doubles": Table("double[5, 7] a, double[7, 3] b", ["MatMul(a, b)"]),
    "halves": Table("float16[5, 7] a, float16[7, 3] b", ["MatMul(a, b)"]),
    "gemm": Table(
        "float[7, 5] a, float[3, 7] b, float[5, 1] c",
        ["Gemm(a, b, c, transA=1, transB=1, alpha=0.5, beta=-2.0)", "Gemm(b, a, 1.5)"],
    ),
}


@pytest.mark.parametrize("name", TABLES)
def test_matches_onnx_runtime(name, device):
    TABLES[name].check(device)


def test_every_op_has_a_case():
    assert not ops_without_a_case("matmul", TABLES)
