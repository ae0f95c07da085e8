"""Reads the code blocks, links and headings of the README and the pages under docs/."""

import re
from pathlib import Path
from typing import NamedTuple

from markdown_it import MarkdownIt

CHECKOUT = Path(__file__).parents[2]
PAGES = [CHECKOUT / "README.md", *sorted((CHECKOUT / "docs").glob("*.md"))]

_MARK = re.compile(r"<!-- (file|not run|not checked): (.+) -->\s*")


class Block(NamedTuple):
    """A fenced code block, with the comment that stands directly before it, if there is one."""

    place: str  # such as "tutorial.md:12"
    language: str
    text: str
    mark: str | None  # "file", "not run" or "not checked"
    argument: str | None  # the file's name, or the reason


def blocks(page):
    tokens = _tokens(page)
    found = []
    for before, token in zip([None, *tokens], tokens, strict=False):
        if token.type == "fence":
            comment = before and _MARK.fullmatch(before.content)
            mark, argument = comment.groups() if comment else (None, None)
            place = f"{page.name}:{token.map[0] + 1}"
            found.append(Block(place, token.info, token.content, mark, argument))
    return found


def links(page):
    """Gives the destination of every link and image."""
    spans = [span for span in _spans(page) if span.type in ("link_open", "image")]
    return [span.attrGet("href") or span.attrGet("src") for span in spans]


def code(page):
    """Gives all the text that is set as code, in a sentence or in a block."""
    inline = [span.content for span in _spans(page) if span.type == "code_inline"]
    return inline + [block.text for block in blocks(page)]


def anchors(page):
    """Gives the anchor that GitHub makes for each heading."""
    tokens = _tokens(page)
    titles = [
        tokens[n + 1].content for n, token in enumerate(tokens) if token.type == "heading_open"
    ]
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def _tokens(page):
    return MarkdownIt("commonmark").enable("table").parse(page.read_text())


def _spans(page):
    return [span for token in _tokens(page) for span in token.children or ()]
