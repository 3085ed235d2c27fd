"""How well a dry run foretells a real one, and what comparing long runs takes."""

import json
import re
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

import numpy as np
import psutil

from benchmarks.data import databases, mlm_config
from benchmarks.measure import Setting, memory_mb, ratio, seconds_of
from benchmarks.seeds import command
from uniter_data.storage.json_files import read_json_map, write_json

_UPDATES = {"tiny": 400, "small": 120}  # about a minute
_UNITER = sys.executable, "-m", "uniter"
_POLL_SECONDS = 5  # reading the maps slows the run
_RUNS, _LOGGED_UPDATES = 20, 200_000


def dry_run(setting: Setting) -> list[str]:
    """Each run is a command of its own, with start-up, validation and saving."""
    lines = []
    for size, updates in _UPDATES.items():
        keys = {"num_train_steps": updates, "save_steps": updates // 2, "train_batch_size": 3200}
        config = mlm_config(*databases(setting), size, n_workers=0, **keys)
        file = setting.folder / f"{size}.json"
        write_json(file, asdict(config))
        told, real = [], []
        for repeat in range(setting.repeats):
            training = [*_UNITER, "pretrain", f"--config={file}"]
            training.append(f"--output_dir={setting.folder / f'{size}-{repeat}'}")
            told.append(_foretold(subprocess.check_output([*training, "--dry_run"], text=True)))
            real.append(_measured(training))
        for name, unit, ours, truth in zip(("time", "memory"), ("s", "MB"), zip(*told), zip(*real)):
            lines.append(
                f"{size}, {name}: {ratio(ours, truth)} the real {np.median(truth):,.0f} {unit}"
            )
    return lines


def _foretold(printed: str) -> tuple[float, float]:
    found = re.search(r"\(([\d,]+) s\)\.\nPeak memory: ([\d.]+) ([MG])B", printed)
    assert found, printed
    return float(found[1].replace(",", "")), float(found[2]) * (1000 if found[3] == "G" else 1)


def _measured(training: list[str]) -> tuple[float, float]:
    """The seconds, and the most memory outside the databases' pages, as seen from outside."""
    started, peak = time.perf_counter(), 0
    with psutil.Popen(training, stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            with suppress(psutil.Error):
                own = (m.rss for m in process.memory_maps() if not m.path.endswith(".mdb"))
                peak = max(peak, sum(own))
                process.wait(_POLL_SECONDS)
    return time.perf_counter() - started, peak / 1e6


def comparing(setting: Setting) -> list[str]:
    """Runs that log every update, each with its own learning rate. One has a spike of one step."""
    first, output = setting.folder / "brief", setting.folder / "compared"
    config = mlm_config(*databases(setting), "tiny", n_workers=0, num_train_steps=1)
    write_json(file := setting.folder / "brief.json", asdict(config))
    subprocess.check_output([*_UNITER, "pretrain", f"--config={file}", f"--output_dir={first}"])
    runs = [_long_run(first, number) for number in range(_RUNS)]
    seconds = seconds_of(lambda: command("compare", *runs, "--output_dir", output))
    return [
        f"{_RUNS} runs of {_LOGGED_UPDATES:,} updates: {seconds:.0f} s, a page of "
        f"{(output / 'report.html').stat().st_size / 1e6:.1f} MB, and a peak of "
        f"{memory_mb('VmHWM'):,.0f} MB"
    ]


def _long_run(like: Path, number: int) -> Path:
    (run := like.with_name(f"long-{number}")).mkdir()
    record = read_json_map(like / "run.json")
    record["config"] |= {"learning_rate": (1 + number) * 1e-4, "num_train_steps": _LOGGED_UPDATES}
    write_json(run / "run.json", record)
    logged = json.loads((like / "metrics.jsonl").read_text().splitlines()[0])
    line = {name: value for name, value in logged.items() if "_norm." not in name}
    steps = np.arange(1, _LOGGED_UPDATES + 1)
    losses = 2 + 20 / np.sqrt(20 + steps) + np.random.default_rng(number).normal(0, 0.1, len(steps))
    losses[123_456] += 10 * (number == 7)
    with (run / "metrics.jsonl").open("w") as file:
        for step, loss in zip(steps.tolist(), losses.tolist()):
            file.write(json.dumps(line | {"step": step, "loss": loss}) + "\n")
    return run
