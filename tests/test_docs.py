import math
import re
from pathlib import Path

import pytest

from earmesh.cli import COMMANDS

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.+)", page.read_text())
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        assert not anchor or anchor in anchors(path), f"{target}#{anchor}"


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text()
    assert [page.name for page in PAGES[1:] if f"docs/{page.name}" not in readme] == []


def test_every_command_is_shown_in_the_docs():
    text = "".join(page.read_text() for page in PAGES)
    assert [name for name in COMMANDS if f"earmesh {name}" not in text] == []


def test_the_example_of_the_python_api_runs():
    (example,) = re.findall(r"(?s)```python\n(.+?)```", (ROOT / "docs/locating.md").read_text())
    names = {}
    exec(example, names)
    source = names["source"]
    assert math.dist((source.x, source.y), (2, 3)) < min(0.01, 2.45 * source.sigma)
