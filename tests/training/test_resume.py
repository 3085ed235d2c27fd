import errno
import multiprocessing
import os
import random
import re
import resource
import signal
import subprocess
import sys
import time

import lmdb
import numpy as np
import psutil
import pytest

from tests.support import (
    PRETRAIN,
    final_weights,
    largest_difference,
    launch,
    logged,
    long,
    read_json,
    truncate,
    writable_copy,
    write_json,
)
from tests.training.processes import all_gone, last_step, log_without_timing, running, wait_until
from uniter.checkpoints import folder as folder_module
from uniter.checkpoints.folder import checkpoints_of
from uniter.cli.main import main
from uniter.runtime.limits import evenly_spaced
from uniter_data import DetectFeatLmdb
from uniter_data.storage.array_records import encode_msgpack

pytestmark = pytest.mark.slow


def assert_same_run(run, expected):
    assert largest_difference(final_weights(run), final_weights(expected)) == 0
    assert log_without_timing(run) == log_without_timing(expected)


def steps_of(run):
    return [int(folder.name[5:]) for folder in checkpoints_of(run)]


def train_in_child(config):
    multiprocessing.set_start_method("fork", force=True)
    sys.exit(main(["pretrain", "--config", str(config)]))


def test_twenty_kills_change_nothing(cli, make_mixed, tmp_path):
    options = {"num_train_steps": 150, "save_steps": 3, "log_steps": 1, "valid_steps": 20}
    cli("pretrain", "--config", make_mixed("whole", **options))
    config, run = make_mixed(n_workers=2, **options), tmp_path / "run"
    # Each life is forked from a process that has done nothing but import, which takes longest.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__, "torch._dynamo", "torch.utils.tensorboard"])
    generator, during_saves = random.Random(0), 0
    for kill in range(20):
        reached = last_step(run)
        child = context.Process(target=train_in_child, args=(config,))
        child.start()
        wait_until(lambda: last_step(run) > reached)  # noqa: B023
        family = psutil.Process(child.pid).children()
        if kill % 3 == 0:
            wait_until(lambda: any(run.glob("checkpoints/.step_*.partial")))
        else:
            time.sleep(generator.random() * 0.1)
        child.kill()
        child.join()
        assert child.exitcode == -signal.SIGKILL and family
        during_saves += any(run.glob("checkpoints/.step_*.partial"))
        wait_until(lambda: all_gone(family))  # noqa: B023
    assert during_saves >= 2
    assert "Resuming" in cli("pretrain", "--config", config)
    assert_same_run(run, tmp_path / "whole")
    assert not list(run.glob("checkpoints/.*"))


@pytest.mark.parametrize("number", [signal.SIGTERM, long(signal.SIGUSR1), signal.SIGINT])
def test_a_signal_saves_at_the_next_update(cli, make_mixed, unbroken, signal_at, tmp_path, number):
    signal_at(7, number)
    assert "Stopped by a signal" in cli("pretrain", "--config", make_mixed())
    assert steps_of(tmp_path / "run") == [5, 7]
    cli("pretrain", "--config", make_mixed(), "--n_workers", 1)
    assert_same_run(tmp_path / "run", unbroken)


@pytest.mark.parametrize("options", [{"precision": "fp16"}, {"optim": "adamax"}])
def test_loss_scale_and_other_optimizers_resume(cli, make_mixed, signal_at, tmp_path, options):
    cli("pretrain", "--config", make_mixed("whole", num_train_steps=12, **options))
    signal_at(7)
    for _ in range(2):
        cli("pretrain", "--config", make_mixed(num_train_steps=12, **options))
    assert_same_run(tmp_path / "run", tmp_path / "whole")
    states = [
        read_json(tmp_path / name / "checkpoints/step_12/state.json") for name in ("run", "whole")
    ]
    assert states[0] == states[1]


