"""The manual's commands print what it shows, and its links lead somewhere."""

import re

import pytest
from manual import ROOT, check_page, examples_in, shows

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
NEEDS_MAXTEXT = ROOT / "docs/guides/reservation.md"  # see tests/compat/test_guide.py
WITH_COMMANDS = [page for page in PAGES if page != NEEDS_MAXTEXT and examples_in(page.read_text())]


@pytest.mark.long
@pytest.mark.timeout(600)
@pytest.mark.parametrize("page", WITH_COMMANDS, ids=lambda page: page.stem)
def test_a_page_shows_what_its_commands_print(page, tmp_path):
    check_page(page, tmp_path)


@pytest.mark.parametrize(
    ("shown", "is_true"),
    [
        ("...\nStep: 2.50 s ...\n...", True),
        ("step 0 loss 0.99\nStep: 2.50 s in 4.00 s of wall time\nDone", True),
        ("...\nStep: 2.51 s ...\n...", False),
        ("...\nStep: 2.50 s ...", False),
        ("step 0 ...\nDone", False),
        ("...\nDone\nStep: ...\n...", False),
    ],
)
def test_only_a_true_excerpt_passes(shown, is_true):
    printed = "step 0  loss 1.02\nStep: 2.50 s in 9.10 s of wall time\n\nDone\n"
    assert shows(shown, printed) == is_true


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_a_pages_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"
