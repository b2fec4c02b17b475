"""The HTML report, in headless Chromium and Firefox."""

import copy
import itertools
from pathlib import Path

import pytest
from selenium.webdriver.common.keys import Keys
from selenium.webdriver.support.ui import Select

from onnxfuse._optimize import describe
from onnxfuse._optimize.platform import platform_for
from onnxfuse._report.commands import Commands
from onnxfuse._report.comparison import compare
from onnxfuse._report.naming import title
from onnxfuse._report.profile import Profile
from onnxfuse._report.render.html import report_html
from onnxfuse._report.render.wording import duration
from onnxfuse._report.storage import read_report
from tests.report.browser import Page, launch
from tests.report.hostile import SHOWN, hostile_model
from tests.support import parse, random

ROOT = Path(__file__).parents[2]
LAYERS = 30


@pytest.fixture(scope="module", params=["chromium", "firefox"])
def browser(request):
    with launch(request.param) as driver:
        complaints = []
        driver.script.add_javascript_error_handler(complaints.append)
        driver.script.add_console_message_handler(complaints.append)
        yield driver, complaints


@pytest.fixture
def open_page(browser, tmp_path):
    """A page may neither complain nor ask for anything. A dialog would fail the next command."""
    (driver, complaints), numbers = browser, itertools.count()

    def open_it(report, sources=None, comparison=None, width=1280, address=""):
        path, page = tmp_path / f"report{next(numbers)}.html", Page(driver)
        path.write_text(report_html(Profile(report), Commands.of(report), sources or {}, comparison), "ascii")
        page.resize(width)
        driver.get(path.as_uri() + address)
        return page

    complaints.clear()
    yield open_it
    assert driver.execute_script("return performance.getEntriesByType('resource').length") == 0
    assert [x.text for x in complaints] == []


@pytest.fixture(scope="module")
def deep():
    """Equal layers, each with a node that has no kernel, and then a node whose name ends theirs."""
    body = "".join(
        f"""["/layer.{n}/MatMul"] p{n} = MatMul(x{n}, w{n})  ["/layer.{n}/Mul"] m{n} = Mul(p{n}, x{n})
        ["/layer.{n}/Hardmax"] h{n} = Hardmax(m{n})  ["/layer.{n}/Softmax"] x{n + 1} = Softmax<axis = 0>(h{n})
        """
        for n in range(LAYERS)
    )
    text = f'g (float[64, 256] x0) => (float[64, 256] y) {{ {body} ["/Mul"] y = Mul(x{LAYERS}, x0) }}'
    return describe(parse(text, **{f"w{n}": random(256, 256, seed=n) for n in range(LAYERS)}))


def op_with(report, node):
    return next(op for op in report["fused_ops"] if any(x["name"] == node for x in op["nodes"]))


def test_each_group_of_ops_has_a_bar_a_time_and_its_distance_from_the_roofline(open_page, deep):
    page, profile = open_page(deep.report), Profile(deep.report)
    assert "an estimate" in page.text("#costliest h2") and "estimated for the A100" in page.text("#cards")
    rows = page.texts("#costliest li:not([data-kind=fallback])")
    assert any(not x.ops[0]["flops"] for x in profile.layers)
    for rank, (row, layers) in enumerate(zip(rows, profile.layers, strict=True), 1):
        assert (
            row.startswith(f"{rank}{layers.title}") and duration(layers.nanoseconds) in row and "peak" in row
        )
    widths = page.each("#costliest .pale", "x.getBoundingClientRect().width")
    assert widths == sorted(widths, reverse=True)
    assert widths[2] / widths[1] == pytest.approx(profile.layers[1].share / profile.layers[0].share, rel=0.02)
    for link, layers in zip(
        page.all("#costliest li:not([data-kind=fallback]) a"), profile.layers, strict=True
    ):
        link.click()
        page.wait_for("#details dl", layers.ops[0]["id"])


def test_times_follow_the_gpu_and_a_t4_has_no_tf32(open_page):
    model = parse(
        "g (float[2048, 1024] x) => (float[2048, 1024] y) { y = MatMul(x, w) }", w=random(1024, 1024)
    )
    page = open_page(describe(model).report)
    before = page.text("#cards b")
    assert "split tf32 peak" in page.text("#costliest")
    Select(page.one("#gpu")).select_by_visible_text("T4")
    assert "for the T4" in page.text("#cards") and page.text("#cards b") != before
    assert "float peak" in page.text("#costliest") and "tf32" not in page.text("#costliest")


