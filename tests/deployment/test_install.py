import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from tests.support import ROOT, read_json
from uniter.cli.main import COMMANDS

pytestmark = pytest.mark.slow

SOURCES = ("uniter", "uniter_data", "model", "config")


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """The bin/ of a new environment, which has our wheel and borrows only its dependencies."""
    folder = tmp_path_factory.mktemp("installed")
    for name in SOURCES:
        shutil.copytree(ROOT / name, folder / "src" / name)
    for name in ("pyproject.toml", "setup.py", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, folder / "src")
    pip, python = [sys.executable, "-m", "pip", "--quiet"], folder / "env/bin/python"
    subprocess.run([*pip, "wheel", "--no-deps", "-w", folder, folder / "src"], check=True)
    venv.create(folder / "env", symlinks=True)
    (wheel,) = folder.glob("*.whl")
    subprocess.run([*pip, "--python", python, "install", "--no-deps", wheel], check=True)
    (packages,) = folder.glob("env/lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    shutil.rmtree(folder / "src")
    return python.parent


def test_the_wheel_has_every_file(installed):
    (packages,) = installed.parent.glob("lib/*/site-packages")
    for name in SOURCES:
        there = packages / (name if name.startswith("uniter") else f"uniter_{name}")
        wanted = (p for p in (ROOT / name).rglob("*") if p.is_file() and p.suffix != ".pyc")
        assert [p for p in wanted if not (there / p.relative_to(ROOT / name)).exists()] == []


@pytest.mark.long
def test_the_demo_halves_perplexity_offline_and_outside_the_checkout(installed, tmp_path):
    env = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path / "empty")}
    printed = subprocess.check_output(
        [installed / "uniter", "demo"], text=True, cwd=tmp_path, env=env
    )
    metrics = read_json(tmp_path / "runs/demo/eval/metrics.json")
    assert metrics["image"]["perplexity"] <= metrics["blind"]["perplexity"] / 2
    assert printed.count("[MASK]") == 6


@pytest.mark.parametrize("command", ["", *COMMANDS])
def test_help_does_not_import_torch(command):
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "uniter", *command.split(), "--help"],
        capture_output=True,
        text=True,
        check=True,
        cwd=Path.home(),
    )
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "usage: uniter" in done.stdout and "argparse" in imported and "torch" not in imported
