"""Checks a new GPU node: runs the GPU's tests and benchmarks, and writes one page about them."""

import argparse
import importlib.util
import os
import socket
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from xml.etree import ElementTree

import psutil
import torch

from uniter.inspection.doctor import examine
from uniter.reports.pages import REPORT, write_page
from uniter.terminal import say, say_error

ROOT = Path(__file__).parent.parent
_NEEDED = ("hypothesis", "msgpack_numpy", "pytest", "xdist")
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


def run_tests(folder: Path, seconds: float, env: dict[str, str]) -> list[Result]:
    results, workers = Path(env["TMPDIR"]) / "tests.xml", min(8, max(2, (os.cpu_count() or 1) // 3))
    command = [
        sys.executable,
        "-m",
        "pytest",
        "tests/gpu",
        "tests/kernels",
        f"--junitxml={results}",
    ]
    command += ["-v", "-n", str(workers), "--dist", "worksteal", "-p", "no:cacheprovider"]
    in_time = run_for(seconds, command, folder / "tests.log", env)
    if not (in_time and results.exists()):
        return [Result("the tests", "failed" if in_time else "out of time", ["See tests.log."])]
    return read_tests(results)


def read_tests(junit: Path) -> list[Result]:
    results = []
    for case in ElementTree.parse(junit).iter("testcase"):
        name = case.get("name", "").removeprefix("test_").replace("_", " ")
        marks = [mark for mark in case if mark.tag in ("failure", "error", "skipped")]
        state = "skipped" if {mark.tag for mark in marks} == {"skipped"} else "failed"
        details = [mark.get("message", "")[:400] for mark in marks]
        results.append(Result(name, state if marks else "passed", details))
    return sorted(results, key=lambda result: result.name)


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
            env |= {"UNITER_REHEARSE": "1", "TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}
        say(f"Running the tests; see {folder / 'tests.log'}.")
        tests = run_tests(folder, 0.6 * seconds, env)
        say(f"Running the benchmarks; see {folder / 'benchmarks.log'}.")
        command = [sys.executable, "-m", "benchmarks", *TARGETS]
        command += ["--rehearse", "--repeats=1"] if rehearses else ["--device=cuda", "--repeats=3"]
        left = seconds - (time.monotonic() - started)
        in_time = run_for(left, command, folder / "benchmarks.log", env)
    benchmarks = read_benchmarks((folder / "benchmarks.log").read_text(errors="replace"), in_time)
    taken = time.monotonic() - started
    write_page(
        folder,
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
