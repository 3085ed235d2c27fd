import re
import shutil

import pytest
import torch

from tests.finetuning.conftest import backdrop
from tests.support import (
    ROOT,
    final_weights,
    largest_difference,
    launch,
    logged,
    long,
    read_json,
    read_lines,
    write_json,
)
from tests.training.processes import last_step, log_without_timing, running, wait_until
from uniter.checkpoints.folder import checkpoints_of
from uniter.checkpoints.locate import read_checkpoint

pytestmark = pytest.mark.slow

FINETUNE = ROOT / "scripts/finetune.py"
HEAD, LAYER = "task_heads.classify.3.weight", "uniter.encoder.layer.1.output.dense.weight"


def test_it_learns_from_the_image_and_keeps_the_best_and_the_last(finetuned, trained):
    validations = logged(finetuned, "val")
    assert len(validations) == 6 and validations[-1]["accuracy"] > 0.9
    assert logged(finetuned)[-1]["examples"] == pytest.approx(6 * 300, rel=0.02)
    best = max(validations, key=lambda line: line["accuracy"])["step"]
    assert best < validations[-1]["step"]
    kept = [folder.name for folder in checkpoints_of(finetuned)]
    assert kept == [f"step_{best}", f"step_{validations[-1]['step']}"]
    assert read_checkpoint(finetuned).path.name == kept[0]
    assert read_checkpoint(trained).path == checkpoints_of(trained)[-1]


def test_a_blind_run_cannot_know_and_a_test_set_is_predicted(cli, questions, tmp_path):
    test_db = str(questions.folder / "val")
    cli("finetune", "--config", questions.config(tmp_path / "run", test_txt_db=test_db), "--blind")
    metrics = read_json(tmp_path / "run/test/metrics.json")
    assert list(metrics["conditions"]) == ["blind", "majority"] and metrics["accuracy"] < 0.6


def test_freezing_and_the_heads_rate(cli, refused, questions, trained, tmp_path):
    def moved(name, **keys):
        keys |= {"checkpoint": str(trained), "num_train_steps": 1, "warmup_steps": 1}
        cli("finetune", "--config", questions.config(tmp_path / name, weight_decay=0, **keys))
        return final_weights(tmp_path / name)

    still, plain = moved("still", learning_rate=0), moved("plain")
    faster = moved("faster", lr_mul=10)
    torch.testing.assert_close(faster[HEAD] - still[HEAD], 10 * (plain[HEAD] - still[HEAD]))
    assert torch.equal(faster[LAYER], plain[LAYER])
    frozen = moved("frozen", freeze=["embeddings", "layer.0"])
    changed = {name for name in still if not torch.equal(frozen[name], still[name])}
    assert {HEAD, LAYER} < changed
    assert not [name for name in changed if ".embeddings." in name or "layer.0" in name]
    command = ["finetune", "--config", questions.config(tmp_path / "no"), "--freeze"]
    assert "no parameter matches 'layer.9'" in refused(*command, "layer.9")
    assert "nothing to train" in refused(*command, "*")


def test_class_weights_shift_the_answers(cli, refused, questions, tmp_path):
    for split in ("train", "val"):
        rows = [[*row[:2], "the", "ab"[n % 5 == 0]] for n, row in enumerate(questions.rows(split))]
        questions.prepare(f"skewed_{split}", rows)
    for name, weights, share in (("a", None, 0.2), ("b", "balanced", 0.5), ("c", {"b": 16}, 0.8)):
        run = tmp_path / name
        keys = {"class_weights": weights, "blind": True, "num_train_steps": 60, "dropout": 0}
        cli("finetune", "--config", questions.config(run, "skewed_train", None, **keys))
        cli(*questions.predicting(run, "skewed_val", tmp_path / "out"))
        found = read_lines(tmp_path / "out/predictions.jsonl")[0]["probabilities"]["b"]
        assert found == pytest.approx(share, abs=0.06)
    config = questions.config(tmp_path / "d", "skewed_train", None, class_weights={"c": 2})
    assert "'c', which is no label" in refused("finetune", "--config", config)


@pytest.mark.parametrize(
    ("flag", "label", "metric"),
    [
        ("--multi_label", lambda words: backdrop(words) + "|wet" * ("water" in words), "macro_f1"),
        ("--regression", lambda words: 1e6 + 1000 * ("red" in words), "rmse"),
    ],
)
def test_several_labels_and_numbers(cli, questions, trained, tmp_path, flag, label, metric):
    for split in ("train", "val"):
        questions.prepare(f"{metric}_{split}", questions.rows(split, label), flag)
    keys = {"checkpoint": str(trained), "num_train_epochs": 25, "valid_steps": 50}
    config = questions.config(tmp_path / "run", f"{metric}_train", f"{metric}_val", **keys)
    cli("finetune", "--config", config, "--static_shapes")
    cli(*questions.predicting(tmp_path / "run", f"{metric}_val", tmp_path / "out"))
    metrics = read_json(tmp_path / "out/metrics.json")
    first = read_lines(tmp_path / "out/predictions.jsonl")[0]["label"]
    if metric == "rmse":
        assert metrics["rmse"] < 0.5 * metrics["conditions"]["mean"]["rmse"]
        assert first == pytest.approx(1e6 + 500, abs=800)
    else:
        assert metrics["macro_f1"] > 0.9 and isinstance(first, list)
    best = (min if metric == "rmse" else max)(v[metric] for v in logged(tmp_path / "run", "val"))
    assert metrics[metric] == pytest.approx(best, rel=1e-4)
    assert metrics["conditions"]["shuffled"]["gain"]["interval"][0] > 0


