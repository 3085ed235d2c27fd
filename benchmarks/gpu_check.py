"""Checks a new GPU node: runs the GPU's tests and benchmarks, and writes one page about them."""

import argparse
import importlib.util
import json
import os
import socket
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch

from benchmarks.outcome_log import OUTCOME_LOG
from uniter.checks.doctor import examine
from uniter.outputs import REPORT
from uniter.reports.pages import write_page
from uniter.terminal import say, say_error

ROOT = Path(__file__).parent.parent
_NEEDED = ("hypothesis", "msgpack_numpy", "pytest", "xdist")
_TESTS = ("tests/gpu", "tests/kernels")
TARGETS = {  # for an H100
    "base": "mlm 2× the peer, 40% of the peak, under 5% waiting; the mix 0.85× mlm",
    "small": "4× the peer",
    "eval": "3× the peer",
    "memory": "no more than the peer",
    "start": "under 90 s",
    "kernels": "faster than the libraries",
    "compiled": "1.3× the compiled peer",
}


@dataclass
class Result:
    name: str
    state: str  # passed, failed, skipped or out of time
    details: list[str]


def run_for(seconds: float, command: list[str], log: Path, env: dict[str, str]) -> bool:
    """Whether `command` ended in time. If not, all its processes are killed."""
    with log.open("w") as file, log.with_suffix(".err").open("w") as errors:
        process = psutil.Popen(command, stdout=file, stderr=errors, cwd=ROOT, env=env)
    try:
        process.wait(max(seconds, 0))
    except psutil.TimeoutExpired:
        return False
    finally:
        with suppress(psutil.NoSuchProcess):
            for member in [process, *process.children(recursive=True)]:
                with suppress(psutil.NoSuchProcess):
                    member.kill()
    return True


def run_tests(
    folder: Path, seconds: float, env: dict[str, str], paths: Sequence[str] = _TESTS
) -> list[Result]:
    """Those that finished, also when the time ran out."""
    log, workers = Path(env["TMPDIR"]) / "tests.jsonl", min(8, max(2, (os.cpu_count() or 1) // 3))
    log.touch()
    command = [sys.executable, "-m", "pytest", *paths, "-v", "-n", str(workers), "--dist"]
    command += ["worksteal", "-p", "no:cacheprovider", "-p", "benchmarks.outcome_log"]
    in_time = run_for(seconds, command, folder / "tests.log", env | {OUTCOME_LOG: str(log)})
    results = read_tests(log)
    if not (in_time and results):
        name = "the other tests" if results else "the tests"
        results.append(Result(name, "failed" if in_time else "out of time", ["See tests.log."]))
    return results


def read_tests(log: Path) -> list[Result]:
    results: dict[str, Result] = {}
    for line in log.read_text().split("\n")[:-1]:  # a kill may have cut the last line short
        test, state, detail = json.loads(line)
        name = test.rpartition("::")[2].removeprefix("test_").replace("_", " ")
        if state == "failed" or test not in results:
            results[test] = Result(name, state, [detail[:400]] if detail else [])
    return sorted(results.values(), key=lambda result: result.name)


def read_benchmarks(printed: str, in_time: bool) -> list[Result]:
    """From what `python -m benchmarks` printed: each name, and its indented lines."""
    found: dict[str, list[str]] = {name: [] for name in TARGETS}
    lines: list[str] = []
    for line in printed.splitlines():
        if line in found:
            lines = found[line]
        elif line.startswith("  "):
            lines.append(line.strip())
    results = []
    for name, lines in found.items():
        state = "failed" if in_time else "out of time"
        if lines:
            state = {"failed": "failed", "not run": "skipped"}.get(lines[-1].split(":")[0], "ran")
        results.append(Result(name, state, lines))
    return results


def check(folder: Path, seconds: float, rehearses: bool) -> bool:
    started = time.monotonic()
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        env = os.environ | {"TMPDIR": scratch}
        env.pop("CI", None)  # a user's node need not have the reference data
        if rehearses:
            env |= {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}
        say(f"Running the tests; see {folder / 'tests.log'}.")
        if rehearses:
            tests = run_tests(
                folder, 0.6 * seconds, env | {"UNITER_SIMULATED_GPU": "1"}, _TESTS[:1]
            )
        else:
            tests = run_tests(folder, 0.6 * seconds, env)
        say(f"Running the benchmarks; see {folder / 'benchmarks.log'}.")
        command = [sys.executable, "-m", "benchmarks", *TARGETS]
        command += ["--rehearse", "--repeats=1"] if rehearses else ["--device=cuda", "--repeats=3"]
        left = seconds - (time.monotonic() - started)
        in_time = run_for(left, command, folder / "benchmarks.log", env)
    benchmarks = read_benchmarks((folder / "benchmarks.log").read_text(errors="replace"), in_time)
    taken = time.monotonic() - started
    write_page(
        folder / REPORT,
        "gpu_check.html",
        title="GPU check",
        subtitle=f"{socket.gethostname()}, {time.strftime('%F')}, {taken:.0f} s",
        rehearses=rehearses,
        findings=list(examine()),
        tests=tests,
        benchmarks=benchmarks,
        targets=TARGETS,
    )
    problems = [r for r in tests + benchmarks if r.state in ("failed", "out of time")]
    for problem in problems:
        say(f"{problem.state}: {problem.name}")
    say(f"{sum(test.state == 'passed' for test in tests)} tests passed. Wrote {folder / REPORT}.")
    return not problems


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_check", description=__doc__)
    dated = Path(time.strftime("runs/gpu-check-%Y%m%d-%H%M%S"))
    parser.add_argument("--output_dir", "--output-dir", type=Path, default=dated)
    parser.add_argument("--minutes", type=float, default=9.5, help="then the rest is given up")
    parser.add_argument("--rehearse", action="store_true", help="on a CPU, to check this command")
    args = parser.parse_args(argv)
    if missing := [name for name in _NEEDED if importlib.util.find_spec(name) is None]:
        say_error(f"{', '.join(missing)} cannot be imported. Run `pip install '.[gpu-check]'`.")
    elif not (args.rehearse or torch.cuda.is_available()):
        say_error("torch sees no GPU. Run `uniter doctor` to see why.")
    else:
        return 0 if check(args.output_dir, 60 * args.minutes, args.rehearse) else 1
    return 2


if __name__ == "__main__":
    sys.exit(main())
