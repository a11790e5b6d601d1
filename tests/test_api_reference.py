"""docs/api.md lists every public name, with the parameters that the code has."""

import ast
import inspect
import re
from operator import attrgetter
from pathlib import Path
from types import SimpleNamespace

import pytest

import cilbench
from cilbench import kit, testing

PAGE = (Path(__file__).parents[1] / "docs/api.md").read_text(encoding="utf-8")
PUBLIC_OBJECTS = {name: getattr(module, name) for module in (cilbench, kit, testing) for name in module.__all__}
SIGNATURE_BLOCKS = "".join(re.findall(r"```text\n(.*?)```", PAGE, re.DOTALL))
SIGNATURES = dict(re.findall(r"^([\w.]+)(\(.*(?:\n .*)*)", SIGNATURE_BLOCKS, re.MULTILINE))


def test_every_public_name_is_documented():
    assert [name for name in PUBLIC_OBJECTS if not re.search(rf"(^|[`.]){name}\b", PAGE, re.MULTILINE)] == []


@pytest.mark.parametrize("name", SIGNATURES)
def test_documented_parameters_match_signature(name):
    [definition] = ast.parse(f"def function{SIGNATURES[name]}: ...").body
    arguments = definition.args
    nodes = [*arguments.args, arguments.vararg, *arguments.kwonlyargs, arguments.kwarg]
    parameters = inspect.signature(attrgetter(name)(SimpleNamespace(**PUBLIC_OBJECTS))).parameters
    assert [node.arg for node in nodes if node] == [parameter for parameter in parameters if parameter != "self"]
