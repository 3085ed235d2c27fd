"""The training time of the Flickr8k recipes. `benchmarks.learning` says what they reach in it.

All run in turns, a slice of their updates at a time. The peer runs `flickr8k-mlm`.
"""

import time
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.measure import Setting, interleaved, ratio, seconds_of
from benchmarks.seeds import IMAGES
from benchmarks.training import Ours
from uniter.config.files import load_config

SLICES = 20
SAMPLED_UPDATES = 30  # of each slice, as a recipe's updates cost alike from first to last
MATCHING_UPDATES = 5400
RATIOS = (("sprint", "fast"), ("best", "fast"), ("match", "itm"), ("peer", "sprint"))
SCHEMES: dict[str, dict[str, Any]] = {  # those of docs/study.md
    "token": {},
    "word": {"masking": "word"},
    "span": {"masking": "span"},
    "content": {"masking": "word", "mask_words": "content", "mask_words_share": 0.8},
}
_NOT_RUN = [f"not run: it needs {IMAGES}, which docs/tutorial.md prepares"]


def run(setting: Setting) -> list[str]:
    names = ("mlm", "fast", "sprint", "best", "itm", "match")
    configs = {name: load_config(f"flickr8k-{name}") for name in names}
    configs["itm"] = replace(configs["itm"], num_train_steps=MATCHING_UPDATES)
    if not Path(IMAGES).exists():
        return _NOT_RUN
    warm_up = Ours(configs["mlm"])
    warm_up.train(2)
    peer = warm_up.peer()
    peer.train(warm_up.same_batches_padded())

    trainers, starts = {}, {}
    for name, config in configs.items():
        began = time.perf_counter()
        trainers[name] = Ours(config)
        starts[name] = time.perf_counter() - began
    seconds: dict[str, list[float]] = {name: [] for name in (*names, "peer")}
    for _ in range(SLICES):
        for name, ours in trainers.items():
            share = configs[name].num_train_steps / SLICES
            timed = min(round(share), SAMPLED_UPDATES)
            taken = ours.train(timed)["seconds"]
            seconds[name].append(taken * share / timed + starts[name] / SLICES)
        batches = trainers["mlm"].same_batches_padded()
        scale = configs["mlm"].num_train_steps / SLICES / len(batches)
        seconds["peer"].append(scale * seconds_of(lambda: peer.train(batches)))  # noqa: B023
    return [
        "; ".join(f"{name} {sum(slices):.0f} s" for name, slices in seconds.items()),
        *(f"{a} takes {ratio(seconds[a], seconds[b])} the time of {b}" for a, b in RATIOS),
    ]


def schemes(setting: Setting) -> list[str]:
    """Whether equal updates of `flickr8k-sprint` are equal time under each masking scheme."""
    if not Path(IMAGES).exists():
        return _NOT_RUN
    configs = {name: load_config("flickr8k-sprint", keys) for name, keys in SCHEMES.items()}
    works = {name: partial(Ours(config).train, 10) for name, config in configs.items()}
    seconds = interleaved(works, SLICES)
    token = seconds.pop("token")
    return [f"{name} takes {ratio(own, token)} the time of token" for name, own in seconds.items()]
