"""The manual's links lead somewhere, and its reference agrees with the code."""

import os
import re

import pytest
from manual.pages import PAGES, ROOT, blocks, links, rows, sections, spans, subcommands

import allsum

REFERENCE = "docs/reference.md"
SHARED_OPTIONS = ("network-options", "emulation-options")


@pytest.mark.parametrize("page", PAGES)
def test_links_and_anchors(page):
    broken = []
    for link in links(page):
        path, _, anchor = link.partition("#")
        target = os.path.normpath(os.path.join(os.path.dirname(page), path)) if path else page
        found = (ROOT / target).exists() and (not anchor or anchor in sections(target))
        if not found and not link.startswith("https://"):
            broken.append(link)
    assert not broken


@pytest.mark.parametrize("page", PAGES)
def test_the_files_and_targets_that_are_named_exist(page):
    code = "\n".join([*spans(page), *(block.text + block.note for block in blocks(page))])
    paths = re.findall(r"\b(?:benchmarks|examples|tests|csrc|src|docs)/[\w./-]*", code)
    assert not [path for path in paths if not (ROOT / path).exists()]
    targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE)
    assert set(re.findall(r"^make (?:-j )?([\w-]+)", code, re.MULTILINE)) <= set(targets)


def test_the_readme_lists_every_page():
    listed = re.findall(r"\((docs/[\w-]+\.md)\)", sections("README.md")["manual"])
    assert sorted(listed) == PAGES[1:]


def flags_under(anchor):
    """Return the flags of a section's table, and of the shared tables that it links to."""
    text = sections(REFERENCE)[anchor]
    flags = {flag for row in rows(text) for flag in re.findall(r"`(--?[\w-]+)", row[0])}
    return flags.union(*(flags_under(shared) for shared in SHARED_OPTIONS if f"#{shared}" in text))


def test_the_reference_has_every_command_and_flag_and_no_others():
    commands = [name[7:] for name in sections(REFERENCE) if name.startswith("allsum-")]
    actual = {
        name: {flag for action in parser._actions for flag in action.option_strings}
        for name, parser in subcommands().items()
    }
    assert {name: flags_under(f"allsum-{name}") | {"-h", "--help"} for name in commands} == actual


def test_the_reference_has_every_setting_and_no_others(monkeypatch):
    python = "".join(path.read_text() for path in ROOT.glob("src/**/*.py"))
    native = "".join(path.read_text() for path in ROOT.glob("csrc/**/*.*"))
    actual = set(re.findall(r"\bALLSUM_[A-Z_]+\b", python))
    actual |= set(re.findall(r'getenv\("(ALLSUM_\w+)', native))
    with monkeypatch.context() as patch:
        patch.setattr(os.environ, "get", lambda name, default=None: actual.add(name) or default)
        allsum.settings.EnvSettings.read()
    text = sections(REFERENCE)["settings"] + sections(REFERENCE)["a-ranks-variables"]
    assert {name for name in actual if name not in text} == set()
    listed = {name for row in rows(text) for name in re.findall(r"ALLSUM_\w+", row[0])}
    assert listed <= actual


def test_the_references_network_files_load(tmp_path):
    for language, ranks in ("json", 4), ("yaml", 3):
        (tmp_path / "file").write_text(blocks(REFERENCE, language)[0].text)
        assert len(allsum.load_network(tmp_path / "file").ranks) == ranks
