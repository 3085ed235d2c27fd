import numpy as np
import pytest

from tests.support import read_json, read_lines
from uniter.evaluation.totals import ratio_with_interval


@pytest.fixture
def evaluate(cli, corpus, tmp_path):
    def run(name, models, controls):
        databases = ["--txt_db", corpus / "val_db", "--img_db", corpus / "img_db"]
        runs = ["--checkpoint", *models, "--blind_checkpoint", *controls]
        printed = cli("eval-mlm", *runs, *databases, "--output_dir", tmp_path / name)
        return read_json(tmp_path / name / "metrics.json"), printed

    return run


def test_several_seeds_give_means_and_a_wider_interval(cli, make_config, evaluate, tmp_path):
    runs = {task: [tmp_path / f"{task}{n}" for n in range(3)] for task in ("mlm", "blind_mlm")}
    for task, folders in runs.items():
        for seed, folder in enumerate(folders):
            cli("pretrain", "--config", make_config(folder.name, tasks=[task], seed=seed))
    singles = [evaluate(f"one{n}", [a], [b]) for n, (a, b) in enumerate(zip(*runs.values()))]
    metrics, printed = evaluate("all", *runs.values())
    for condition in ("image", "blind", "shuffled", "control"):
        each = [single[condition]["nll"] for single, _ in singles]
        assert metrics[condition]["nll_by_run"] == pytest.approx(each)
        assert metrics[condition]["nll"] == pytest.approx(np.mean(each))
        tokens = read_lines(tmp_path / "all/tokens.jsonl")
        mean = np.mean([line["nll"][condition] for line in tokens])
        assert mean == pytest.approx(np.mean(each), abs=1e-3)
    gain, gains = metrics["control"]["gain"], [single["control"]["gain"] for single, _ in singles]
    assert gain["bits_per_token"] == pytest.approx(np.mean([g["bits_per_token"] for g in gains]))
    assert gain["high"] - gain["low"] > max(g["high"] - g["low"] for g in gains)

    assert "cover seeds as well as images" in printed
    assert "cover seeds as well as images" in (tmp_path / "all/report.html").read_text()
    assert "not the luck of training" in (tmp_path / "one0/report.html").read_text()
    assert "luck of training the control" in evaluate("two", runs["mlm"], runs["blind_mlm"][:1])[1]


def test_runs_that_are_no_seeds_of_one_recipe(cli, refused, make_config, trained, corpus, tmp_path):
    cli("pretrain", "--config", make_config(tasks=["blind_mlm"], num_train_steps=2))
    command = ["eval-mlm", "--txt_db", corpus / "val_db", "--output_dir", tmp_path / "out"]
    assert "named twice" in refused(*command, "--checkpoint", trained, trained)
    assert "trained with images" in refused(*command, "--checkpoint", trained, tmp_path / "run")


def test_the_interval_of_three_seeds_covers_the_truth(monkeypatch):
    """In a made-up world whose true gain is 0, and whose seeds matter more than its images."""
    monkeypatch.setattr("uniter.evaluation.totals.RESAMPLES", 100)
    generator, tokens, covered = np.random.default_rng(0), np.ones(50), []
    for _ in range(300):
        bits = generator.normal(0, 0.5, (3, 1)) + generator.normal(0, 0.5, 50)
        both = [ratio_with_interval(bits.mean(0), tokens, s) for s in ([bits.mean(1)], [])]
        covered.append([gain["low"] < 0 < gain["high"] for gain in both])
    with_seeds, without = np.mean(covered, 0)
    assert 0.9 < with_seeds < 0.99 and without < 0.5
