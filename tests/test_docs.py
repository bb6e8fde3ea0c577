"""Runs the python blocks of the README and of every docs page, a page's in one namespace."""

import re
import sys
import textwrap
import types
from pathlib import Path

import matplotlib
import pytest
from matplotlib import pyplot

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("README.md"), *ROOT.glob("docs/**/*.md")])
BLOCK = re.compile(r"^( *)```python\b[^\n]*\n(.*?)^\1```", re.MULTILINE | re.DOTALL)


def run_blocks(page, namespace):
    text = page.read_text(encoding="utf-8")
    for block in BLOCK.finditer(text):
        # The blank lines make a traceback point at the page's own line.
        source = "\n" * text.count("\n", 0, block.start(2)) + textwrap.dedent(block[2])
        exec(compile(source, str(page), "exec"), namespace)


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if BLOCK.search(page.read_text(encoding="utf-8"))],
    ids=lambda page: str(page.relative_to(ROOT)),
)
def test_the_code_runs(page, tmp_path, monkeypatch):
    matplotlib.use("agg")
    monkeypatch.chdir(tmp_path)
    module = types.ModuleType("docs_page")  # so that a page's classes can be pickled
    monkeypatch.setitem(sys.modules, module.__name__, module)
    try:
        run_blocks(page, vars(module))
    finally:
        pyplot.close("all")


def test_a_failing_block_is_reported_at_its_line(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("```python\nx = 0\n```\n```sh\nls\n```\n- item\n  ```python\n  1 / x\n  ```\n")
    with pytest.raises(ZeroDivisionError) as caught:
        run_blocks(page, {})
    assert caught.tb.tb_next.tb_next.tb_lineno == 9


def test_every_picture_exists():
    pictures = [
        page.parent / link
        for page in PAGES
        for link in re.findall(r"!\[[^\]]*\]\(([^):]+)\)", page.read_text(encoding="utf-8"))
    ]
    assert pictures
    assert [picture for picture in pictures if not picture.is_file()] == []
