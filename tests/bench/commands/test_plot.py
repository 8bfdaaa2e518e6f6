import json

import pytest

from fusednorm.bench import cli
from fusednorm.bench.commands import plot
from fusednorm.bench.output import results
from fusednorm.bench.workloads.selection import Selection


def row(implementation, width, gb_per_s, rows=1000, **fields):
    common = dict(kind="time", status="ok", operation="rms_norm", dtype="bfloat16", phase="forward", mode="default")
    return common | dict(implementation=implementation, rows=rows, width=width, gb_per_s=gb_per_s, **fields)


@pytest.fixture
def file(tmp_path):
    saved = results.Results("fusednorm-bench time", {"device": "a CPU", "gpu": None}, tmp_path / "run.json")
    saved.add([row("copy", 128, 30), row("copy", 4096, 31), row("xla", 4096, 20), row("xla", 128, 10)])
    saved.add([row("xla", 128, 5, mode="native"), row("xla", 512, 1, rows=1), row("torch", 128, None, status="failed")])
    return tmp_path / "run.json"


def curves(file, **chosen):
    drawing = plot.figure(file, Selection(**chosen))
    assert drawing.get_suptitle() == "Measured on a CPU (not a GPU)"
    return {line.get_label(): line.get_xydata().tolist() for line in drawing.axes[0].get_lines()}


def test_draws_bandwidth_against_width_under_the_roof(file):
    roof = {"copy (the roof)": [[128, 30], [4096, 31]]}
    assert curves(file) == roof | {"fusednorm xla": [[128, 10], [4096, 20]]}
    assert curves(file, modes=("native",)) == roof | {"fusednorm xla, native": [[128, 5]]}
    assert curves(file, shapes=((1, 512),)) == {"fusednorm xla": [[512, 1]]}


@pytest.mark.slow
def test_draws_what_time_saved(bench, tmp_path):
    bench("time --shape 4x128 --operation rms_norm --implementation flax")
    assert bench("plot").status == 0
    assert (tmp_path / "results.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("fields", "flags", "message"),
    [
        ({"format": "other"}, "", "not a results file"),
        ({"version": 2}, "", "format version 2"),
        ({"rows": [{"kind": "time"}]}, "", "damaged"),
        ({"rows": [row("xla", 0, 1)]}, "", "damaged"),
        ({"rows": [row("xla", float("inf"), 1)]}, "", "damaged"),
        ({"rows": [row("xla", 10**400, 1)]}, "", "damaged"),
        ({"machine": {"device": "$^$", "gpu": None}}, "", "can't draw"),
        ({"rows": []}, "", "no timings"),
        ({}, "--dtype f16", "no timings"),
        ({}, "--output plot.docx", "image format"),
        ({}, "--output no/such/folder.png", "can't write"),
    ],
)
def test_bad_input_gets_one_line(file, fields, flags, message, capsys):
    file.write_text(json.dumps(json.loads(file.read_text()) | fields))
    assert cli.main(["plot", "--json", str(file), *flags.split()]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


@pytest.mark.parametrize("way", ["its default", "--output", "symlink_to", "hardlink_to"])
def test_never_overwrites_its_input(file, way, capsys):
    file = file.rename(file.with_suffix(".png"))
    saved, output = file.read_bytes(), file
    if way.endswith("link_to"):
        output = file.with_name("link.png")
        getattr(output, way)(file)
    assert cli.main(["plot", "--json", str(file), *["--output", str(output)] * (way != "its default")]) == 2
    assert "Give --output another file" in capsys.readouterr().err and file.read_bytes() == saved


def test_deeply_nested_json_gets_one_line(file, capsys):
    file.write_text("[" * 10**6)
    assert cli.main(["plot", "--json", str(file)]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert "nested too deeply" in line


@pytest.mark.slow
def test_a_format_that_needs_a_missing_program_gets_one_line_and_spoils_no_file(file, capsys, monkeypatch):
    monkeypatch.setenv("PATH", str(file.parent))
    output = file.with_suffix(".pgf")
    output.write_text("earlier")
    assert cli.main(["plot", "--json", str(file), "--output", str(output)]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert "as .pgf" in line and output.read_text() == "earlier"