def test_measured_times_lead_and_say_so(open_page, deep):
    report = copy.deepcopy(deep.report) | {"measurement": {"nanoseconds": 9_000_000, "other_nanoseconds": 0}}
    op_with(report, "/Mul")["measured_nanoseconds"] = 8_000_000
    page = open_page(report)
    assert "measured" in page.text("#costliest h2") and "8.00 ms" in page.text("#costliest li")
    assert page.text("#cards b") == "9.00 ms" and "onnxfuse bench" not in page.text("#advice")


def test_the_fallbacks_card_leads_to_their_cost_their_cure_and_all_their_nodes(open_page, deep):
    page = open_page(deep.report, width=400)
    page.one("a.card[href='#left']").click()
    assert 0 <= round(page.each("#left", "x.getBoundingClientRect().top")[0]) < 450
    page.open_all("#left")
    assert page.texts("#left a") == [f"/layer.{n}/Hardmax" for n in range(LAYERS)]
    assert "%" in page.text("#left td") and "ops that have kernels" in page.text("#left")
    assert "30 nodes in ONNX Runtime" in page.text("#advice li") and "onnxfuse " in page.text("#advice code")


def test_a_fused_op_has_an_address_that_reload_and_back_follow(open_page, deep):
    first, second = (op_with(deep.report, f"/layer.{n}/Softmax") for n in (7, 8))
    page = open_page(deep.report, address=f"#op={first['id']}")
    assert title(first) in page.text("#details h2")
    page.driver.find_element("link text", "next").click()
    page.wait_for("#details h2", title(second))
    assert page.driver.current_url.endswith(f"#op={second['id']}")
    page.driver.refresh()
    assert title(second) in page.text(".vertex[aria-selected=true]")
    page.point_at(page.one(".vertex[aria-label^='/layer.9/MatMul']"))
    page.wait_for("#details h2", "/layer.9/MatMul")
    for op in (second, first):
        page.driver.back()
        page.wait_for("#details h2", title(op))
    assert "nothing of that name" in open_page(deep.report, address="#op=%E0%A4%A").text("#details")


def test_search_puts_the_exact_match_first_names_its_op_and_marks_the_node(open_page, deep):
    page, owner = open_page(deep.report), op_with(deep.report, "/Mul")
    page.press("/")
    page.press("/Mul")
    assert page.texts("#results .name")[:2] == ["/Mul", "/layer.0/Mul"]
    assert owner["id"] in page.text("#results a") and "in /layer.0/MatMul" in page.texts("#results a")[1]
    page.press(Keys.ENTER)
    page.wait_for("#details mark", "/Mul")
    assert page.texts("#details mark") == ["/Mul"] and owner["id"] in page.text("#details dl")


def test_equal_layers_are_folded_and_the_graph_zooms(open_page, deep):
    page = open_page(deep.report)

    def height():
        return page.each("#graph svg", "x.getBoundingClientRect().height")[0]

    assert len(page.all(".vertex")) < 10 and height() < 700 and "×" in page.text("#graph")  # noqa: RUF001
    before = height()
    page.one("#zoom-in").click()
    assert height() == pytest.approx(1.25 * before, abs=1)
    page.one("#fold").click()
    assert len(page.all(".vertex")) == len(deep.report["graph"])
    page.one("#zoom-fit").click()
    assert height() <= page.each("#graph", "x.offsetHeight")[0]
    page.all("#overview rect")[-2].click()
    page.wait_for("#details h2", f"/layer.{LAYERS - 1}/Hardmax")


def test_the_graph_is_one_tab_stop_and_its_arrows_walk_steps_and_layers(open_page, deep):
    page = open_page(deep.report, address="#node=/layer.3/MatMul")
    page.one("#zoom-fit").send_keys(Keys.TAB)
    assert page.driver.switch_to.active_element.get_attribute("id") == "graph"
    page.press(Keys.DOWN, Keys.RIGHT)
    assert page.driver.current_url.endswith("#node=/layer.4/Hardmax")
    assert page.texts("#details dd a") == ["/layer.4/MatMul", "/layer.4/Softmax"]
    assert page.texts("#details dt") == ["Reads", "Read by"]
    page.press(Keys.TAB)
    assert page.driver.execute_script("return Boolean(document.activeElement.closest('#details'))")


def test_a_graph_of_any_size_is_drawn_around_the_chosen_step(open_page, report):
    count = 6000
    graph = [{"name": f"n{n}", "kind": "kernel", "reads": [n - 1] * bool(n)} for n in range(count)]
    page = open_page(report | {"graph": graph}, address="#node=n4321")
    assert "n4321" in page.text(".vertex[aria-selected=true]") and "of 6,000" in page.text("#legend")
    assert len(page.all(".vertex")) < 300


