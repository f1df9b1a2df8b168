"""Every Python block in the README and the manual runs, top to bottom in one namespace a page."""

import pathlib
import re

import pytest

ROOT = pathlib.Path(__file__).parents[1]
PAGES = {
    page.name: blocks
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if (blocks := re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.S | re.M))
}


@pytest.mark.usefixtures("third_party_broadcasting")
@pytest.mark.parametrize("page", PAGES)
def test_code_blocks_run(page):
    namespace = {"__name__": __name__}
    for block in PAGES[page]:
        if "import nnx" in block:
            pytest.importorskip("flax.nnx", exc_type=ImportError)
        exec(compile(block, page, "exec"), namespace)
