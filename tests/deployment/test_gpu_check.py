import os
import subprocess
import sys
from contextlib import suppress

import psutil
import pytest
import torch

from benchmarks import gpu_check
from tests.training.processes import all_gone, wait_until


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_without_a_gpu_it_says_so_and_writes_nothing(capsys, tmp_path):
    assert gpu_check.main(["--output_dir", str(tmp_path / "out")]) == 2
    assert "no GPU" in capsys.readouterr().err and not (tmp_path / "out").exists()


def test_failures_and_skips_are_told_from_passes(tmp_path):
    (tmp_path / "test_it.py").write_text(
        "import pytest\ndef test_a(): pass\ndef test_b(): assert 0, 'why'\n"
        "def test_c(): pytest.skip('no apex')\ndef test_d(absent): pass\n"
    )
    subprocess.run([sys.executable, "-m", "pytest", "--junitxml=r.xml"], cwd=tmp_path)
    results = gpu_check.read_tests(tmp_path / "r.xml")
    assert [result.state for result in results] == ["passed", "failed", "skipped", "failed"]
    assert results[2].details == ["no apex"]
    printed = (
        "torch 2\n\nbase\n  mlm: 2×\n\nsmall\n  failed: Error()\n\neval\n  not run: x\n\nmemory\n"
    )
    states = [result.state for result in gpu_check.read_benchmarks(printed, in_time=False)]
    assert states[:5] == ["ran", "failed", "skipped", "out of time", "out of time"]


def test_out_of_time_it_still_writes_its_page_and_fails(tmp_path):
    assert gpu_check.main(["--output_dir", str(tmp_path), "--rehearse", "--minutes", "0"]) == 1
    page = (tmp_path / "report.html").read_text()
    assert "out of time" in page and torch.__version__ in page and "rehearsal" in page


def test_what_overruns_is_killed_with_its_children(tmp_path):
    log = tmp_path / "log"
    assert not gpu_check.run_for(1, ["sh", "-c", "sleep 60 & echo $!; wait"], log, os.environ)
    with suppress(psutil.NoSuchProcess):  # gone already
        child = psutil.Process(int(log.read_text()))
        wait_until(lambda: all_gone([child]), 5)
