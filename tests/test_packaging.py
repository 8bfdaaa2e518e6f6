"""Installed outside the checkout, the package is whole and runs."""

import collections
import configparser
import os
import shutil
import subprocess
import sys

import pytest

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
def test_a_copy_installed_from_git_is_whole_and_has_the_command(tmp_path):
    """`.ci/fresh-install` runs the README from a wheel."""
    checkout, site = tmp_path / "checkout", tmp_path / "site"
    shutil.copytree(ROOT, checkout, symlinks=True, ignore=shutil.ignore_patterns(".*", "build", "*.egg-info"))
    pip = (sys.executable, "-m", "pip", "--quiet")
    git = ("git", "-C", checkout, "-c", "user.name=test", "-c", "user.email=test@example.com")
    for command in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Everything"]):
        run(*git, *command)
    run(*pip, "install", "--no-deps", "--no-compile", "--target", site, f"git+{checkout.as_uri()}")

    assert {path.name for path in site.iterdir() if path.suffix != ".dist-info"} == {"fusednorm", "bin"}
    assert shipped(site / "fusednorm") == shipped(ROOT)
    assert (site / "fusednorm/py.typed").exists()
    outside = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site)}}
    assert str(site) in run(sys.executable, "-c", "import fusednorm.kernels as k; print(k.__file__)", **outside)
    command = (site / "bin/fusednorm-bench", "time", "--shape", "8x128", "--operation", "layer_norm")
    assert "8x128" in run(*command, **outside)
