import json
import signal
import sys
import threading
from collections import Counter

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import uniter
from tests.support import logged
from tests.training.processes import last_step, running, wait_until
from uniter.training.logging import tracker_feed
from uniter.training.logging.trackers import TRACKERS, Tracker

pytestmark = pytest.mark.slow

LOSS = "train/scenes/mlm/loss"


@pytest.fixture(autouse=True)
def only_local(monkeypatch, tmp_path):
    variables = {
        "MLFLOW_TRACKING_URI": f"sqlite:///{tmp_path}/mlflow.db",
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "WANDB_MODE": "offline",
        "WANDB_ERROR_REPORTING": "false",
        "WANDB_CACHE_DIR": str(tmp_path / "cache"),
        "WANDB_CONFIG_DIR": str(tmp_path / "settings"),
    }
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    monkeypatch.chdir(tmp_path)


def losses(run):
    return [(line["step"], pytest.approx(line["loss"])) for line in logged(run)]


@pytest.mark.long
def test_mlflow_has_one_run_and_no_step_twice_after_a_kill(make_config, tmp_path):
    from mlflow import MlflowClient

    client, run = MlflowClient(), tmp_path / "run"
    experiment = client.create_experiment("uniter")
    config = make_config(
        report_to="MLflow", num_train_steps=100_000, log_steps=1, save_steps=100_000
    )

    def history():
        runs = client.search_runs([experiment])
        return client.get_metric_history(runs[0].info.run_id, LOSS) if runs else []

    with running("python", 1, config, "--save_steps", 40) as process:
        wait_until(lambda: len(history()) > 45 and (run / "checkpoints/step_40").exists())
        process.kill()
        process.wait()
    sent = len(history())
    for folder in (run / "checkpoints").glob("step_*"):  # so that steps are surely done again
        if folder.name != "step_40":
            folder.rename(tmp_path / folder.name)
    with running("python", 1, config) as process:
        wait_until(lambda: len(history()) > sent)
        process.terminate()
        assert "Resuming" in process.communicate()[0]
    (tracked,) = client.search_runs([experiment])
    assert sorted((metric.step, metric.value) for metric in history()) == losses(run)
    assert (tracked.info.status, tracked.data.params["learning_rate"]) == ("KILLED", "0.003")
    assert not (run / "tensorboard").exists()


def wandb_records(file):
    """Its files are LevelDB logs: blocks of 32 KB, of chunks with seven bytes before each."""
    from wandb.proto.wandb_internal_pb2 import Record

    content, at, pending = file.read_bytes(), 7, b""
    while (at := at + (left if (left := -at % 32768) < 7 else 0)) + 7 <= len(content):
        size, kind = int.from_bytes(content[at + 4 : at + 6], "little"), content[at + 6]
        pending, at = pending + content[at + 7 : at + 7 + size], at + 7 + size
        if kind in (1, 4):
            yield Record.FromString(pending)
            pending = b""


@pytest.mark.long
def test_wandb_folders_share_an_id_and_hold_each_step_once(make_config, tmp_path):
    run, config = tmp_path / "run", make_config(num_train_steps=100_000, log_steps=1)
    for _ in range(2):
        before = last_step(run)
        with running("python", 1, config, "--report_to", "wandb", "tensorboard") as process:
            wait_until(lambda before=before: last_step(run) > before + 5)
            process.send_signal(signal.SIGTERM)
            assert "Stopped by a signal" in process.communicate()[0]
    files = sorted(run.glob("wandb/offline-run-*/*.wandb"))
    records = [record for file in files for record in wandb_records(file)]
    assert len(files) == 2 and len({r.run.run_id for r in records if r.HasField("run")}) == 1
    rows = [
        {
            item.key or ".".join(item.nested_key): json.loads(item.value_json)
            for item in r.history.item
        }
        for r in records
        if r.HasField("history")
    ]
    assert [(row["_step"], row[LOSS]) for row in rows] == losses(run)


def test_a_tracker_that_is_added_on_resuming_gets_the_whole_run(make_config):
    config = make_config(decay="constant", report_to="none")
    assert not (uniter.pretrain(config).path / "tensorboard").exists()
    run = uniter.pretrain(config, num_train_steps=40, report_to="tensorboard,").path
    events = EventAccumulator(str(run / "tensorboard")).Reload().Scalars(LOSS)
    assert [(event.step, event.value) for event in events] == losses(run)


@pytest.fixture
def flaky(monkeypatch):
    """Stands in TensorBoard's place, and calls `before` at each step."""

    class Flaky(Tracker):
        module, seen = "json", Counter()

        def __init__(self, run, config, id, sent, resumed_at):
            self.id, self.step = id or f"run {len(self.seen)}", sent

        def log(self, step, values):
            Flaky.before(step)
            self.seen[self.id, step] += 1

    Flaky.before = lambda step: None
    monkeypatch.setitem(TRACKERS, "tensorboard", Flaky)
    return Flaky


def test_a_failing_tracker_warns_once_and_catches_up(flaky, make_config, capsys):
    flaky.before = lambda step: step < 15 or 1 / 0
    config = make_config(decay="constant")
    assert uniter.pretrain(config).step == 30
    assert capsys.readouterr().err.count("tensorboard has failed (division by zero)") == 1
    assert [step for _, step in flaky.seen] == [5, 10]
    flaky.before = lambda step: None
    uniter.pretrain(config, num_train_steps=35)
    assert {step for _, step in flaky.seen} == set(range(5, 36, 5))


def test_a_tracker_that_hangs_holds_nothing_up(flaky, make_config, monkeypatch, capsys):
    released = threading.Event()
    flaky.before = lambda step: released.wait()
    monkeypatch.setattr(tracker_feed, "CLOSING_SECONDS", 0.1)
    assert uniter.pretrain(make_config()).step == 30
    assert not flaky.seen and "no answer" in capsys.readouterr().err
    released.set()


def test_going_back_before_a_decay_starts_a_new_tracked_run(flaky, make_config):
    for steps in (30, 40):
        uniter.pretrain(make_config(decay="wsd"), num_train_steps=steps)
    assert sorted(Counter(id_ for id_, _ in flaky.seen).values()) == [6, 8]


def test_mistakes_are_refused_before_anything_is_written(
    refused, make_config, monkeypatch, tmp_path
):
    assert "'wandb'" in refused("pretrain", "--config", make_config(report_to="wanb"))
    monkeypatch.setitem(sys.modules, "wandb", None)
    assert "pip install wandb" in refused("pretrain", "--config", make_config(report_to="wandb"))
    assert not (tmp_path / "run").exists()
