import pytest

from onnxfuse._report.repeats import find_repeats


@pytest.mark.parametrize(
    ("steps", "expected"),
    [
        ("x" + "abcb" * 30 + "y", [(1, 4, 30)]),
        ("ab" * 3 + "x" + "cde" * 4, [(0, 2, 3), (7, 3, 4)]),
        ("aaaab" * 5, [(0, 5, 5)]),
        ("abcdefgaa", []),
        ("", []),
    ],
)
def test_the_runs_that_save_most_are_found_at_their_shortest_period(steps, expected):
    assert find_repeats(steps) == expected
