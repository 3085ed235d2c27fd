"""Two ranks of one thread each, against two unconnected one-thread runs side by side.

The pairs stay alive and take short turns, since a shared machine's speed drifts within a minute.
Run as a module, this file is one process of a pair.
"""

import importlib.util
import os
import signal
import subprocess
import sys
from contextlib import ExitStack, suppress
from multiprocessing.connection import Client, Listener
from pathlib import Path
from statistics import median

from benchmarks.data import databases, mlm_config
from benchmarks.measure import Setting, ratio
from benchmarks.training import Ours
from uniter.distributed.launch import launched
from uniter.tasks.base import trained_parameters

WARM_UPS, UPDATES = 6, 4  # the heap grows during the first few
_BIN = Path(sys.executable).parent
_LAUNCHERS = {
    "horovodrun": [_BIN / "horovodrun", "--gloo", "-np", "2", sys.executable],
    "torchrun": [_BIN / "torchrun", "--standalone", "--nproc-per-node", "2"],
}
_ENVIRONMENT = {"OMP_NUM_THREADS": "1", "HOROVOD_GLOO_TIMEOUT_SECONDS": "600"}
Figures = dict[str, float]


class TaskDataset:
    """Two training processes. They are frozen between turns, or Horovod's thread would run on."""

    def __init__(self, commands: list[list], listener: Listener) -> None:
        env = os.environ | _ENVIRONMENT
        self._launched = [subprocess.Popen(c, stdout=subprocess.DEVNULL, env=env) for c in commands]
        self._links = [listener.accept(), listener.accept()]
        self._pids = [link.recv() for link in self._links]

    def train(self, updates: int) -> list[Figures]:
        self._signal(signal.SIGCONT)
        for link in self._links:
            link.send(updates)
        figures = [link.recv() for link in self._links]
        self._signal(signal.SIGSTOP)
        return figures

    def close(self) -> None:
        self._signal(signal.SIGCONT)
        for link in self._links:
            link.close()
        for process in self._launched:
            process.wait()

    def _signal(self, number: int) -> None:
        for pid in self._pids:
            with suppress(ProcessLookupError):
                os.kill(pid, number)


def run(setting: Setting) -> list[str]:
    address = str(setting.folder / "ranks.socket")
    program = ["-m", "benchmarks.ranks", address, *databases(setting)]
    commands = {"alone": [[sys.executable, *program]] * 2}
    for name, launcher in _LAUNCHERS.items():
        if name == "torchrun" or importlib.util.find_spec("horovod"):
            commands[name] = [[*launcher, *program]]
    with Listener(address, backlog=2) as listener, ExitStack() as stack:
        pairs = {}
        for name, each in commands.items():
            pairs[name] = TaskDataset(each, listener)
            stack.callback(pairs[name].close)
            pairs[name].train(WARM_UPS)
        rounds = [
            {name: pair.train(UPDATES) for name, pair in pairs.items()}
            for _ in range(setting.repeats)
        ]
    alone = [[process["tokens_per_s"] for process in turns["alone"]] for turns in rounds]
    together = [sum(rates) for rates in alone]
    ranks = {name: [turns[name][0] for turns in rounds] for name in list(commands)[1:]}
    seconds = median(turn["seconds_per_update"] for turn in ranks["torchrun"])
    return [
        *(
            f"{name}: {ratio([turn['tokens_per_s'] for turn in turns], together)} two lone runs"
            for name, turns in ranks.items()
        ),
        f"the slower lone run sets a ceiling of {ratio([2 * min(r) for r in alone], together)}",
        f"small exchanges {ranks['torchrun'][0]['megabytes']:.1f} MB "
        f"in an update of {seconds:.2f} s",
    ]


def _one_process(address: str, txt_db: str, img_db: str) -> None:
    with Client(address) as link, launched() as engine, suppress(EOFError):
        link.send(os.getpid())
        ours = Ours(mlm_config(Path(txt_db), Path(img_db), "small", n_workers=0), engine)
        exchanged = trained_parameters(ours.trainer.data.train[0].task, ours.trainer.model)
        megabytes = sum(parameter.nbytes for parameter in exchanged) / 1e6
        while True:
            link.send(ours.train(link.recv()) | {"megabytes": megabytes})


if __name__ == "__main__":
    _one_process(*sys.argv[1:])
