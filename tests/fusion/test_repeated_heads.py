"""Grouped-query attention reads each KV head once, however the export repeats and scales it."""

import numpy as np

from tests.support import assert_matches_reference, parse, regions


def test_keys_that_are_scaled_after_their_repeat_are_not_stored_for_each_head():
    """As PyTorch exports scaled_dot_product_attention, which scales both Q and K."""
    model = parse(
        """
        g (float[1, 6, 1, 16] q, float[1, 2, T, 16] past, float[1, 2, 1, 16] new, float[1, 6, U, 16] v)
          => (float[1, 6, 1, 16] y, float[1, 2, U, 16] present) <float scale = {0.5}> {
            present = Concat<axis = 2>(past, new)
            apart = Unsqueeze(present, two) copies = Expand(apart, three) k = Reshape(copies, heads)
            turned = Transpose<perm = [0, 1, 3, 2]>(k) scaled = Mul(turned, scale)
            s = MatMul(q, scaled) p = Softmax(s) y = MatMul(p, v)
        }""",
        two=np.array([2]),
        three=np.array([1, 1, 3, 1, 1]),
        heads=np.array([1, 6, -1, 16]),
    )
    kinds = dict(regions(model, shapes={"past": (1, 2, 40, 16), "v": (1, 6, 41, 16)}))
    assert {"Expand", "Mul"} <= set(kinds["attention"]) and kinds["pointwise"] == ["Concat"]
    assert_matches_reference(model, launches=2, T=40, U=41)
