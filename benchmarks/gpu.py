"""Training on a GPU against the peer. Our time includes loading; the peer's batches lie ready."""

import os
import subprocess
import sys
import time
from collections.abc import Mapping
from dataclasses import asdict
from statistics import median
from typing import Any

from benchmarks.data import databases, mlm_config
from benchmarks.measure import Setting, ratio, seconds_of
from benchmarks.peer import PeerTrainer
from benchmarks.training import Ours
from uniter.config.schema import TrainingConfig
from uniter_data.storage.json_files import write_json

# Far more than the 16 batches that the workers hold ready when a turn begins.
_UPDATES, _PEER_UPDATES = 200, 30
_PUBLISHED_MIX = {"tasks": ["itm", "mlm", "mrfr", "mrckl"], "mix_ratio": [2, 2, 1, 1]}
Figures = dict[str, list[float]]


def base(setting: Setting) -> list[str]:
    ours = {
        "mlm": Ours(_config(setting, "base")),
        "the published mix": Ours(_config(setting, "base", _PUBLISHED_MIX)),
    }
    figures, lines = _compare(setting, ours, ours["mlm"].peer())
    mlm, mix = (figures[name]["tokens_per_s"] for name in ours)
    return [*lines, f"the mix has {ratio(mix, mlm)} the tokens a second of mlm"]


def small(setting: Setting) -> list[str]:
    ours = {
        "mlm": Ours(_config(setting, "small")),
        "mlm without static_shapes": Ours(_config(setting, "small", static_shapes=False)),
    }
    return _compare(setting, ours, ours["mlm"].peer())[1]


def compiled(setting: Setting) -> list[str]:
    ours = Ours(_config(setting, "base", compile=True))
    return _compare(setting, {"mlm with compile": ours}, ours.peer(True), "the compiled peer")[1]


def start(setting: Setting) -> list[str]:
    """From the command to the first logged update, with empty caches of compiled kernels."""
    config = _config(setting, "base", output_dir=str(setting.folder / "start"), log_steps=1)
    write_json(file := setting.folder / "start.json", asdict(config))
    env = os.environ | {"TRITON_CACHE_DIR": str(setting.folder / "cold")}
    command = [sys.executable, "-m", "uniter", "pretrain", "--config", str(file)]
    started = time.time()
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=env) as process:
        has_trained = any(line.startswith("step 1/") for line in process.stdout or ())
        process.kill()
    if not has_trained:
        raise RuntimeError("The run ended before its first update.")
    return [f"{time.time() - started:.0f} s to the first update"]


def _config(
    setting: Setting, size: str, tasks: Mapping[str, Any] | None = None, **overrides: Any
) -> TrainingConfig:
    txt_db, img_db = databases(setting)
    values: dict[str, Any] = {"static_shapes": True, "n_workers": 8, **overrides}
    if tasks:
        values["train_datasets"] = {"db": str(txt_db), "img": str(img_db), **tasks}
    if setting.rehearses:
        size, values["train_batch_size"] = "tiny", 512
    return mlm_config(txt_db, img_db, size, **values)


def _compare(
    setting: Setting, ours: Mapping[str, Ours], peer: PeerTrainer, peer_name: str = "the peer"
) -> tuple[dict[str, Figures], list[str]]:
    """In turns, after a round of warming up. The peer gets batches of the first contender."""
    updates, first = 3 if setting.rehearses else _UPDATES, next(iter(ours.values()))
    rounds, peer_rates = [], []
    for _ in range(1 + setting.repeats):
        rounds.append({name: contender.train(updates) for name, contender in ours.items()})
        batches = first.same_batches_padded(_PEER_UPDATES)
        tokens = sum(int(batch["attn_masks"].sum()) for batch in batches)
        peer_rates.append(tokens / seconds_of(lambda: peer.train(batches)))  # noqa: B023
    figures, lines = {}, []
    for name, contender in ours.items():
        contender.close()
        own = figures[name] = {k: [turn[name][k] for turn in rounds[1:]] for k in rounds[0][name]}
        lines.append(
            f"{name}: {ratio(own['tokens_per_s'], peer_rates[1:])} {peer_name}; "
            f"{median(own['tokens_per_s']):,.0f} tokens/s, {median(own['mfu']):.0%} of the peak, "
            f"{median(own['data_wait']):.1%} of the time waiting for data"
        )
    return figures, lines
