"""Epochs, dry runs and repeats."""

import re
import shutil

import pytest

from tests.finetuning.conftest import finetuned, questions  # noqa: F401
from tests.support import (
    PRETRAIN,
    ROOT,
    final_weights,
    largest_difference,
    launch,
    logged,
    read_json,
    write_captions,
    write_json,
)
from uniter.training import dry_run
from uniter.training.finetune import load_finetuning_config


@pytest.fixture(autouse=True)
def brief_timing(monkeypatch):
    monkeypatch.setattr(dry_run, "_TIMED_SECONDS", 0)


def test_an_epoch_is_all_datasets_and_tasks_together(cli, refused, make_config, corpus, tmp_path):
    config = make_config()
    assert "2 passes" in cli("pretrain", "--config", config, "--num_train_epochs", 2)
    assert [logged(tmp_path / "run")[-1][key] for key in ("epoch", "examples")] == [2, 1200]
    assert "finished already" in cli("pretrain", "--config", config, "--epochs", 2)
    assert "not both" in refused(
        "pretrain", "--config", config, "--epochs=2", "--num_train_steps=9"
    )

    sighted = {"db": str(corpus / "train_db"), "img": str(corpus / "img_db"), "mix_ratio": [3, 1]}
    datasets = [
        sighted | {"tasks": ["mlm", "itm"]},
        {"db": str(corpus / "val_db"), "tasks": "blind_mlm"},
    ]
    mixed = make_config("mixed", train_datasets=datasets, val_datasets=[], batches_per_update=2)
    printed = cli("pretrain", "--config", mixed, "--epochs", 4)
    last = logged(tmp_path / "mixed")[-1]
    assert last["epoch"] == last["examples"] / 1280 == pytest.approx(4, rel=0.05)
    planned = re.findall(r"(\d+) examples, \d+ in an update, ([\d.]+) passes", printed)
    assert sum(int(n) * float(passes) for n, passes in planned) == pytest.approx(4 * 1280, rel=0.02)


def test_an_epoch_leaves_out_what_is_too_long(cli, make_config, tmp_path):
    db = write_captions(
        tmp_path / "db", [([9] * (100 if n % 5 == 0 else 8), "a") for n in range(100)]
    )
    datasets = [{"db": str(db), "tasks": "blind_mlm"}]
    cli(
        "pretrain", "--config", make_config(train_datasets=datasets, val_datasets=[]), "--epochs", 2
    )
    assert logged(tmp_path / "run")[-1]["examples"] == 160


def test_a_dry_run_of_a_branch(cli, refused, make_config, tmp_path):
    config = make_config(decay="wsd", num_train_steps=10)
    cli("pretrain", "--config", config)
    branch = ["pretrain", "--config", config, "--dry_run", "--output_dir", tmp_path / "branch"]
    branch += ["--num_train_steps", 11, "--branch_from", tmp_path / "run/checkpoints/step_8"]
    assert re.search(r"scenes/mlm +3 ", cli(*branch))
    assert "seed was 42" in refused(*branch, "--seed", 1)


def test_check_warns_of_thousands_of_passes(cli, make_config):
    printed = cli("check", "--config", make_config(num_train_steps=200_000))
    assert "600 examples, 32 in an update, 10,526 passes" in printed and "by heart" in printed
    assert "by heart" not in cli("check", "--config", make_config())


def test_a_dry_run_writes_nothing_and_knows_the_disk(cli, make_config, tmp_path):
    keys = {"save_steps": 4, "keep_checkpoints": 1, "keep_every": 8, "val_datasets": []}
    config = make_config(tasks=["mlm", "itm"], **keys)
    printed = cli("pretrain", "--config", config, "--dry_run")
    assert list(tmp_path.iterdir()) == [config]
    cli("pretrain", "--config", config)
    files = {file: file.stat() for file in (tmp_path / "run").rglob("*") if file.is_file()}
    sizes = [status.st_size for file, status in files.items() if file.suffix == ".safetensors"]
    each = sum(
        status.st_size for file, status in files.items() if file.match("step_30/*.safetensors")
    )
    total, one = re.search(r"up to ([\d.]+) MB, for 2 checkpoints of ([\d.]+) kB", printed).groups()
    assert float(one) * 1e3 == pytest.approx(each, rel=0.06)
    assert float(total) * 1e6 == pytest.approx(sum(sizes) + each, rel=0.1)
    assert "holds a run already" in cli("pretrain", "--config", config, "--dry_run")
    assert all(file.stat().st_mtime_ns == status.st_mtime_ns for file, status in files.items())


def test_a_dry_run_meets_the_largest_batch(cli, make_config, monkeypatch):
    sizes, real = [], dry_run.Trainer.train_step

    def counting(trainer, update, batches, stop):
        sizes.append(len(batches[0].row_lens))
        return real(trainer, update, batches, stop)

    monkeypatch.setattr(dry_run.Trainer, "train_step", counting)
    monkeypatch.setattr(dry_run, "_WARM_UPS", 0)
    monkeypatch.setattr(dry_run, "_FEWEST_TIMED", 1)
    for seed in range(3):  # an epoch is a batch of 592 and one of 8
        cli("pretrain", "--config", make_config(train_batch_size=8288, seed=seed), "--dry_run")
    assert sizes[::3] == [592] * 3


