"""The core's stubs against the signatures that nanobind records, which stubtest cannot read."""

import ast
import enum
import re
import sys
from pathlib import Path
from types import ModuleType

import pytest

import allsum
from allsum import _core

STUBS = {path.stem: path for path in (Path(allsum.__file__).parent / "_core").glob("*.pyi")}
MODULES = {name: each for name, each in vars(_core).items() if isinstance(each, ModuleType)}


def outline(function):
    """Return how it may be called, and whether it returns anything."""
    own = function.args
    unnamed = ["_" for each in own.posonlyargs if each.arg != "self"]
    named = [each.arg for each in own.args if each.arg != "self"]
    keywords = [each.arg for each in own.kwonlyargs]
    optional = len(own.defaults) + sum(map(bool, own.kw_defaults))
    return [*unnamed, *named], keywords, optional, ast.unparse(function.returns) == "None"


def declared(body):
    found = {}
    for node in body:
        if isinstance(node, ast.ClassDef):
            if not node.name.startswith("_"):  # Those are protocols.
                found[node.name] = declared(node.body)
        elif isinstance(node, ast.FunctionDef):
            if "property" in map(ast.unparse, node.decorator_list):
                found[node.name] = "value"
            else:
                found.setdefault(node.name, []).append(outline(node))
        elif isinstance(node, ast.AnnAssign | ast.Assign) and "TypeAlias" not in ast.dump(node):
            found[ast.unparse(getattr(node, "target", None) or node.targets[0])] = "value"
    return found


def parse(signature):
    """What nanobind writes in brackets is not always Python, and it numbers defaults as \\0."""
    while (shorter := re.sub(r"\[[^][]*\]", "", signature)) != signature:
        signature = shorter
    return ast.parse(re.sub(r"\\=?", "", signature) + ": ...").body[0]


def bound(scope):
    found = {}
    for name, each in vars(scope).items():
        if name == "__new__":  # It is declared as __init__.
            continue
        if hasattr(each, "__nb_signature__"):
            found[name] = [outline(parse(text)) for text, *_ in each.__nb_signature__]
        elif isinstance(each, type) and not name.startswith("_"):
            members = each.__members__ if issubclass(each, enum.Enum) else None
            found[name] = dict.fromkeys(members, "value") if members else bound(each)
        elif not name.startswith("_") and not isinstance(each, ModuleType):
            found[name] = "value"
    return found


@pytest.mark.parametrize("name", ["__init__", *MODULES])
def test_a_stub_says_what_is_bound(name):
    assert declared(ast.parse(STUBS[name].read_text()).body) == bound(MODULES.get(name, _core))


def test_type_checkers_are_told_of_the_stubs_and_none_is_spare():
    assert (Path(allsum.__file__).parent / "py.typed").is_file()
    assert STUBS.keys() - MODULES.keys() == {"__init__", *["emulator"] * (sys.platform != "linux")}
