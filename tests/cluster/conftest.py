import pytest

from tests.conftest import scenes_config
from tests.support import write_json
from uniter.config.files import load_config
from uniter.training.pretrain import pretrain

SHARED = {
    "tasks": ["itm", "mlm", "mrfr", "mrckl"],
    "batches_per_update": 4,
    "train_batch_size": 112,
    "num_train_steps": 120,
    "learning_rate": 5e-4,
    "log_steps": 1,
    "save_steps": 3,
}


@pytest.fixture
def make_shared(make_config):
    return lambda name="run", **overrides: make_config(name, **SHARED | overrides)


@pytest.fixture(scope="session")
def one_rank(corpus, tmp_path_factory):
    """The four objectives with dropout, four batches to an update, unbroken in one process."""
    run = tmp_path_factory.mktemp("one_rank") / "run"
    values = scenes_config(corpus, run, **SHARED | {"save_steps": 60})
    pretrain(load_config(write_json(run.with_suffix(".json"), values)))
    return run
