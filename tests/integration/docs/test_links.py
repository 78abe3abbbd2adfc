"""Every link of the manual has a target, and the README lists every page."""

import re

import pytest
from support import PROJECT_DIRECTORY

PAGES = sorted([*PROJECT_DIRECTORY.glob("*.md"), *PROJECT_DIRECTORY.glob("docs/*.md")])


def read_prose(page):
    """Return the text of `page` without its code blocks."""
    return re.sub(r"(?s)```.*?```", "", page.read_text())


def iterate_links(page):
    """Yield the target path and the anchor of each relative link in `page`."""
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", read_prose(page)):
        path, _, anchor = link.partition("#")
        target = (page.parent / path).resolve() if path else page
        yield target, anchor


def get_anchors(page):
    """Return the anchors that GitHub generates for the headings of `page`."""
    headings = re.findall(r"(?m)^#+ (.+)", read_prose(page))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_each_link_has_target(page):
    broken_links = []
    for target, anchor in iterate_links(page):
        if not target.exists() or (anchor and anchor not in get_anchors(target)):
            broken_links.append((target, anchor))
    assert broken_links == []


def test_readme_links_to_every_page():
    linked_pages = {target for target, _ in iterate_links(PROJECT_DIRECTORY / "README.md")}
    assert [page for page in PROJECT_DIRECTORY.glob("docs/*.md") if page.resolve() not in linked_pages] == []
