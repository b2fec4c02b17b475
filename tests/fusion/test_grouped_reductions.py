"""Reductions that run inside a product's tile, and those that only start there."""

import numpy as np
import pytest

import onnxfuse
from onnxfuse._optimize import describe
from onnxfuse._targets.cuda.codegen.gemm.config import GEMM_CONFIGS
from onnxfuse._toolchain import compile_cuda
from tests.kernels.inspection import forced_gemm, last_calls, last_schedules
from tests.ops.codes import any_codes, codes
from tests.support import assert_matches_reference, parse, random, reference_outputs, refusals, regions

REDUCTIONS = {
    "sum": "y = ReduceSum<keepdims = 0>(groups, axes)",
    "mean": "y = ReduceMean<keepdims = 0>(groups, axes)",
    "max": "y = ReduceMax<keepdims = 0>(groups, axes)",
    "min": "y = ReduceMin<keepdims = 0>(groups, axes)",
    "absolute max": "sizes = Abs(groups) y = ReduceMax<keepdims = 0>(sizes, axes)",
}
RMS_NORM = """
    squares = Mul(groups, groups) mean = ReduceMean(squares, axes) root = Sqrt(mean)
    normed = Div(groups, root) y = Reshape(normed, flat)"""


def grouped(shape, axes, rest, outputs="float[?, ?] y", columns=256, rows="M"):
    return parse(
        f"""
        g (float[{rows}, 40] x) => ({outputs}) {{
            p = MatMul(x, w)
            biased = Add(p, bias)
            groups = Reshape(biased, shape)
            {rest}
        }}""",
        21,
        w=random(40, columns) / 6,
        bias=random(columns),
        shape=np.int64(shape),
        axes=np.int64(axes),
        flat=np.int64([-1, columns]),
        top=np.float32(127),
    )


# The cpu target stores a GEMM's results, and reduces them in a second launch.
IN_THE_EPILOGUE = {"launches": 1, "cpu_launches": 2}


def kinds(session):
    return [call.kind for call in last_calls(session)]


def assert_reduced(session, where):
    if session.device == "cpu":
        assert kinds(session)[1] in ("reduce", "split_reduce")
    else:
        assert f"groups reduced {where}" in last_schedules(session)


@pytest.mark.parametrize("rest", REDUCTIONS.values(), ids=list(REDUCTIONS))
def test_groups_of_columns_are_reduced_in_the_tile(device, rest):
    model = grouped([0, -1, 32], [2], rest)
    assert [kind for kind, _ in regions(model)] == ["gemm"]
    assert_reduced(assert_matches_reference(model, device, M=[1, 37], **IN_THE_EPILOGUE), "in the tile")


@pytest.mark.parametrize("size", [2, 16, 128])
def test_groups_of_rows_are_reduced_in_the_tile(device, size):
    model = grouped([-1, size, 24], [1], REDUCTIONS["absolute max"], columns=24, rows=3 * size)
    assert_reduced(assert_matches_reference(model, device, **IN_THE_EPILOGUE), "in the tile")


def test_a_group_may_be_a_block_of_rows_and_columns(device):
    model = grouped([3, 8, 16, 16], [1, 3], REDUCTIONS["sum"], rows=24)
    assert_reduced(assert_matches_reference(model, device, **IN_THE_EPILOGUE), "in the tile")


def test_groups_may_be_rows_of_a_flattened_result():
    assert_matches_reference(grouped([-1, 16], [1], REDUCTIONS["max"], "float[?] y"), launches=1, M=[1, 5])


def test_the_reduced_value_is_a_second_smaller_output(device):
    model = grouped([0, -1, 32], [2], REDUCTIONS["absolute max"], "float[M, 256] biased, float[M, 8] y")
    assert_matches_reference(model, device, M=[1, 37], **IN_THE_EPILOGUE)


@pytest.mark.parametrize("size", [4, 64, 128])
@pytest.mark.parametrize(
    "rest", [RMS_NORM, "shares = Softmax(groups) y = Reshape(shares, flat)"], ids=["RMS norm", "softmax"]
)
def test_the_reduced_value_feeds_the_main_output(device, rest, size):
    model = grouped([0, -1, size], [2], rest)
    assert [kind for kind, _ in regions(model)] == ["gemm"]
    assert_matches_reference(model, device, M=[1, 37], **IN_THE_EPILOGUE)


@pytest.mark.parametrize("config", GEMM_CONFIGS[1::2], ids=str)
@pytest.mark.parametrize("split", [False, True])
def test_tiles_of_every_shape_normalize_their_groups(ptx_device, config, split):
    with forced_gemm(config, split):
        model = grouped([0, -1, 16], [2], RMS_NORM, columns=144)
        assert_matches_reference(model, ptx_device, launches=1, M=config.tile_m + 3)


