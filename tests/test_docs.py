"""Every link, anchor and path that the documentation names exists."""

import re
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[1]
PAGES = sorted(
    str(page.relative_to(ROOT))
    for folder in (".", "docs", "examples", "models")
    for page in (ROOT / folder).glob("*.md")
)
REPOSITORY_PATH = re.compile(r"(?<![\w/.-])(?:onnxfuse|tests|scripts|benchmarks|docs)/[\w/.-]*[\w/]")


def tokens(page):
    for block in MarkdownIt("commonmark").enable("table").parse(page.read_text()):
        yield block
        yield from block.children or ()


def anchors(page):
    """As GitHub makes them from the headings."""
    stream = tokens(page)
    headings = [next(stream).content for token in stream if token.type == "heading_open"]
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("name", PAGES)
def test_links_lead_to_a_file_and_a_heading(name):
    page = ROOT / name

    def is_broken(link):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        return not target.exists() or (anchor != "" and anchor not in anchors(target))

    links = [token.attrs[key] for token in tokens(page) for key in ("href", "src") if key in token.attrs]
    assert [link for link in links if "://" not in link and is_broken(link)] == []


@pytest.mark.parametrize("name", [name for name in PAGES if name != "CHANGELOG.md"])
def test_paths_in_code_exist(name):
    """Only the changelog may name a file that is gone."""
    page = ROOT / name
    code = [token.content for token in tokens(page) if token.type in ("code_inline", "fence")]
    assert [
        path for text in code for path in REPOSITORY_PATH.findall(text) if not (ROOT / path).exists()
    ] == []
