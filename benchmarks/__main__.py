"""Runs the benchmarks, each in a process of its own, and prints their figures."""

import argparse
import platform
import tempfile
from pathlib import Path

import torch

from benchmarks import (
    evaluation,
    loading,
    memory,
    preparing,
    quality,
    ranks,
    scale,
    shards,
    training,
)
from benchmarks.measure import Setting, in_own_process

BENCHMARKS = {
    "small": training.small,
    "base": training.base,
    "loading": loading.run,
    "eval": evaluation.run,
    "memory": memory.run,
    "scale": scale.run,
    "shards": shards.run,
    "ranks": ranks.run,
    "captions": preparing.captions,
    "features": preparing.features,
    "extraction": preparing.extraction,
    "quality": quality.run,
}
ON_A_GPU = ["small", "base", "loading", "eval", "memory"]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"default: all of {', '.join(BENCHMARKS)}")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--repeats", type=int, default=5)
    args = parser.parse_args()
    if unknown := set(args.names) - set(BENCHMARKS):
        parser.error(f"no benchmark is called {', '.join(unknown)}")
    if args.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch sees no GPU")
    print(f"torch {torch.__version__}, {platform.machine()}, {torch.get_num_threads()} threads")
    with tempfile.TemporaryDirectory() as folder:
        setting = Setting(Path(folder), args.device, args.repeats)
        for name in args.names or (ON_A_GPU if args.device == "cuda" else BENCHMARKS):
            print(f"\n{name}", flush=True)
            for line in in_own_process(BENCHMARKS[name], setting):
                print(f"  {line}", flush=True)


if __name__ == "__main__":
    main()
