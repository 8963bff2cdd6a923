"""Runs the Python blocks of README.md and docs/, each page's as one script, and ties the C++ ones to what CI runs."""

import runpy

import pytest

from manual import ROOT, code, fence

BLOCK = fence("python")
PAGES = [page for page in sorted([*ROOT.glob("README.md"), *ROOT.glob("docs/*.md")]) if BLOCK.search(page.read_text())]


def script_of(markdown):
    """The blocks, each on the lines that it has in the page."""
    script = ""
    for block in BLOCK.finditer(markdown):
        script += "\n" * (markdown.count("\n", 0, block.start(1)) - script.count("\n")) + block[1]
    return script


def test_blocks_keep_their_lines():
    assert script_of("Text\n```python\na\n```\n```sh\nb\n```\n```python\nc\n```\n") == "\n\na\n\n\n\n\n\nc\n"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    script = tmp_path / f"{page.name}.py"  # a real file, because fuse reads a function's source
    script.write_text(script_of(page.read_text()))
    runpy.run_path(str(script), run_name="__main__")


@pytest.mark.parametrize(("language", "file"), [("cpp", "linear.cpp"), ("cmake", "CMakeLists.txt")])
def test_the_cpp_page_quotes_the_example_project(language, file):
    example = {line.strip() for line in (ROOT / "examples" / "cpp" / file).read_text().splitlines()}
    assert {line.strip() for line in code("cpp.md", language).splitlines()} <= example