def test_a_finished_run_says_so_and_refuses_changes(
    cli, refused, make_mixed, unbroken, corpus, tmp_path
):
    run = writable_copy(unbroken, tmp_path / "run")
    config = make_mixed()
    assert "finished already" in cli("pretrain", "--config", config, "--log_steps", 1)
    message = refused(
        "pretrain", "--config", config, "--seed", 1, "--learning_rate", 1, "--num_train_steps", 20
    )
    assert (
        "seed was 42, is now 1" in message
        and "learning_rate" in message
        and "num_train_steps" in message
    )
    assert "ranks × gradient" in refused(
        "pretrain", "--config", config, "--gradient_accumulation_steps", 1
    )
    assert "precision" in refused("pretrain", "--config", config, "--precision", "bf16")
    values = read_json(config)
    values["train_datasets"][0]["db"] = [str(corpus / "val_db")]
    assert "train_datasets differs" in refused("pretrain", "--config", write_json(config, values))
    assert_same_run(run, unbroken)

    values["train_datasets"][0]["db"] = [
        str(writable_copy(corpus / "train_db", tmp_path / "moved"))
    ]
    printed = cli("pretrain", "--config", write_json(config, values), "--num_train_steps", 60)
    assert "goes from 30 to 60. The warm-up stays at 2" in printed and steps_of(run)[-1] == 60


def test_a_live_run_keeps_its_folder_and_outlives_a_signal_to_its_workers(
    refused, make_config, tmp_path
):
    config = make_config(num_train_steps=100_000, n_workers=1)
    with running("python", 1, config) as process:
        wait_until(lambda: last_step(tmp_path / "run"))
        assert "Another live run" in refused("pretrain", "--config", config)
        for member in [*process.children(), process]:
            member.terminate()
        assert "Stopped by a signal" in process.communicate(timeout=30)[0]
        assert process.returncode == 0


def test_the_last_few_and_the_best_are_kept(cli, make_config, tmp_path):
    config = make_config(
        valid_steps=2, keep_checkpoints=2, num_train_steps=16, warmup_steps=16, learning_rate=1
    )
    cli("pretrain", "--config", config)
    best = min(logged(tmp_path / "run", "val"), key=lambda line: line["loss"])["step"]
    assert best < 14 and steps_of(tmp_path / "run") == [best, 14, 16]


@pytest.mark.parametrize("file", ["model.safetensors", "optimizer.safetensors", "state.json"])
def test_a_truncated_checkpoint_gives_way_to_the_one_before(
    cli, make_mixed, unbroken, tmp_path, file
):
    run = writable_copy(unbroken, tmp_path / "run")
    truncate(run / "checkpoints/step_30" / file)
    with (run / "metrics.jsonl").open("a") as log:
        log.write('{"step": 3')
    printed = cli("pretrain", "--config", make_mixed())
    assert "step_30 is damaged" in printed and file in printed and "step_25" in printed
    assert_same_run(run, unbroken)


@pytest.mark.parametrize(
    "file",
    ["model.safetensors", "optimizer.safetensors", "state.json", "config.json", "SHA256SUMS"],
)
def test_a_flipped_bit_and_a_power_cut_change_nothing(cli, make_mixed, unbroken, tmp_path, file):
    run = writable_copy(unbroken, tmp_path / "run")
    flip_a_bit(run / "checkpoints/step_30" / file)
    with (run / "metrics.jsonl").open("a") as log:
        log.write('{"step": 3' + "\0" * 5000 + '0}\n{"st' + "\0" * 99)
    printed = cli("pretrain", "--config", make_mixed())
    assert "step_30 is damaged" in printed and "step_25" in printed
    assert (run / "checkpoints/step_30.damaged").is_dir()
    assert_same_run(run, unbroken)


def flip_a_bit(file):
    """In its last digit, which leaves every one of these formats readable."""
    content = bytearray(file.read_bytes())
    content[max(map(content.rfind, b"0123456789"))] ^= 1
    file.write_bytes(content)


