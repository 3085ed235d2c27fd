"""Two ranks of one thread each, against two unconnected one-thread runs side by side.

Run as a module under a launcher, this file is one of the two processes.
"""

import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path
from statistics import median

from benchmarks.data import databases, mlm_config
from benchmarks.measure import Setting, ratio
from benchmarks.training import Ours
from uniter.engines.launch import launched

WARM_UPS, UPDATES = 3, 8  # the heap grows during the first few
_BIN = Path(sys.executable).parent
_LAUNCHERS = {
    "horovodrun": [_BIN / "horovodrun", "--gloo", "-np", "2", sys.executable],
    "torchrun": [_BIN / "torchrun", "--standalone", "--nproc-per-node", "2"],
}


def run(setting: Setting) -> list[str]:
    program = ["-m", "benchmarks.ranks", *databases(setting)]
    commands = {"alone": [[sys.executable, *program]] * 2}
    for name, launcher in _LAUNCHERS.items():
        if name == "torchrun" or importlib.util.find_spec("horovod"):
            commands[name] = [[*launcher, *program]]
    rounds = [
        {name: _side_by_side(each) for name, each in commands.items()}
        for _ in range(setting.repeats)
    ]
    rates = {
        name: [sum(r["tokens_per_s"] for r in runs[name]) for runs in rounds] for name in commands
    }
    seconds = median(runs["torchrun"][0]["seconds_per_update"] for runs in rounds)
    return [
        *(
            f"{name}: {ratio(rates[name], rates['alone'])} two lone runs"
            for name in list(commands)[1:]
        ),
        f"small exchanges {rounds[0]['torchrun'][0]['megabytes']:.1f} MB "
        f"in an update of {seconds:.2f} s",
    ]


def _side_by_side(commands: list[list]) -> list[dict[str, float]]:
    env = os.environ | {"OMP_NUM_THREADS": "1"}
    running = [subprocess.Popen(c, stdout=subprocess.PIPE, text=True, env=env) for c in commands]
    return [json.loads(process.communicate()[0].rpartition("RESULT")[2]) for process in running]


def _one_process(txt_db: Path, img_db: Path) -> None:
    with launched() as engine:
        ours = Ours(mlm_config(txt_db, img_db, "small", n_workers=0), engine)
        ours.train(WARM_UPS)
        figures = ours.train(UPDATES)
        exchanged = ours.trainer.data.train[0].task.parameters(ours.trainer.model)
        if engine.is_main:
            print(
                "RESULT",
                json.dumps(figures | {"megabytes": sum(p.nbytes for p in exchanged) / 1e6}),
            )


if __name__ == "__main__":
    _one_process(*map(Path, sys.argv[1:]))
