"""Rows with no text, no image or several, and metrics over many labels."""

import numpy as np
import pytest
from sklearn.metrics import accuracy_score, f1_score

import uniter
from tests.finetuning.conftest import backdrop
from tests.support import PRETRAIN, final_weights, largest_difference, launch, read_json, read_lines
from uniter.evaluation import task_metrics
from uniter.tasks.downstream.classify import ClassifyTask
from uniter_data.datasets.downstream.labelled import ONE_LABEL, SEVERAL_LABELS

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def mixed(questions):
    """The label is the first image's backdrop, which only the order of the images tells."""
    for split in ("train", "val"):
        scenes, rows = list(questions.scenes(split).items()), []
        for number, (image, words) in enumerate(scenes):
            for turn in range(1, 5):
                other = scenes[(number + turn) % len(scenes)][0]
                images = {0: "", 1: image}.get((number + turn) % 10, f"{image}.jpg;{other}.jpg")
                text = "" if images and turn % 2 else f"on {split} {number}"
                rows.append(
                    [f"{number}-{turn}", images, text, backdrop(words) if images else "none"]
                )
        questions.prepare(f"mixed_{split}", rows, "--allow_unknown_tokens")
    return {"train": "mixed_train", "val": "mixed_val", "allow_validation_overlap": True}


def test_every_row_is_learnt_and_predicted(cli, questions, trained, mixed, tmp_path):
    run = tmp_path / "run"
    config = questions.config(run, checkpoint=str(trained), num_train_epochs=5, dropout=0, **mixed)
    assert "The splits" not in cli("check", "--config", config)
    cli("finetune", "--config", config)
    cli(*questions.predicting(run, "mixed_val", tmp_path / "out"))
    lines = read_lines(tmp_path / "out/predictions.jsonl")
    assert len(lines) == 160 and read_json(tmp_path / "out/metrics.json")["accuracy"] > 0.9
    first, _, third = list(questions.scenes("val"))[:3]
    model = uniter.load(run, img_db=questions.img_db)
    predictions = model.predict(["on val 0", "on val 0"], [[first, third], None])
    assert predictions[0].probabilities == pytest.approx(lines[1]["probabilities"], abs=1e-4)
    assert model.predict("", first).probabilities == pytest.approx(
        lines[0]["probabilities"], abs=1e-4
    )
    assert predictions[1].label == "none"


def test_ranks_and_static_shapes_take_batches_without_any_image(cli, questions, mixed, tmp_path):
    keys = {"num_train_steps": 12, "dropout": 0, "batches_per_update": 2, "train_batch_size": 96}
    configs = [
        questions.config(tmp_path / name, **keys, **mixed | {"val": None})
        for name in ("one", "static", "two")
    ]
    cli("finetune", "--config", configs[0])
    cli("finetune", "--config", configs[1], "--static_shapes")
    launch("torchrun", 2, PRETRAIN.with_name("finetune.py"), "--config", configs[2])
    for name in ("static", "two"):
        assert (
            largest_difference(final_weights(tmp_path / "one"), final_weights(tmp_path / name))
            < 1e-3
        )


@pytest.mark.parametrize("density", [None, 0.002, 0.5])
def test_metrics_and_intervals_agree_with_scikit_learn(monkeypatch, density):
    monkeypatch.setattr(task_metrics, "RESAMPLES", 8)
    generator, rows, labels = np.random.default_rng(0), 400, 1100
    task = ClassifyTask("classify", None)
    task.head_settings = {
        "kind": SEVERAL_LABELS if density else ONE_LABEL,
        "labels": list(range(labels)),
    }
    if density:
        truth = generator.random((rows, labels)) < 0.002
        predicted = np.where(
            generator.random((rows, 1)) < 0.5, truth, generator.random(truth.shape) < density
        )
    else:
        truth = generator.integers(labels, size=rows)
        predicted = np.where(generator.random(rows) < 0.5, truth, truth[::-1])
    outputs = {"predicted": predicted, "truth": truth, "has_unknown": np.zeros(rows, bool)}
    image_of = np.arange(rows) // 2
    found = task_metrics.compare_conditions(task, {"image": task.for_metrics(outputs)}, image_of)[
        "image"
    ]

    def by_scikit_learn(chosen):
        pair = truth[chosen], predicted[chosen]
        occurring = np.flatnonzero((pair[0] | pair[1]).any(0)) if density else None
        figures = {
            "accuracy": accuracy_score(*pair),
            "macro_f1": f1_score(*pair, labels=occurring, average="macro"),
        }
        return figures | ({"micro_f1": f1_score(*pair, average="micro")} if density else {})

    resampled = list(map(by_scikit_learn, task_metrics._resamples(image_of)))
    for name, value in by_scikit_learn(np.arange(rows)).items():
        assert found[name] == pytest.approx(value, abs=1e-9)
        interval = np.percentile([figures[name] for figures in resampled], [2.5, 97.5])
        assert found["intervals"][name] == pytest.approx(interval, abs=1e-9)