def test_altered_weights_are_not_evaluated(refused, trained, corpus, tmp_path):
    folder = writable_copy(trained / "checkpoints/step_500", tmp_path / "moved")
    subprocess.run(["sha256sum", "--check", "SHA256SUMS"], cwd=folder, check=True)
    flip_a_bit(folder / "model.safetensors")
    data = ["--txt_db", corpus / "val_db", "--output_dir", tmp_path / "out"]
    for checkpoint in (folder, folder / "model.safetensors"):
        assert "checksum" in refused("eval-mlm", "--checkpoint", checkpoint, *data)


def test_training_goes_on_during_a_save_and_does_not_alter_it(
    cli, make_mixed, unbroken, monkeypatch, tmp_path
):
    run, real_save_file = tmp_path / "run", folder_module.save_file

    def late_save_file(tensors, path, *metadata):
        if "step_20" in str(path):
            wait_until(lambda: last_step(run) >= 24)
        real_save_file(tensors, path, *metadata)

    monkeypatch.setattr(folder_module, "save_file", late_save_file)
    cli("pretrain", "--config", make_mixed())
    sums = [(each / "checkpoints/step_20/SHA256SUMS").read_text() for each in (run, unbroken)]
    assert sums[0] == sums[1]


def test_a_failed_write_stops_the_run_at_once(refused, make_config, monkeypatch, tmp_path):
    def full_disk(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(folder_module, "save_file", full_disk)
    config = make_config(num_train_steps=200, save_steps=100, log_steps=1)
    assert "step_100 could not be saved" in refused("pretrain", "--config", config, status=1)
    assert last_step(tmp_path / "run") < 150 and not os.listdir(tmp_path / "run/checkpoints")


def test_a_failed_save_keeps_the_checkpoint_before(
    cli, refused, make_mixed, unbroken, signal_at, tmp_path
):
    signal_at(7)
    cli("pretrain", "--config", make_mixed())
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, limits[1]))  # writes fail as on a full disk
    try:
        message = refused("pretrain", "--config", make_mixed(), status=1)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "step_10 could not be saved" in message
    assert sorted(os.listdir(tmp_path / "run/checkpoints")) == ["step_5", "step_7"]
    cli("pretrain", "--config", make_mixed())
    assert_same_run(tmp_path / "run", unbroken)


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("fault", ["nan", "damage"])
def test_bad_data_met_in_mid_run_stops_all_ranks(
    make_config, corpus, tmp_path, refused, ranks, fault
):
    images = writable_copy(corpus / "img_db", tmp_path / "img")
    read_at_start = {index // 2 for most in (64, 256) for index in evenly_spaced(600, most)}
    image = min(set(range(300)) - read_at_start)
    key = f"train_{image:04}.npz"
    arrays = DetectFeatLmdb(corpus / "img_db").get_dump(key)
    record = encode_msgpack({n: (a * np.nan).astype("f2") for n, a in arrays.items()})
    with lmdb.open(str(images / "feat_th0.2_max100_min10")) as env, env.begin(write=True) as txn:
        txn.put(key.encode(), record if fault == "nan" else b"junk")
    values = read_json(make_config(save_steps=1, gradient_accumulation_steps=2 // ranks))
    values["train_datasets"][0]["img"] = [str(images)]
    config = write_json(tmp_path / "run.json", values)
    if ranks == 1:
        message = refused("pretrain", "--config", config, status=1 if fault == "nan" else 2)
    else:
        stderr = launch("torchrun", 2, PRETRAIN, "--config", config, check=False).stderr
        (message,) = [line for line in stderr.splitlines() if line.startswith("error:")]
    if fault == "nan":
        assert f"step {steps_of(tmp_path / 'run')[-1] + 1}, task scenes/mlm" in message
        assert re.search(f"non-finite features: caption '({2 * image}|{2 * image + 1})'", message)
    else:
        assert f"image '{key}' is damaged" in message
    assert all(weight.isfinite().all() for weight in final_weights(tmp_path / "run").values())
