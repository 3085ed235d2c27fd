"""Each label's figures, tuned thresholds, and the blind control."""

import csv
import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import f1_score, precision_recall_fscore_support

import uniter
from tests.finetuning.album import VAL, write_table
from tests.support import final_weights, largest_difference, opened, read_json, read_lines
from uniter.evaluation.thresholds import best_threshold


def marks(rows, labels):
    return np.array([[label in row for label in labels] for row in rows])


@pytest.mark.parametrize("kind", ["one", "several"])
def test_each_labels_figures_are_scikit_learns(cli, album, kind, tmp_path):
    rows = album.rows(kind)
    for row, label in zip(rows, ["blue", "red", "red", "red"]):  # so that some are wrong
        row[-1] = label
    printed = cli(*album.from_table(kind, tmp_path / "o", write_table(tmp_path / "t.csv", rows)))
    found = read_json(tmp_path / "o/metrics.json")["per_label"]
    said = [np.ravel(line["label"]) for line in read_lines(tmp_path / "o/predictions.jsonl")]
    truth, predicted = marks([row[-1].split(";") for row in rows], found), marks(said, found)
    expected = precision_recall_fscore_support(truth, predicted, zero_division=0)
    for name, values in zip(("precision", "recall", "f1", "support"), expected):
        assert [each[name] for each in found.values()] == pytest.approx(values)
    assert [each["predicted"] for each in found.values()] == predicted.sum(0).tolist()
    with (tmp_path / "o/per_label.csv").open() as file:
        assert next(csv.DictReader(file))["label"] == "red"
    assert "precision" in printed


def test_a_label_that_training_lacked_has_its_support(cli, browser, album, tmp_path):
    rows = [*album.rows("one"), ["x", "36.jpg", "a circle", "", "<b>pink</b>"]]
    command = album.from_table("one", tmp_path / "o", write_table(tmp_path / "t.csv", rows))
    cli(*command, "--blind_checkpoint", album.model("blind"))
    found = read_json(tmp_path / "o/metrics.json")["per_label"]
    assert sum(each["support"] for each in found.values()) == len(rows)
    text = opened(browser, tmp_path / "o/report.html", 360).inner_text("body")
    assert "Each label" in text and "<b>pink</b>" in text and "than the control" in text


@given(st.lists(st.tuples(st.floats(0, 1, width=16), st.booleans()), min_size=1, max_size=12))
def test_no_threshold_beats_the_tuned_one(rows):
    probabilities, truth = np.float32([p for p, _ in rows]), np.array([t for _, t in rows])

    def f1(threshold):
        return f1_score(truth, probabilities > threshold, zero_division=0)

    best = best_threshold(probabilities, truth)
    assert f1(best) == pytest.approx(max(map(f1, [0, *probabilities])))
    assert best == 0.5 or f1(best) > f1(0.5)


def test_thresholds_are_tuned_and_travel_with_the_checkpoint(cli, refused, album, tmp_path):
    plain = album.model("several")
    run = shutil.copytree(plain, tmp_path / "run")
    test = ["--test_txt_db", album.folder / "several_val"]
    printed = cli(*album.finetuning("several", run), "--tune_thresholds", *test)
    assert "flatter" in printed and largest_difference(*map(final_weights, (run, plain))) == 0
    cli(*album.from_databases("several", tmp_path / "plain"))
    before, after = (read_json(f / "metrics.json") for f in (tmp_path / "plain", run / "test"))
    assert after["macro_f1"] > before["macro_f1"]
    thresholds = {label: each["threshold"] for label, each in after["per_label"].items()}
    lines = read_lines(run / "test/predictions.jsonl")
    for line in lines:
        assert line["label"] == [n for n, p in line["probabilities"].items() if p > thresholds[n]]

    moved = shutil.copytree(run / "checkpoints/step_12", tmp_path / "moved")
    cli("export", "--format=transformers", "--checkpoint", moved, "--output_dir", tmp_path / "hf")
    assert read_json(tmp_path / "hf/config.json")["thresholds"] == list(thresholds.values())
    texts, photos = [r[2] for r in album.rows("several")], [album.photos / f"{n}.jpg" for n in VAL]
    for checkpoint in (moved, tmp_path / "hf"):
        found = uniter.load(checkpoint).predict(texts, photos)
        assert [each.label for each in found] == [line["label"] for line in lines]

    cli(*album.finetuning("several", tmp_path / "next"), "--checkpoint", moved)
    assert (
        "thresholds"
        not in uniter.load(tmp_path / "next").runner.restored.description.tasks["classify"]
    )
    cli(*album.finetuning("several", tmp_path / "blind"), "--blind")
    command = album.from_databases("several", tmp_path / "o", run)
    assert "--tune_thresholds" in refused(*command, "--blind_checkpoint", tmp_path / "blind")


def test_thresholds_are_refused_before_training(refused, album, tmp_path):
    album.model("one")
    assert "--multi_label" in refused(*album.finetuning("one", tmp_path / "r"), "--tune_thresholds")
    assert not (tmp_path / "r").exists()


@pytest.mark.parametrize("kind", ["one", "prompt"])
def test_the_control_is_scored_as_it_is_alone(cli, album, kind, tmp_path):
    control = album.model("blind")
    cli(*album.from_databases("blind", tmp_path / "alone"))
    cli(*album.from_table(kind, tmp_path / "both"), "--blind_checkpoint", control)
    alone, both = (read_json(tmp_path / name / "metrics.json") for name in ("alone", "both"))
    found = both["conditions"]["control"]
    assert (found["accuracy"], found["macro_f1"]) == (alone["accuracy"], alone["macro_f1"])
    low, high = found["gain"]["interval"]
    assert low <= found["gain"]["value"] == both["accuracy"] - alone["accuracy"] <= high
    assert "control/accuracy" in cli("compare", tmp_path / "both", "--output_dir", tmp_path / "c")


def test_what_is_no_control(refused, album, tmp_path):
    def why(kind, control):
        return refused(*album.from_databases(kind, tmp_path), "--blind_checkpoint", control)

    one, blind, _ = map(album.model, ("one", "blind", "several"))
    assert "trained with images" in why("one", one)
    assert "blind itself" in why("blind", blind)
    assert "differ in their kind" in why("several", blind)
