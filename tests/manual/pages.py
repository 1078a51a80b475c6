"""Reads the manual: its blocks of code, links, headings and tables.

A comment on the line before a block, which readers do not see, says how the tests treat it:

    <!-- not run: REASON -->                 its commands are only parsed, or its Python compiled
    <!-- not run `srun` `make`: REASON -->   the same for the lines that start so
    <!-- figures vary -->                    its output is compared without the numbers
    <!-- on rank 0 of ring:3 -->             it runs on a machine of that emulated network
"""

import argparse
import functools
import pkgutil
import re
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path

from markdown_it import MarkdownIt

from allsum import cli

ROOT = Path(__file__).parents[2]
PAGES = ["README.md", *sorted(f"docs/{path.name}" for path in ROOT.glob("docs/*.md"))]


@dataclass(frozen=True)
class Block:
    place: str
    language: str
    text: str
    note: str

    def runs(self, line=""):
        excuse = re.fullmatch(r"not run((?: `[^`]+`)*): .+", self.note)
        starts = tuple(re.findall("`([^`]+)`", excuse[1])) if excuse else ()
        return not excuse or (bool(starts) and not line.startswith(starts))

    @property
    def network(self):
        return self.note.partition("on rank 0 of ")[2]

    def commands(self):
        """Return each line of shell with the output shown for it, or with None."""
        text = self.text.replace("\\\n", "")
        if self.language == "console":
            return re.findall(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", text, re.MULTILINE)
        lines = text.splitlines() if self.language == "sh" else []
        return [(line, None) for line in lines if line.strip() and not line.startswith("#")]


@functools.cache
def _tokens(page):
    return MarkdownIt("commonmark").enable("table").parse((ROOT / page).read_text())


def _inline(page):
    return [child for token in _tokens(page) for child in token.children or ()]


def blocks(page, *languages):
    found, note = [], ""
    for token in _tokens(page):
        if token.type == "fence" and (not languages or token.info in languages):
            found.append(Block(f"{page}:{token.map[0] + 1}", token.info, token.content, note))
        comment = token.type == "html_block" and re.match(r"<!--\s*(.*?)\s*-->", token.content)
        note = comment[1] if comment else ""
    return found


def links(page):
    targets = (child.attrs.get("href") or child.attrs.get("src") for child in _inline(page))
    return [target for target in targets if target]


def spans(page):
    return [child.content for child in _inline(page) if child.type == "code_inline"]


def sections(page):
    """Return the text under each heading, by the anchor that GitHub gives it."""
    tokens, lines = _tokens(page), (ROOT / page).read_text().splitlines()
    headings = [tokens[i + 1] for i, token in enumerate(tokens) if token.type == "heading_open"]
    ends = [heading.map[0] for heading in headings[1:]] + [len(lines)]
    found = {}
    for heading, end in zip(headings, ends, strict=True):
        title = "".join(child.content for child in heading.children).lower()
        anchor = re.sub(r"[^\w -]", "", title).replace(" ", "-")
        found.setdefault(anchor, "\n".join(lines[heading.map[1] : end]))
    return found


def rows(text):
    """Return the cells of each row of the tables in `text`, but for the heads."""
    lines = re.sub(r".*\n\|---.*", "", text).splitlines()
    return [line[2:-2].split(" | ") for line in lines if line.startswith("| ")]


@functools.cache
def subcommands():
    """Return the parser of each subcommand of `allsum`."""
    commands = argparse.ArgumentParser(prog="allsum").add_subparsers()
    for module in pkgutil.iter_modules(cli.__path__, "allsum.cli."):
        if register := getattr(import_module(module.name), "register", None):
            register(commands)
    return commands.choices
