import re

import pytest

from onnxfuse._toolchain import CompileError, Source, load_libraries, unity
from tests.support import assert_matches_reference, parse, random

HEADERS = "#define INLINE static inline\n#define BASE 100\n"


def source(number, more=""):
    body = f"""
#define OWN {number}
typedef int Number;
typedef struct {{
  Number x;
}} Pair;
static const Number table[] = {{OWN}};
static __attribute__((noinline)) Number first(Pair pair) {{ return pair.x; }}
INLINE Number value(void) {{ return first((Pair){{table[0]}}); }}
{more}
int answer{number}(void) {{ return BASE + value(); }}
"""
    return Source(HEADERS, body)


def answers(*sources):
    libraries = load_libraries(sources, [])
    return [x if isinstance(x, CompileError) else x[f"answer{i}"]() for i, x in enumerate(libraries)]


@pytest.fixture
def units(monkeypatch):
    """The text of each that the compiler is given."""
    given, build = [], unity.compile_library
    monkeypatch.setattr(unity, "worker_count", lambda: 1)
    monkeypatch.setattr(
        unity, "compile_library", lambda x, flags: given.append(x["kernel.c"]) or build(x, flags)
    )
    return given


def test_sources_share_a_unit_and_none_of_their_names_or_macros(units):
    changing = source(0, "#undef BASE\n#define BASE 200\n#define LEAK")
    assert answers(changing, source(1, "#ifdef LEAK\n#error\n#endif"), source(2)) == [200, 101, 102]
    assert len(units) == 1


def test_a_source_is_found_again_in_other_company(units):
    assert answers(source(0), source(1)) == [100, 101]
    assert answers(source(0)) == [100] and len(units) == 1
    assert answers(source(0), source(1), source(2)) == [100, 101, 102]
    assert units[1:] == [source(2).files["kernel.c"]]


def test_a_source_that_does_not_compile_fails_alone(units):
    good, bad, other = answers(source(0), source(1, "int broken = missing;"), source(2))
    assert (good, other) == (100, 102) and "missing" in str(bad)


def test_names_that_were_not_kept_apart_cost_only_time(units):
    assert answers(source(0, "enum { A };"), source(1, "enum { A };")) == [100, 101]


def test_a_damaged_unit_is_built_again(cache, units):
    expected = answers(source(0), source(1))
    (library,) = cache.glob("native/*.so")
    library.unlink(), library.write_bytes(b"cut short")
    assert answers(source(0), source(1)) == expected and len(units) == 2


def test_a_model_compiles_each_kernel_once_and_only_the_microkernels_that_it_calls(units):
    model = parse(
        """g (float[M, 64] x) => (float[M, 64] y) {
            p = MatMul(x, w) q = Tanh(p) r = MatMul(q, w) s = Relu(r) t = MatMul(s, w) y = Erf(t)
        }""",
        w=random(64, 64) / 8,
    )
    assert_matches_reference(model, "cpu", launches=3, M=[9])
    assert sorted(x.count("#define KERNEL_ARGS") for x in units if "#define WANTED" not in x) == [3]
    assert re.findall(r"#define WANTED\(entry\) \(entry == (.*)\)", "".join(units)) == ["GEMM_F32"]
