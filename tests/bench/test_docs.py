import functools
import pathlib
import re
import runpy
import shlex

from fusednorm.bench import flags

DOCS = pathlib.Path(__file__).parents[2] / "docs"
PAGE = (DOCS / "benchmarks.md").read_text()


def test_the_figures_are_those_of_the_results_files():
    updated = runpy.run_path(str(DOCS / "results" / "update_page.py"))["updated"]
    figures = re.findall(r"^\|.*\d\.\d+x.*", PAGE, re.M)
    assert figures and updated(functools.reduce(lambda page, line: page.replace(line, "9.99"), figures, PAGE)) == PAGE


def test_the_commands_parse():
    commands = re.findall(r"fusednorm-bench ([^`\n#]+)", "".join(page.read_text() for page in DOCS.glob("*.md")))
    assert {flags.parse(shlex.split(command)).command for command in commands} >= {None, "cost", "time", "tune"}