def test_a_gated_product_is_quantized_in_blocks_with_their_scales(device):
    model = parse(
        """
        g (float[M, 16] x) => (int8[M, 3, 32] y, float[M, 3, 1] scales)
          <int64[3] blocks = {0, 3, 32}, int64[1] last = {2}, float top = {127}> {
            gate = MatMul(x, u)
            up = MatMul(x, v)
            gated = Mul(gate, up)
            groups = Reshape(gated, blocks)
            sizes = Abs(groups)
            largest = ReduceMax(sizes, last)
            scales = Div(largest, top)
            steps = Div(groups, scales)
            rounded = Round(steps)
            y = Cast<to = 3>(rounded)
        }""",
        # Whole numbers, so that the order of the sums cannot move a code.
        **{
            name: random(16, 96, dtype=np.int8, seed=seed).astype(np.float32)
            for seed, name in enumerate("uv")
        },
    )
    assert_matches_reference(model, device, feeds={"x": any_codes(np.int8)}, M=[1, 37], **IN_THE_EPILOGUE)


def test_groups_of_different_shapes_are_refused():
    rest = f"{REDUCTIONS['sum']} wide = Reshape(biased, other) z = ReduceMax<keepdims = 0>(wide, axes)"
    model = grouped(
        [0, -1, 32],
        [2],
        "other = Constant<value_ints = [0, -1, 64]>() " + rest,
        "float[?, ?] y, float[?, ?] z",
    )
    assert any(line.endswith("its reductions have groups of different shapes") for line in refusals(model))
    assert_matches_reference(model, launches=2, M=5)


@pytest.mark.parametrize("size", [24, 256])
def test_a_norm_over_groups_that_no_tile_holds_is_refused(size):
    model = grouped([0, -1, size], [2], RMS_NORM, columns=768)
    (line,) = refusals(model)
    assert f"no tile holds a group of 1 x {size}: its sides must be powers of two up to 128" in line
    assert_matches_reference(model, launches=2, M=5)


def test_a_reduction_over_scattered_columns_is_refused():
    model = grouped([0, 8, 32], [1], REDUCTIONS["sum"])
    (line,) = refusals(model)
    assert line.endswith("the groups of its reduction are not blocks of the GEMM's rows and columns")
    assert_matches_reference(model, launches=2, M=5)


def after_a_convolution(rest, outputs, opset=21):
    return parse(
        f"""
        g (float[N, 4, H, W] x) => ({outputs}) <int64[3] split = {{0, 4, -1}}> {{
            features = Conv<pads = [1, 1, 1, 1]>(x, w, bias)
            active = Relu(features)
            {rest}
        }}""",
        opset,
        w=random(40, 4, 3, 3),
        bias=random(40) + 50,  # a mean far above the deviation
        gain=np.ones(40, np.float32),
        shift=np.zeros(40, np.float32),
        gain_4=np.ones(4, np.float32),
        shift_4=np.zeros(4, np.float32),
    )


IMAGES = {"N": [1, 3, 2], "H": [1, 7, 13], "W": [2, 5, 11]}


def test_global_average_pooling_starts_in_the_epilogue(device):
    model = after_a_convolution("y = GlobalAveragePool(active)", "float[N, 40, 1, 1] y")
    assert regions(model) == [("conv", ["Conv", "Relu", "GlobalAveragePool"])]
    assert_reduced(assert_matches_reference(model, device, **IN_THE_EPILOGUE, **IMAGES), "across tiles")


def test_many_groups_are_finished_by_a_launch_of_their_own(device):
    model = after_a_convolution(
        "y = GlobalAveragePool(active)", "float[N, 40, 1, 1] y, float[N, 40, H, W] active"
    )
    session = assert_matches_reference(model, device, launches=2, N=40, H=3, W=3)
    assert kinds(session) == ["conv", "reduce" if device == "cpu" else "split_reduce"]


@pytest.mark.parametrize(
    ("norm", "groups"),
    [
        ("normed = GroupNormalization<num_groups = 4>(active, gain, shift)", 4),
        ("normed = InstanceNormalization(active, gain, shift)", 40),
        (
            "groups = Reshape(active, split) flat = InstanceNormalization(groups, gain_4, shift_4) "
            "shape = Shape(active) normed = Reshape(flat, shape)",
            4,
        ),
    ],
    ids=["GroupNorm", "InstanceNorm", "GroupNorm as exported"],
)
def test_the_statistics_of_a_norm_over_pixels_start_in_the_epilogue(device, norm, groups):
    def reference(x):
        """ONNX Runtime's GroupNorm loses a variance that is small beside the mean."""
        (active,) = reference_outputs(after_a_convolution("", "float[N, 40, H, W] active"), {"x": x})
        rows = active.astype(np.float64).reshape(len(x), groups, -1)
        normed = (rows - rows.mean(-1, keepdims=True)) / np.sqrt(rows.var(-1, keepdims=True) + 1e-5)
        return [-normed.reshape(active.shape).astype(np.float32)]

    model = after_a_convolution(f"{norm} y = Neg(normed)", "float[N, 40, H, W] y")
    assert [kind for kind, _ in regions(model)] == ["conv"]
    sizes = {"N": [1, 2], "H": [7, 13], "W": [5, 11]}
    session = assert_matches_reference(
        model, device, launches=2, cpu_launches=3, reference=reference, **sizes
    )
    assert kinds(session) == (["conv", "reduce", "pointwise"] if device == "cpu" else ["conv", "pointwise"])


