"""The HTML report, in headless Chromium."""

import os
import shutil
from pathlib import Path

import pytest
from playwright.sync_api import sync_playwright

from onnxfuse._optimize import describe
from onnxfuse._optimize.platform import platform_for
from onnxfuse._report.render.html import report_html
from onnxfuse._report.storage import read_report
from tests.report.hostile import SHOWN, hostile_model

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def browser():
    program = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
    if program is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("there is no Chromium on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture
def open_page(browser, tmp_path):
    """A page may neither complain, nor open a dialog, nor ask for anything."""
    page, events, path = browser.new_page(offline=True), [], tmp_path / "report.html"
    for event in ("pageerror", "console", "dialog", "request"):
        page.on(event, lambda x: getattr(x, "url", None) == path.as_uri() or events.append(x))

    def open_it(report, sources, gpu=None):
        path.write_text(report_html(report, sources, gpu), encoding="ascii")
        page.goto(path.as_uri())
        return page

    yield open_it
    page.close()
    assert events == []


@pytest.fixture(scope="module")
def decoder():
    return describe(ROOT / "models" / "decoder" / "model.onnx")


def test_each_region_has_its_colour_and_leads_to_its_nodes_schedule_and_source(open_page, decoder):
    page = open_page(decoder.report, decoder.kernels)
    colours = page.eval_on_selector_all(
        ".vertex", "all => all.map(x => [x.dataset.kind, getComputedStyle(x.children[1]).stroke])"
    )
    assert len(colours) == len(decoder.report["graph"])
    assert len({colour for kind, colour in colours if kind in decoder.report["summary"]["fusions"]}) == 4
    op = decoder.report["fused_ops"][-1]
    page.locator(".vertex", has_text=op["id"]).click()
    page.locator("#details summary").click()
    page.wait_for_selector("#details details pre:not(:empty)")
    assert all(x in page.inner_text("#details") for x in [op["schedule"], *(y["name"] for y in op["nodes"])])
    assert (
        "".join(page.locator("#details pre").all_text_contents()[::-1]) == decoder.kernels[op["kernels"][0]]
    )


def test_search_finds_a_node_and_dims_the_rest(open_page, decoder):
    page = open_page(decoder.report, decoder.kernels)
    page.fill("#search", "softMAX")
    assert page.locator("#results button").count() == page.locator(".vertex:not(.dimmed)").count() == 2
    page.locator("#results button").last.click()
    last = [x for x in decoder.report["fused_ops"] if x["kind"] == "attention"][-1]
    assert last["id"] in page.text_content(".vertex.chosen")


def test_the_charts_show_the_traffic_and_follow_the_gpu(open_page, decoder):
    page, summary = open_page(decoder.report, decoder.kernels, "t4"), decoder.report["summary"]
    before, after = (float(page.get_attribute(f"#traffic .{x}", "width")) for x in ("before", "after"))
    assert after / before == pytest.approx(summary["bytes_after"] / summary["bytes_before"])
    slow = page.inner_html("#roofline")
    assert "T4" in page.inner_text("#estimate") and "an estimate" in page.inner_text("main")
    page.select_option("#gpu", "H100")
    assert "H100" in page.inner_text("#estimate") and page.inner_html("#roofline") != slow
    assert page.locator("#roofline circle").count() > 0


def test_names_stay_text(open_page):
    description = describe(hostile_model())
    page = open_page(description.report | {"model": "</title><b>"}, description.kernels)
    page.fill("#search", "onerror")
    for vertex in page.locator(".vertex").all():
        vertex.dispatch_event("click")
    page.locator("#misses button").click()
    assert all(SHOWN + "q" in page.text_content(x) for x in ("#misses", "#details", "#results"))
    assert page.locator("img, a").count() == 0 and page.title() == "onnxfuse: </title><b>"


def test_a_released_report_opens_without_its_model(open_page):
    page = open_page(read_report(ROOT / "tests/optimize/released/encoder-1.report.json"), {})
    assert "no graph" in page.inner_text("#graph") and "needs the model" in page.inner_text("#details")


def test_a_page_for_the_cpu_has_its_c_source_and_no_word_of_a_gpu(open_page):
    description = describe(ROOT / "models" / "encoder" / "model.onnx", platform_for("cpu"))
    page = open_page(description.report, description.kernels)
    assert "C source" in page.inner_text("#details") and page.inner_text("#details pre").startswith(
        "#define KERNEL_ARGS"
    )
    assert not any(x in page.inner_text("body") for x in ("CUDA", "sm_80", "tf32", "Roofline"))
