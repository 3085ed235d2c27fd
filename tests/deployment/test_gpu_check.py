import os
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


def test_the_tests_that_finished_are_kept_when_time_runs_out(tmp_path, monkeypatch):
    (tmp_path / "test_it.py").write_text(
        "import pytest, time\ndef test_a(): pass\ndef test_b(): assert 0, 'why'\n"
        "def test_c(): pytest.skip('no apex')\ndef test_d(absent): pass\n"
        "def test_e(): time.sleep(600)\n"
    )

    def wait_for_four(process, seconds):
        wait_until(lambda: len(gpu_check.read_tests(tmp_path / "tests.jsonl")) == 4)
        raise psutil.TimeoutExpired(seconds)

    monkeypatch.setattr(psutil.Popen, "wait", wait_for_four)
    env = {k: v for k, v in os.environ.items() if "XDIST" not in k} | {"TMPDIR": str(tmp_path)}
    results = gpu_check.run_tests(tmp_path, 1, env, [str(tmp_path / "test_it.py")])
    states = [result.state for result in results]
    assert states == ["passed", "failed", "skipped", "failed", "out of time"]
    assert "why" in results[1].details[0] and results[2].details == ["no apex"]


def test_benchmarks_that_failed_or_never_ran_are_told_from_those_that_ran():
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