@pytest.mark.slow
def test_a_dry_run_of_finetuning_on_two_ranks(questions, horovod, tmp_path):  # noqa: F811
    config = questions.config(tmp_path / "run", train_batch_size=4000, static_shapes=True)
    done = launch("horovodrun", 2, ROOT / "scripts/finetune.py", "--config", config, "--dry_run")
    for line in ("Expected time", "Peak memory", "should fit", "Disk", "validation"):
        assert done.stdout.count(line) == 1
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_a_repeat_gives_the_same_weights_and_says_what_differs(cli, make_config, trained, tmp_path):
    keys = {"tasks": ["mlm", "itm"], "checkpoint": str(trained), "masking": "word"}
    cli("pretrain", "--config", make_config(**keys), "--epochs", 0.5)
    repeat = ["pretrain", "--config", tmp_path / "run/run.json"]
    assert "another --output_dir" in cli(*repeat)
    assert "Nothing differs" in cli(*repeat, "--output_dir", tmp_path / "again")
    assert largest_difference(*(final_weights(tmp_path / run) for run in ("run", "again"))) == 0

    record = read_json(tmp_path / "run/run.json")
    record["environment"]["torch"], record["environment"]["initial weights"] = "1.1.0", "other"
    record["outcome"]["train_datasets"]["scenes/itm"][2] = "other data"
    write_json(tmp_path / "run/run.json", record)
    printed = cli(*repeat, "--output_dir", tmp_path / "other", "--seed", 1)
    for difference in ("torch was 1.1.0", "seed was 42", "training data differs in scenes/itm"):
        assert difference in printed
    assert "initial weights was other" in printed and "transformers" not in printed


def test_a_repeat_notices_one_mended_pair_and_follows_its_flags(cli, make_config, corpus, tmp_path):
    def write(images):
        shutil.rmtree(tmp_path / "db", ignore_errors=True)
        return write_captions(tmp_path / "db", [([9, 10], f"train_{n:04}.npz") for n in images])

    datasets = [{"db": str(write(range(200))), "img": str(corpus / "img_db"), "tasks": "mlm"}]
    cli(
        "pretrain",
        "--config",
        make_config(train_datasets=datasets, val_datasets=[], num_train_steps=2),
    )
    write([0, 0, *range(2, 200)])
    flags = ["--config", tmp_path / "run/run.json", "--output_dir", tmp_path / "again"]
    printed = cli("pretrain", *flags, "--num_train_steps", 20)
    assert "training pairs was" in printed and "warmup_steps was 0, is now 1" in printed


def test_a_flag_outranks_a_tasks_recorded_option():
    keys = {
        "task": "nlvr2",
        "output_dir": "x",
        "model_config": "tiny",
        "options": {"model": "paired"},
    }
    keys |= {"train_txt_db": "a", "train_img_db": "b", "save_steps": None}
    config = load_finetuning_config(keys, {"model": "triplet"})
    assert config.train_datasets[0].options == {"model": "triplet"}
    assert "save_steps" not in config.given.keys


@pytest.mark.slow
def test_a_repeat_of_finetuning(cli, refused, finetuned, tmp_path):  # noqa: F811
    flags = ["--config", finetuned / "run.json", "--output_dir", tmp_path / "again"]
    assert "uniter finetune" in refused("pretrain", *flags)
    assert "Nothing differs" in cli("finetune", *flags)
    assert largest_difference(final_weights(finetuned), final_weights(tmp_path / "again")) == 0
    first, second = (
        read_json(run / "run.json")["config"] for run in (finetuned, tmp_path / "again")
    )
    assert [key for key in first if first[key] != second[key]] == ["output_dir"]


@pytest.mark.slow
def test_two_ranks_profile_and_are_repeated_by_one(cli, make_config, horovod, tmp_path):
    launch("horovodrun", 2, PRETRAIN, "--config", make_config(num_train_steps=8, profile_step=3))
    for rank in (0, 1):
        events = read_json(tmp_path / f"run/profile/step_3_rank_{rank}.trace.json")["traceEvents"]
        names = [event.get("name") for event in events]
        assert [
            names.count(n) for n in ("loading", "forward", "backward", "exchange", "optimizer")
        ] == [3] * 5
    printed = cli(
        "pretrain", "--config", tmp_path / "run/run.json", "--output_dir", tmp_path / "one"
    )
    assert "This differs: ranks was 2, is now 1." in printed
    assert largest_difference(*(final_weights(tmp_path / run) for run in ("run", "one"))) < 1e-5
    assert not (tmp_path / "one/profile").exists()
