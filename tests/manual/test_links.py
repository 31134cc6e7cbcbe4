"""Relative links lead somewhere, and the README leads to every page."""

import itertools
import re
from urllib.parse import urlsplit

import pytest

from manual.pages import PAGES, README, tokens


def links(page):
    """The file and the anchor of each relative link or image."""
    for token in itertools.chain.from_iterable(block.children or [] for block in tokens(page)):
        if address := token.attrGet("href") or token.attrGet("src"):
            url = urlsplit(address)
            if not url.scheme:
                yield (page.parent / url.path).resolve() if url.path else page, url.fragment


def anchors(page):
    """As GitHub makes them from the headings."""
    pairs = itertools.pairwise(tokens(page))
    titles = [title.content for start, title in pairs if start.type == "heading_open"]
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def broken_links(page):
    return [
        (file.name, anchor)
        for file, anchor in links(page)
        if not file.exists() or (anchor and anchor not in anchors(file))
    ]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_resolves(page):
    assert broken_links(page) == []


def test_missing_files_and_anchors_are_found(tmp_path):
    (page := tmp_path / "a.md").write_text(
        "# The `a.b` page\n\n[sound](#the-ab-page) ![picture](b.svg)\n\n"
        "| Table |\n|---|\n| [wrong](a.md#comment) |\n\n```sh\n# comment\n```\n"
    )
    assert broken_links(page) == [("b.svg", ""), ("a.md", "comment")]


def test_the_readme_links_to_every_page():
    linked = {file for file, _ in links(README)}
    assert [page.name for page in PAGES[1:] if page.resolve() not in linked] == []
