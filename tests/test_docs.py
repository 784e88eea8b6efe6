"""The generated pages are current, and every link between the pages leads somewhere."""

import re
import sys

import pytest
from running import ROOT, environment, execute

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]
STALE = "from reference_pages import pages; print(*(p.name for p, text in pages() if p.read_text('utf-8') != text))"


def test_the_generated_pages_have_not_drifted():
    result = execute(sys.executable, "-c", STALE, env=environment(ROOT / "tests"))
    assert (result.returncode, result.stdout.split()) == (0, []), f"run tests/reference_pages.py\n{result.stderr}"


def anchors(page):
    headings = re.findall(r"^#+ (.+)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_each_link_leads_somewhere(page):
    broken = []
    for name, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / name if name else page
        broken += [] if target.exists() and (not anchor or anchor in anchors(target)) else [f"{name}#{anchor}"]
    assert broken == []
