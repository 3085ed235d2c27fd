import csv
import shutil
from itertools import product

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import uniter
from tests.evaluation.test_reports import HOSTILE
from tests.support import ROOT, launch, opened, read_json, read_lines
from uniter.checkpoints.locate import read_checkpoint
from uniter.evaluation import prediction
from uniter.tasks.downstream.label_kinds import OneLabel
from uniter_data import TxtTokLmdb

pytestmark = pytest.mark.slow

PREDICT = ROOT / "scripts/predict.py"
EXAMPLE = ROOT / "examples/word_order_task.py"


def assert_same(lines, others):
    assert [(line["id"], line["label"]) for line in lines] == [
        (o["id"], o["label"]) for o in others
    ]
    for line, other in zip(lines, others):
        assert line["probabilities"] == pytest.approx(other["probabilities"], abs=1e-5)


def test_81_rows_on_any_ranks_at_any_batch_size_from_anywhere(
    horovod, cli, questions, finetuned, tmp_path, monkeypatch
):
    rows = questions.rows("train")[80::-1]
    rows[3][2] = "the on " * 200  # the model has 64 positions
    questions.prepare("eighty_one", [row[:3] for row in rows], header=["id", "image", "text"])
    printed = cli(*questions.predicting(finetuned, "eighty_one", tmp_path / "a"))
    assert "1 texts are cut" in printed and not (tmp_path / "a/metrics.json").exists()
    lines = read_lines(tmp_path / "a/predictions.jsonl")
    assert [line["id"] for line in lines] == [row[0] for row in rows]
    assert np.mean([line["label"] == row[3] for line, row in zip(lines, rows)]) > 0.9

    moved = shutil.copytree(read_checkpoint(finetuned).path, tmp_path / "elsewhere")
    monkeypatch.setattr(prediction, "CHUNK_EXAMPLES", 7)
    cli(*questions.predicting(moved, "eighty_one", tmp_path / "b"), "--batch_size", 1)
    command = questions.predicting(moved, "eighty_one", tmp_path / "c")[1:]
    launch("horovodrun", 2, PREDICT, *command, "--batch_size", 100)
    for folder in "bc":
        assert_same(lines, read_lines(tmp_path / folder / "predictions.jsonl"))

    model = uniter.load(moved, img_db=questions.img_db)
    found = model.predict([row[2] for row in rows], [row[1] for row in rows])
    assert_same(lines, [{"id": row[0], **each} for row, each in zip(rows, found)])
    assert model.predict(rows[0][2], rows[0][1]).label == lines[0]["label"]


def test_metrics_the_report_and_csv(cli, questions, finetuned, browser, tmp_path):
    rows = questions.rows("val")
    rows[0][0], rows[0][2], rows[0][3] = "=1+1", HOSTILE, "<b>new</b>"
    rows[1][3], rows[2][3] = "", next(row[3] for row in rows[3:] if row[3] != rows[2][3])
    questions.prepare("odd", rows)
    flags = ["--format", "csv", "--image_dir", questions.corpus / "pictures"]
    assert "training lacks" in cli(*questions.predicting(finetuned, "odd", tmp_path), *flags)
    lines, metrics = (
        read_lines(tmp_path / "predictions.jsonl"),
        read_json(tmp_path / "metrics.json"),
    )
    hits = [line["label"] == row[3] for line, row in zip(lines, rows, strict=True) if row[3]]
    assert (metrics["labelled"], metrics["accuracy"]) == (39, pytest.approx(np.mean(hits)))
    low, high = metrics["intervals"]["accuracy"]
    assert low < metrics["accuracy"] < high
    conditions = metrics["conditions"]
    assert list(conditions) == ["image", "blind", "shuffled", "majority"]
    assert all(conditions[name]["gain"]["interval"][0] > 0 for name in list(conditions)[1:])
    with (tmp_path / "predictions.csv").open() as file:
        first = next(csv.DictReader(file))
    assert first["id"] == "'=1+1"
    assert float(first[f"probabilities.{first['label']}"]) == max(
        lines[0]["probabilities"].values()
    )

    page = opened(browser, tmp_path / "report.html", 360)
    assert page.locator(".card img").count() == hits.count(False) >= 2
    assert HOSTILE in page.inner_text("body") and "The model uses the image" in page.inner_text(
        "body"
    )
    totals = page.locator(".confusion td:last-child").all_inner_texts()
    assert sum(map(int, totals)) == 39


@given(st.lists(st.tuples(st.integers(0, 1), st.integers(0, 4)), min_size=1, max_size=30))
def test_metrics_agree_with_their_definitions(examples):
    truth, score = np.array(examples).T
    predicted = (score > 2).astype(int)
    outputs = {"truth": truth, "predicted": predicted, "score": score}
    found = OneLabel({"labels": ["no", "yes"]}).metrics(outputs)
    f1 = []
    for label in {*truth, *predicted}:
        right = ((truth == label) & (predicted == label)).sum()
        precision, recall = (right / max(1, (each == label).sum()) for each in (predicted, truth))
        f1.append(2 * precision * recall / (precision + recall) if right else 0)
    assert found["macro_f1"] == pytest.approx(np.mean(f1))
    pairs = [(a > b) + (a == b) / 2 for a, b in product(score[truth == 1], score[truth == 0])]
    assert found.get("auroc") == (pytest.approx(np.mean(pairs)) if pairs else None)


def test_what_cannot_predict_says_why(refused, questions, trained, finetuned, tmp_path):
    assert "uniter finetune" in refused(*questions.predicting(trained, "val", tmp_path))
    command = ["predict", "--checkpoint", finetuned, "--txt_db", questions.folder / "val"]
    assert "Pass --img_db" in refused(*command, "--output_dir", tmp_path)
    assert not list(tmp_path.iterdir())


def test_the_example_plugin_trains_reloads_and_predicts(cli, questions, corpus, tmp_path):
    assert EXAMPLE.read_text() in (ROOT / "docs/tasks.md").read_text()
    run, val_db = tmp_path / "run", corpus / "val_db"
    keys = {"task": "word_order", "plugins": str(EXAMPLE), "num_train_steps": 150}
    cli("finetune", "--config", questions.config(run, corpus / "train_db", val_db, **keys))
    command = questions.predicting(run, val_db, tmp_path / "out")[1:]
    failed = launch("python", 1, PREDICT, *command, check=False)
    assert (
        failed.returncode == 2 and "'word_order'" in failed.stderr and "--plugins" in failed.stderr
    )
    launch("python", 1, PREDICT, *command, "--plugins", EXAMPLE)
    assert read_json(tmp_path / "out/metrics.json")["accuracy"] > 0.9
    assert len(read_lines(tmp_path / "out/predictions.jsonl")) == 80
    model = uniter.load(run, img_db=questions.img_db, plugins=EXAMPLE)
    stored = read_checkpoint(run).weights["task_heads.word_order.weight"]
    assert torch.equal(model.network.task_heads["word_order"].weight.cpu(), stored)
    text = TxtTokLmdb(val_db)["0"]["raw"]
    orders = (np.random.default_rng(seed).permutation(text.split()) for seed in range(9))
    right, *shuffled = model.predict([text, *map(" ".join, orders)], "val_0000")
    assert right.shuffled < 0.5 < np.median([each.shuffled for each in shuffled])
