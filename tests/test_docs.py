"""Every Python block in the README and the manual runs, today's and the first release's."""

import pathlib
import re

import pytest

ROOT = pathlib.Path(__file__).parents[1]


def blocks_of(text):
    return re.findall(r"^```python\n(.*?)^```", text, re.S | re.M)


TODAY = {
    page.name: blocks
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if (blocks := blocks_of(page.read_text(encoding="utf-8")))
}
RELEASED = {
    page.split("\n")[0]: blocks_of(page)
    for page in (ROOT / "tests/released/0.1.0.manual.txt").read_text(encoding="utf-8").split("\n=== ")[1:]
}


def run(blocks, page):
    """Top to bottom, in one namespace."""
    namespace = {"__name__": __name__}
    for block in blocks:
        if "import nnx" in block:
            pytest.importorskip("flax.nnx", exc_type=ImportError)
        exec(compile(block, page, "exec"), namespace)


@pytest.mark.usefixtures("third_party_broadcasting")
@pytest.mark.parametrize("page", TODAY | RELEASED)
def test_code_blocks_run(page):
    """Both versions of a page run in one test, and so share their compiled programs."""
    today, released = TODAY.get(page, []), RELEASED.get(page, [])
    run(today, page)
    if released != today[: len(released)]:
        run(released, f"{page} of 0.1.0")
