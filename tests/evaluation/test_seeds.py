import numpy as np
import pytest

from tests.support import read_json, read_lines
from uniter.evaluation.bootstrap import ImageSums, difference_over_seeds

pytestmark = pytest.mark.slow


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
    assert "not two seeds of one recipe" in refused(
        *command, "--checkpoint", trained, tmp_path / "run"
    )


def test_the_interval_of_three_seeds_covers_the_truth(monkeypatch):
    """In a made-up world whose true gain is 0, and whose seeds matter more than its images."""
    monkeypatch.setattr("uniter.evaluation.bootstrap.RESAMPLES", 100)
    generator, covered = np.random.default_rng(0), []
    for _ in range(300):
        bits = generator.normal(0, 0.5, (3, 1)) + generator.normal(0, 0.5, 50)
        sums = ImageSums()
        sums.add(np.arange(50), np.vstack([bits, bits.mean(0)]))
        covered.append([low < 0 < high for _, low, high in (sums.mean([0, 1, 2]), sums.mean([3]))])
    with_seeds, without = np.mean(covered, 0)
    assert 0.9 < with_seeds < 0.99 and without < 0.5


def test_a_difference_over_paired_seeds_has_students_interval():
    ours, theirs = np.array([1.0, 5.1, 9.2]), np.array([0.0, 4.0, 8.0])
    half_width = 4.303 * 0.1 / 3**0.5
    expected = 1.1, 1.1 - half_width, 1.1 + half_width
    assert difference_over_seeds(ours, theirs, True) == pytest.approx(expected, abs=0.006)
    assert difference_over_seeds(ours, theirs, False).low < -5
    assert difference_over_seeds(ours[:1], theirs[:1], True) == (1, None, None)
