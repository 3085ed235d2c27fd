import pytest

from tests.conftest import scenes_config
from tests.support import write_json
from uniter.config.files import load_config
from uniter.training.pretrain import pretrain

MIXED = {
    "tasks": ["itm", "mlm", "mrfr", "mrc", "mrckl", "blind_mlm"],
    "gradient_accumulation_steps": 2,
    "learning_rate": 1e-3,
    "log_steps": 4,
    "valid_steps": 15,
    "save_steps": 5,
}


@pytest.fixture
def make_mixed(make_config):
    return lambda name="run", **overrides: make_config(name, **MIXED | overrides)


@pytest.fixture(scope="session")
def unbroken(corpus, tmp_path_factory):
    """30 updates of all tasks with dropout, as one process with two accumulation steps."""
    run = tmp_path_factory.mktemp("unbroken") / "run"
    pretrain(load_config(write_json(run.with_suffix(".json"), scenes_config(corpus, run, **MIXED))))
    return run
