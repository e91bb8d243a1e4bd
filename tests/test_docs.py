import re
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_options_page_is_what_the_code_says():
    script = runpy.run_path(ROOT / "docs/make_options.py")
    assert script["PAGE"].read_text(encoding="utf-8") == script["render"](), "run docs/make_options.py"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [link for link in links if not (page.parent / link).exists()] == []


def test_python_page_runs(here, capsys):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/python.md").read_text(encoding="utf-8"), re.S)
    exec("\n".join(blocks), {"__name__": "page"})
    assert "exact_match" in capsys.readouterr().out
