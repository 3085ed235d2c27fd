import importlib.util
import os
import shutil
import signal
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

from tests.gpu import simulated
from tests.support import DEVICE, ROOT, write_json
from uniter.cli.main import main
from uniter.demo.corpus import write_corpus
from uniter.training.trainer import Trainer
from uniter_data import Vocabulary
from uniter_model.kernels.choice import triton_unsupported_reason

settings.register_profile(
    "quick",
    max_examples=40,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("quick")

# Tests run two at a time, and the number of threads decides the last bits of a sum.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)
if not torch.cuda.is_available():  # Triton reads this when it is imported
    os.environ["TRITON_INTERPRET"] = "1"
# NVIDIA's images allow TF32, which the plain forms that tests compare with must not use.
torch.backends.cuda.matmul.allow_tf32 = False
# Under nohup these are ignored, and the processes that tests hang up on would inherit that.
for number in (signal.SIGHUP, signal.SIGINT):
    if signal.getsignal(number) == signal.SIG_IGN:
        signal.signal(number, lambda *_: None)
OWN_PYTHONPATH = os.environ.get("PYTHONPATH", "")


@pytest.fixture(scope="session", autouse=True)
def processes_without_triton():
    """A CPU's users have none, and it costs each process that a test starts a second."""
    if not torch.cuda.is_available() or simulated.is_wanted():
        folders = [str(ROOT / "tests" / "without_triton"), OWN_PYTHONPATH]
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, folders))


def skip_or_fail(reason):
    if os.environ.get("CI"):
        pytest.fail(f"{reason}, which CI requires")
    pytest.skip(reason)


@pytest.fixture(scope="session")
def shared():
    folder = Path(os.environ.get("UNITER_TEST_DATA", ROOT.parent / "shared"))
    if not (folder / "reference").is_dir():
        skip_or_fail(f"the reference data is not in {folder}")
    return folder


@pytest.fixture(scope="session")
def reference(shared):
    return shared / "reference"


@pytest.fixture(scope="session")
def flickr(shared):
    return shared / "data" / "uniter_flickr30k"


@pytest.fixture(scope="session")
def horovod():
    if importlib.util.find_spec("horovod") is None:
        skip_or_fail("Horovod is not installed: scripts/install_horovod.sh needs a C++ compiler")


@pytest.fixture
def triton(monkeypatch):
    """Also for the processes that the test starts."""
    if importlib.util.find_spec("triton") is None:
        skip_or_fail("Triton is not installed: `make triton` installs it")
    monkeypatch.setenv("PYTHONPATH", OWN_PYTHONPATH)


@pytest.fixture
def triton_kernels(triton, monkeypatch):
    """On the GPU, or else in Triton's interpreter."""
    if reason := triton_unsupported_reason(DEVICE):
        pytest.skip(reason)
    monkeypatch.setenv("UNITER_KERNELS", "triton")


@pytest.fixture
def browser():
    from playwright.sync_api import sync_playwright  # which a GPU node's tests do without

    path = (
        shutil.which("chromium")
        or shutil.which("chromium-browser")
        or shutil.which("google-chrome")
    )
    if path is None:
        skip_or_fail("Chromium is not installed")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


@pytest.fixture(scope="session")
def bert_vocabulary():
    return Vocabulary.load("bert-base-cased")


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    """The demo's databases, smaller: 300 training and 40 validation scenes."""
    folder = tmp_path_factory.mktemp("corpus")
    write_corpus(folder, train_scenes=300, val_scenes=40)
    write_json(
        folder / "micro.json",
        {
            "vocab_size": 200,
            "hidden_size": 32,
            "num_hidden_layers": 2,
            "num_attention_heads": 2,
            "intermediate_size": 64,
            "max_position_embeddings": 64,
        },
    )
    return folder


def scenes_config(corpus, output_dir, tasks=("mlm",), **overrides):
    dataset = {"name": "scenes", "img": [str(corpus / "img_db")], "tasks": list(tasks)}
    return {
        "output_dir": str(output_dir),
        "model_config": str(corpus / "micro.json"),
        "train_datasets": [{**dataset, "db": [str(corpus / "train_db")]}],
        "val_datasets": [{**dataset, "db": [str(corpus / "val_db")]}],
        "train_batch_size": 448,
        "num_train_steps": 30,
        "log_steps": 5,
        "learning_rate": 3e-3,
        "n_workers": 0,
        **overrides,
    }


@pytest.fixture
def make_config(corpus, tmp_path):
    """Writes NAME.json for a run in the folder NAME."""

    def make(name="run", **overrides):
        values = scenes_config(corpus, tmp_path / name, **overrides)
        return write_json(tmp_path / f"{name}.json", values)

    return make


@pytest.fixture(scope="session")
def trained(corpus, tmp_path_factory):
    """A run folder whose model has learnt to read the scenes."""
    run = tmp_path_factory.mktemp("trained") / "run"
    values = scenes_config(
        corpus, run, num_train_steps=500, log_steps=50, learning_rate=6e-3, mlm_prob=0.3, dropout=0
    )
    assert main(["pretrain", "--config", str(write_json(run.with_suffix(".json"), values))]) == 0
    return run


@pytest.fixture(scope="session")
def versatile(trained, corpus, tmp_path_factory):
    """`trained`, after a few updates that also train its pooler and teach it to generate."""
    run = tmp_path_factory.mktemp("versatile") / "run"
    keys = {"checkpoint": str(trained), "val_datasets": [], "num_train_steps": 8}
    values = scenes_config(corpus, run, ["itm", "caption"], learning_rate=1e-4, **keys)
    assert main(["pretrain", "--config", str(write_json(run.with_suffix(".json"), values))]) == 0
    return run


@pytest.fixture
def signal_at(monkeypatch):
    """Sends this process a real signal just before one update."""

    def arrange(step, number=signal.SIGTERM):
        real, pending = Trainer.train_step, [step - 1]

        def train_step(trainer, update, batches, stop):
            if update.step in pending:
                pending.clear()
                os.kill(os.getpid(), number)
            return real(trainer, update, batches, stop)

        monkeypatch.setattr(Trainer, "train_step", train_step)

    return arrange


@pytest.fixture
def cli(capsys):
    """Runs a command that must succeed, and returns what it printed."""

    def run(*args):
        status = main(list(map(str, args)))
        captured = capsys.readouterr()
        assert status == 0, captured.err
        return captured.out + captured.err

    return run


@pytest.fixture
def refused(capsys):
    """Runs a command that must end in one message, and returns that message."""

    def run(*args, status=2):
        capsys.readouterr()
        try:
            found = main(list(map(str, args)))
        except SystemExit as exit_:
            found = exit_.code
        lines = [line for line in capsys.readouterr().err.splitlines() if "warning:" not in line]
        assert found == status, lines
        assert len(lines) == 1 and lines[0].startswith("error: "), lines
        return lines[0]

    return run