@pytest.mark.parametrize("optim", [long("adamw"), "muon"])
def test_ranks_static_shapes_and_mixed_precision(horovod, cli, questions, tmp_path, optim):
    keys = {"dropout": 0, "batches_per_update": 2, "lr_mul": 3, "freeze": "embeddings"}
    keys["optim"] = optim
    cli("finetune", "--config", questions.config(tmp_path / "one", **keys))
    two = questions.config(tmp_path / "two", static_shapes=True, **keys)
    printed = launch("horovodrun", 2, FINETUNE, "--config", two).stdout
    assert "Static shapes" in printed and "encoder alone" not in printed
    assert largest_difference(*(final_weights(tmp_path / run) for run in ("one", "two"))) < 1e-4
    cli("finetune", "--config", questions.config(tmp_path / "half", precision="bf16", **keys))
    losses = [logged(tmp_path / run, "val")[-1]["loss"] for run in ("one", "half")]
    assert losses[0] != losses[1] == pytest.approx(losses[0], rel=0.05)


@pytest.mark.long
def test_a_killed_run_stops_early_where_an_unbroken_one_does(cli, questions, trained, tmp_path):
    keys = {"checkpoint": str(trained), "num_train_steps": 900, "warmup_steps": 5}
    keys |= {"valid_steps": 10, "save_steps": 7, "early_stopping": 12, "log_steps": 1}
    whole, killed = tmp_path / "whole", tmp_path / "killed"
    assert "Stopped early" in cli("finetune", "--config", questions.config(whole, **keys))
    best, last = (int(path.name[5:]) for path in checkpoints_of(whole))
    assert last == best + 120
    config = questions.config(killed, **keys)
    for step in (best + 25, best + 70):
        with running("python", 1, config, script=FINETUNE) as process:
            wait_until(lambda: last_step(killed) >= step)  # noqa: B023
        process.wait()
    assert last_step(killed) < last
    assert "Resuming" in cli("finetune", "--config", config)
    assert largest_difference(final_weights(whole), final_weights(killed)) == 0
    assert log_without_timing(whole) == log_without_timing(killed)
    assert read_checkpoint(killed).path.name == f"step_{best}"
    assert "Training" not in cli("finetune", "--config", config)


def test_mistakes_are_named_before_any_training(refused, questions, tmp_path):
    def message(**keys):
        return refused("finetune", "--config", questions.config(tmp_path / "run", **keys))

    rows = questions.rows("val")
    questions.prepare("new_label", [*rows[1:], [*rows[0][:3], "Lava"]])
    assert "labels that training lacks: 'Lava'" in message(val="new_label")
    questions.prepare("bare", [row[:3] for row in rows], header=["id", "image", "text"])
    assert "only for predicting" in message(train="bare")
    assert "prepare-task classify" in message(train=questions.corpus / "train_db")
    assert "--blind" in message(train_img_db=[])
    assert "needs validation data" in message(val=None, early_stopping=2)
    assert "not both" in message(num_train_epochs=1, num_train_steps=1)
    assert "Did you mean 'classify'" in message(task="clasify")
    assert not (tmp_path / "run").exists()


def test_other_labels_get_a_new_head_but_do_not_resume(
    cli, refused, questions, finetuned, tmp_path
):
    rows = questions.rows("train")
    questions.prepare("changing", [[*row[:3], "ab"[n % 2]] for n, row in enumerate(rows)])
    start = shutil.copytree(read_checkpoint(finetuned).path, tmp_path / "start")
    keys = {"checkpoint": str(start), "num_train_epochs": 1}
    config = questions.config(tmp_path / "run", "changing", None, **keys)
    assert re.search("so new: .*task_heads.classify", cli("finetune", "--config", config))
    shutil.rmtree(start)
    assert "Resuming" in cli("finetune", "--config", config, "--epochs", 2)
    questions.prepare("changing", [[*row[:3], "ba"[n % 2]] for n, row in enumerate(rows)])
    assert "train_datasets differs" in refused("finetune", "--config", config, "--epochs", 3)


def test_uniters_spelling_of_the_keys(cli, questions, tmp_path):
    config = read_json(questions.config(tmp_path / "run", num_train_steps=2, mask_dir=None, rank=0))
    config["train_txt_dbs"] = [config.pop("train_txt_db")] * 2
    config["train_img_dbs"] = [config.pop("train_img_db")] * 2
    printed = cli("finetune", "--config", write_json(tmp_path / "run.json", config))
    assert "data/classify: 600 examples" in printed