@pytest.mark.parametrize("config", GEMM_CONFIGS[1::2], ids=str)
@pytest.mark.parametrize("split", [False, True])
def test_a_loss_and_a_maximum_share_the_pass_over_every_tile(ptx_device, config, split):
    model = parse(
        """
        g (float[M, 100] x, float[M, 150] target) => (float loss, float worst) {
            p = MatMul(x, w)
            error = Sub(p, target)
            squares = Mul(error, error)
            loss = ReduceMean<keepdims = 0>(squares)
            worst = ReduceMax<keepdims = 0>(error)
        }""",
        w=random(100, 150),
    )
    with forced_gemm(config, split):
        assert_matches_reference(model, ptx_device, launches=1, M=[2, config.tile_m + 3])


def test_a_bare_product_may_be_reduced():
    model = parse("g (float[M, 9] x, float[9, 7] w) => (float[1, 1] y) { p = MatMul(x, w) y = ReduceMax(p) }")
    assert_matches_reference(model, launches=1, M=50)


def test_long_rows_are_summed_across_tiles(device):
    assert_matches_reference(
        grouped([0, 2, 300], [2], REDUCTIONS["sum"], columns=600), device, M=[1, 3], **IN_THE_EPILOGUE
    )


def test_the_range_of_an_integer_product_is_found_in_its_epilogue(device):
    model = parse(
        """
        g (uint8[M, 32] x) => (uint8[M, 50] y, float scale, uint8 zero) {
            p = MatMulInteger(x, w)
            real = Cast<to = 1>(p)
            y, scale, zero = DynamicQuantizeLinear(real)
        }""",
        w=codes(np.int8, 32, 50) // 2,
    )
    # At 700 rows the cpu splits its reduction, whose partial results a further launch combines.
    session = assert_matches_reference(
        model, device, launches=2, cpu_launches=[3, 4], feeds={"x": any_codes(np.uint8)}, M=[3, 700]
    )
    assert_reduced(session, "across tiles")


@pytest.mark.parametrize(
    ("rows", "columns", "launches", "cpu_launches"), [(3, 50, 2, 3), (701, 50, 2, 3), (2, 40_000, 3, 5)]
)
def test_the_range_of_a_norms_result_is_found_by_the_norm(device, rows, columns, launches, cpu_launches):
    """Where a GPU's last block to finish combines partial results, the cpu takes another launch."""
    model = parse(
        """
        g (float[M, N] x) => (float[M, N] y, float top) {
            largest = ReduceMax<axes = [1]>(x)
            shifted = Sub(x, largest)
            top = ReduceMin<keepdims = 0>(shifted)
            y = Div(shifted, top)
        }""",
        17,
    )
    assert len(regions(model)) == 1
    assert_matches_reference(model, device, launches=launches, cpu_launches=cpu_launches, M=rows, N=columns)


def test_a_sum_after_a_window_is_refused():
    model = parse("""
        g (float[2, 4, 6, 6] x) => (float[2, 4, 1, 1] y) {
            pooled = MaxPool<kernel_shape = [2, 2]>(x)
            y = GlobalAveragePool(pooled)
        }""")
    assert refusals(model) == [
        "pool + reduce not fused at y: "
        "a window, a scan or a scatter shares its kernel only with pointwise work"
    ]
    assert onnxfuse.optimize(model).report["summary"]["kernels_after"] == 2


@pytest.mark.parametrize("arch", ["sm_80", "sm_90"])
def test_no_grouped_kernel_spills_at_sizes_that_fill_a_gpu(arch):
    norm = "y = GroupNormalization<num_groups = 4>(active, gain, shift)"
    large = [
        (grouped([0, -1, 128], [2], RMS_NORM), {"x": (2**16, 40)}),
        (after_a_convolution(norm, "float[N, 40, H, W] y"), {"x": (64, 4, 128, 128)}),
    ]
    sources = [x for model, shapes in large for x in describe(model, arch, "tf32", shapes).kernels.values()]
    assert [compile_cuda(source, arch).spill_bytes for source in sources] == [0] * 4


@pytest.mark.parametrize("axis", [0, 1])
def test_a_product_that_is_reduced_and_is_itself_an_output(device, axis):
    model = parse(
        """
        g (float[24, 16] x, float[16, 32] w) => (float[24, 32] p, float[?, ?] y) {
            p = MatMul(x, w)
            y = ReduceSum(p, axes)
        }""",
        axes=[axis],
    )
    assert regions(model) == [("gemm", ["MatMul", "ReduceSum"])]
    assert_matches_reference(model, device, **IN_THE_EPILOGUE)
