"""The manual's Markdown, parsed."""

from markdown_it import MarkdownIt

from support.jobs import CHECKOUT

README = CHECKOUT / "README.md"
PAGES = [README, *sorted((CHECKOUT / "docs").glob("*.md"))]


def tokens(page):
    return MarkdownIt("commonmark").enable("table").parse(page.read_text())


def code_blocks(page, language):
    return [each.content for each in tokens(page) if each.type == "fence" and each.info == language]