def test_source_can_be_wrapped_and_copied_whole(open_page, deep):
    op = op_with(deep.report, "/layer.0/MatMul")
    page, source = (
        open_page(deep.report, deep.kernels, address=f"#op={op['id']}"),
        deep.kernels[op["kernels"][0]],
    )
    overflows = "x.scrollWidth > x.clientWidth"
    assert page.each("#details pre", overflows) == [True]
    page.one("#details h3 input").click()
    assert page.each("#details pre", overflows) == [False]
    page.one("#details h3 .copy").click()
    page.wait_for("#details h3 .copy", "Copied")
    page.one("#search").send_keys(Keys.CONTROL, "v")
    assert page.one("#search").get_property("value").split() == source.split()
    page.press(Keys.ESCAPE)
    page.one("#details h3 ~ details summary").click()
    page.wait_for("#details details pre", source[:20])
    assert "".join(page.texts("#details pre")[::-1]) == source


@pytest.fixture
def calibrated(deep):
    points = [{"speed_up": 1 + x, "error": 2 * x} for x in (0.1, 0.3, 0.9)]
    region = {"nodes": ["/layer.0/MatMul"], "format": "int8", "error_share": 0.75}
    sets = {"calibration_sets": 8, "held_out_sets": 8, "error": 0.7, "cosine": 0.9995, "speed_up": 1.3}
    found = {"regions": [region], "frontier": points, "trials": points[1:]}
    return deep.report | {
        "calibration": {"tolerance": {"min_cosine": 0.999}, "device": "cuda", **sets, **found}
    }


def test_a_calibrated_model_has_its_regions_and_a_plot_of_speed_against_error(open_page, calibrated):
    page = open_page(calibrated)
    assert page.texts("#calibration td")[:3] == ["/layer.0/MatMul", "int8", "75%"]
    slow, fast, result = page.each("#plot circle", "[x.cx.baseVal.value, x.cy.baseVal.value]")
    (limit,) = page.each("#plot .limit", "x.getBBox().x")
    assert slow[0] < result[0] < limit < fast[0] and fast[1] < slow[1] == result[1]


def test_in_a_narrow_window_nothing_overflows_and_no_text_shrinks(open_page, deep, calibrated):
    page = open_page(
        calibrated, deep.kernels, compare(calibrated, describe(hostile_model()).report, "old"), width=400
    )
    assert page.each("html, section:not(#details)", "x.scrollWidth <= x.clientWidth").count(False) == 0
    assert (
        min(
            page.each(
                "svg text:not(:empty), .bars span.figure:not(:empty)", "x.getBoundingClientRect().height"
            )
        )
        >= 11
    )


def test_a_comparison_leads_to_the_ops_that_changed(open_page, deep):
    older = copy.deepcopy(deep.report)
    op_with(older, "/layer.5/MatMul")["kernels"] *= 2
    page = open_page(deep.report, comparison=compare(deep.report, older, "old.report.json"))
    assert "launches 2 -> 1" in page.text("#comparison table") and len(page.all("#comparison a")) == 1
    page.one("#comparison a").click()
    page.wait_for("#details h2", "/layer.5/MatMul")


def test_names_stay_text(open_page):
    description = describe(hostile_model())
    report = description.report | {"model": "</title><b>"}
    page = open_page(
        report, description.kernels, compare(report, describe(ROOT / "models/cnn/model.onnx").report, "<img>")
    )
    for place in range(len(report["graph"])):
        page.point_at(page.all(".vertex")[place])
    page.one("#refused a").click()
    page.wait_for("#details mark", SHOWN + "q")
    page.one("#search").send_keys("onerror")
    assert all(SHOWN in page.text(x) for x in ("#refused", "#results", "#comparison", "#costliest"))
    assert not page.all("img, a:not([href^='#'])") and page.driver.title == "onnxfuse: </title><b>"


def test_a_released_report_opens_without_its_model(open_page):
    page = open_page(read_report(ROOT / "tests/optimize/released/encoder-1.report.json"))
    assert "no graph" in page.text("#graph") and "needs the model" in page.text("#details")
    assert page.all("#costliest li")


def test_a_model_with_no_step_has_a_page(open_page):
    page = open_page(describe(parse("g (float[2] x) => (float[2] y) { y = Identity(x) }")).report)
    assert "Nothing was fused" in page.text("#caveats")


def test_a_page_for_the_cpu_has_its_c_source_and_no_word_of_a_gpu(open_page):
    description = describe(ROOT / "models" / "encoder" / "model.onnx", platform_for("cpu"))
    page = open_page(description.report, description.kernels)
    assert "C source" in page.text("#details") and page.text("#details pre").startswith("#define KERNEL_ARGS")
    assert not any(x in page.one("body").text for x in ("CUDA", "sm_80", "tf32", "A100"))
