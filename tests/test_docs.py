"""The docs' examples run, and their links lead somewhere."""

import doctest
import re
import sys
import types

import pytest

import fusednorm
import fusednorm.flax_layers.nnx
from tests.documents import PAGES, examples


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(p, id=p.name, marks=[pytest.mark.slow] if "report(" in examples(p) else [])
        for p in PAGES
        if examples(p)
    ],
)
def test_examples_run(page, monkeypatch):
    module = types.ModuleType("example")  # Dataclasses look their module up.
    monkeypatch.setitem(sys.modules, "example", module)
    exec(compile(examples(page), str(page), "exec"), vars(module))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`.*?`", "", page.read_text(), flags=re.S)
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_docstring_examples_run():
    modules = [module for name, module in list(sys.modules.items()) if name.startswith(fusednorm.__name__ + ".")]
    results = [doctest.testmod(module) for module in modules]
    assert sum(result.attempted for result in results) > 0
    assert sum(result.failed for result in results) == 0
