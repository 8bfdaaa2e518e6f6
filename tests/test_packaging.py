"""Installed outside the checkout, the package is whole and runs."""

import collections
import configparser
import os
import shutil
import subprocess
import sys

import pytest

from tests.documents import examples
from tests.processes import ROOT

FOLDERS = ("kernels", "flax_layers", "bench")


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def shipped(root):
    files = (path for folder in FOLDERS for path in (root / folder).rglob("*") if path.suffix in (".py", ".txtpb"))
    return {path.relative_to(root) for path in files}


def test_setup_cfg_lists_every_subpackage():
    config = configparser.ConfigParser()
    config.read(ROOT / "setup.cfg")
    found = {".".join(("fusednorm", *path.parent.parts)) for path in shipped(ROOT)}
    assert set(config["options"]["packages"].split()) == {"fusednorm", *found}


def test_no_folder_has_more_than_14_files():
    assert max(collections.Counter(path.parent for path in shipped(ROOT)).values()) <= 14


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
@pytest.mark.long
def test_an_installed_copy_runs_the_example_and_the_benchmark(source, tmp_path):
    checkout, site = tmp_path / "checkout", tmp_path / "site"
    shutil.copytree(ROOT, checkout, symlinks=True, ignore=shutil.ignore_patterns(".*", "build", "*.egg-info"))
    pip = (sys.executable, "-m", "pip", "--quiet")
    if source == "wheel":
        run(*pip, "wheel", "--no-deps", "--wheel-dir", tmp_path, checkout)
        (package,) = tmp_path.glob("*.whl")
    else:
        git = ("git", "-C", checkout, "-c", "user.name=test", "-c", "user.email=test@example.com")
        for command in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Everything"]):
            run(*git, *command)
        package = f"git+{checkout.as_uri()}"
    run(*pip, "install", "--no-deps", "--target", site, package)

    assert {path.name for path in site.iterdir() if path.suffix != ".dist-info"} == {"fusednorm", "bin"}
    assert shipped(site / "fusednorm") == shipped(ROOT)
    assert (site / "fusednorm/py.typed").exists()
    outside = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site)}}
    program = examples(ROOT / "README.md") + "\nimport fusednorm.kernels; print(fusednorm.kernels.__file__)"
    assert str(site) in run(sys.executable, "-c", program, **outside)
    command = [site / "bin/fusednorm-bench"] if source == "wheel" else [sys.executable, "-m", "fusednorm.bench"]
    for step in ("check", "time"):
        assert "8x128" in run(*command, step, "--shape", "8x128", "--operation", "layer_norm", **outside)
