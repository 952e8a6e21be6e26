"""The manual's pages, as blocks of code and links."""

import re
import shlex
from typing import NamedTuple

from harness import ROOT

PAGES = sorted(str(page.relative_to(ROOT)) for glob in ("*.md", "docs/*.md", "inputs/*.md") for page in ROOT.glob(glob))
FENCE = re.compile(r"^(?:<!-- not run: ([^\n]+) -->\n)?```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


class Block(NamedTuple):
    excuse: str  # Why it is not run, from the line before it.
    language: str
    code: str

    def commands(self):
        """The words of each simple command of a shell block, without the variables that are set for it."""
        code = re.sub(r"<<(\w+)\n.*?^\1$", "", self.code, flags=re.MULTILINE | re.DOTALL).replace("\\\n", " ")
        for line in code.splitlines():
            lexer = shlex.shlex(line, posix=True, punctuation_chars="|&;()")
            lexer.whitespace_split = True
            words = []
            for word in [*lexer, ";"]:
                if word and not word.strip("|&;()"):
                    yield from [words] if words else []
                    words = []
                elif words or not re.match(r"\w+=", word):
                    words.append(word)


def text_of(page):
    return (ROOT / page).read_text()


def blocks_of(page, *languages):
    blocks = [Block(*found) for found in FENCE.findall(text_of(page))]
    return [block for block in blocks if block.language in languages]


def prose_of(page):
    return FENCE.sub("", text_of(page))


def links_of(page):
    """Each link inside the repository, as a file and an anchor."""
    for target in re.findall(r"\]\(([^)\s]+)\)", re.sub(r"`[^`\n]*`", "", prose_of(page))):
        if "://" not in target:
            name, _, anchor = target.partition("#")
            yield ((ROOT / page).parent / name).resolve() if name else ROOT / page, anchor


def anchors_of(page):
    """As GitHub makes them of headings."""
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}
