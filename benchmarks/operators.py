"""The operators that Python issues in one update of twelve layers, in bf16."""

from contextlib import nullcontext
from unittest.mock import patch

from benchmarks.data import databases, mlm_config
from benchmarks.measure import Setting
from uniter.distributed.base import Engine
from uniter.runtime.graphs import Graphs, Work
from uniter.runtime.operators import OperatorLog
from uniter.training.pretrain import build_trainer
from uniter_data.storage.json_files import write_json

# The count depends on the depth, and not on the width.
_NARROW = {"hidden_size": 64, "num_attention_heads": 1, "intermediate_size": 64}


class _CountedGraphs(Graphs):
    """For a CPU: leaves out of the count what a GPU would replay."""

    captures = True
    log = OperatorLog()

    def capture(self, work: Work) -> Work:
        def replay() -> None:
            before = len(self.log.calls)
            work()
            del self.log.calls[before:]

        return replay


def run(setting: Setting) -> list[str]:
    write_json(model := setting.folder / "narrow.json", _NARROW | {"num_hidden_layers": 12})
    lines = []
    for task in ("mlm", "itm"):
        plain, static = (_count(setting, str(model), task, static) for static in (False, True))
        lines.append(f"{task}: {plain:,} on the plain path; {static} and two graphs when static")
    return lines


def _count(setting: Setting, model: str, task: str, static: bool) -> int:
    txt_db, img_db = databases(setting, images=20)
    dataset = {"db": str(txt_db), "img": str(img_db), "tasks": task}
    values = {"train_batch_size": 512, "n_workers": 0, "precision": "bf16", "num_train_steps": 3}
    config = mlm_config(
        txt_db, img_db, model, train_datasets=dataset, static_shapes=static, **values
    )
    graphs = _CountedGraphs()
    counted = patch("uniter.training.step.graphs_for", lambda device: graphs)
    with nullcontext() if setting.is_gpu else counted:
        trainer = build_trainer(config, Engine(), None)
    for update, batches, _ in trainer.updates():
        graphs.log = OperatorLog()
        with graphs.log if update.step == config.num_train_steps else nullcontext():
            trainer.train_step(update, batches, stop=False)
    return len(graphs.log.calls)
