"""Runs the benchmarks, each in a process of its own, and prints their figures."""

import argparse
import importlib.util
import platform
import sys
import tempfile
import traceback
from pathlib import Path

import torch

if importlib.util.find_spec("msgpack_numpy") is None:
    sys.exit("The benchmarks need more packages. `make benchmarks` installs them, and runs this.")

from benchmarks import (
    cold,
    corpus,
    downstream,
    evaluation,
    gpu,
    kernels,
    loading,
    memory,
    metrics,
    operators,
    preparing,
    quality,
    ranks,
    saving,
    scale,
    serving,
    shards,
    sizing,
    training,
)
from benchmarks.measure import Setting, in_own_process

BENCHMARKS = {
    "small": training.small,
    "base": training.base,
    "muon": training.muon,
    "loading": loading.run,
    "masking": loading.masking,
    "cold": cold.run,
    "eval": evaluation.run,
    "vqa": downstream.vqa,
    "retrieval": downstream.retrieval,
    "retrieval_memory": downstream.retrieval_memory,
    "memory": memory.run,
    "operators": operators.run,
    "scale": scale.run,
    "corpus": corpus.run,
    "shards": shards.run,
    "ranks": ranks.run,
    "save": saving.run,
    "captions": preparing.captions,
    "features": preparing.features,
    "tar": preparing.tar,
    "extraction": preparing.extraction,
    "append": preparing.appending,
    "metrics": metrics.run,
    "table_memory": serving.table_memory,
    "onnx": serving.onnx,
    "dry_run": sizing.dry_run,
    "compare": sizing.comparing,
    "quality": quality.run,
    "schemes": quality.schemes,
}
ON_A_GPU = {  # those that compile come last, as they take longest
    "base": gpu.base,
    "small": gpu.small,
    "eval": evaluation.run,
    "memory": memory.run,
    "save": saving.run,
    "start": gpu.start,
    "kernels": kernels.run,
    "compiled": gpu.compiled,
    "operators": operators.run,
    "loading": loading.run,
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    names = f"default: all of {', '.join(BENCHMARKS)}; on a GPU, {', '.join(ON_A_GPU)}"
    parser.add_argument("names", nargs="*", help=names)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--rehearse", action="store_true", help="the GPU's, shrunk, on a CPU")
    args = parser.parse_args()
    usual = ON_A_GPU if args.device == "cuda" or args.rehearse else BENCHMARKS
    known = BENCHMARKS | usual
    if unknown := set(args.names) - set(known):
        parser.error(f"no benchmark is called {', '.join(unknown)} on this device")
    if args.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch sees no GPU")
    print(f"torch {torch.__version__}, {platform.machine()}, {torch.get_num_threads()} threads")
    has_failed = False
    with tempfile.TemporaryDirectory() as folder:
        setting = Setting(Path(folder), args.device, args.repeats, args.rehearse)
        for name in args.names or usual:
            print(f"\n{name}", flush=True)
            try:
                lines = in_own_process(known[name], setting)
            except Exception as error:  # the others' figures are still worth having
                traceback.print_exc()
                lines, has_failed = [f"failed: {error!r}"], True
            for line in lines:
                print(f"  {line}", flush=True)
    sys.exit(has_failed)


if __name__ == "__main__":
    main()
