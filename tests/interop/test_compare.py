import csv

import pytest

import uniter
from tests.conftest import scenes_config
from tests.support import logged, opened, read_json, write_json

RUNS = {"=1+1": (1, 3e-3), "<b>": (2, 3e-3), "$\\é$": (3, 3e-3), "d": (1, 1e-3), "e": (2, 1e-3)}


@pytest.fixture(scope="module")
def runs(corpus, tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    for name, (seed, rate) in RUNS.items():
        keys = {"seed": seed, "learning_rate": rate, "valid_steps": 10, "pin_mem": seed == 1}
        uniter.pretrain(scenes_config(corpus, folder / name, **keys))
    uniter.pretrain(scenes_config(corpus, folder / "f", ["itm"], val_datasets=[]))
    record = read_json(folder / "e/run.json")
    del record["config"]["decay"], record["config"]["freeze"]  # as an earlier release wrote it
    write_json(folder / "e/run.json", record)
    return [folder / name for name in [*RUNS, "f"]]


def test_six_runs(cli, runs, browser, tmp_path):
    for _ in range(2):
        cli("compare", *runs, runs[0], "--output_dir", tmp_path)
    with (tmp_path / "runs.csv").open(encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    assert [row["run"] for row in rows] == ["'=1+1", "<b>", "$\\é$", "d", "e", "f"]
    assert [row["group"] for row in rows] == list("111223")
    assert "learning_rate" in rows[0] and not {"dropout", "pin_mem", "decay"} & rows[0].keys()
    finals = [logged(run, "val")[-1]["loss"] for run in runs[:3]]
    assert [float(row["val/scenes/mlm/loss"]) for row in rows[:3]] == pytest.approx(finals)
    assert rows[5]["val/scenes/mlm/loss"] == ""
    assert 0.6 * 30 * 448 < float(rows[0]["tokens"]) <= 30 * 448

    for width in (390, 1280):
        page = opened(browser, tmp_path / "report.html", width)
    text = page.inner_text("body")
    assert "=1+1, <b>, $\\é$" in text and page.locator("b").count() == 0
    assert f"{sum(finals) / 3:.3f} ({min(finals):.3f} to {max(finals):.3f})" in text
    charts = page.locator("img[alt^='val/scenes/mlm/loss by']").all()
    axes = {chart.get_attribute("alt").split(" by ")[1] for chart in charts}
    assert axes == {"update", "tokens", "seconds of training", "learning_rate"}


def test_refusals(refused, runs, tmp_path):
    assert "not a run" in refused("compare", runs[0], tmp_path, "--output_dir", tmp_path / "out")
    assert not (tmp_path / "out").exists()
    (tmp_path / "runs.csv").write_text("mine")
    assert "is kept" in refused("compare", runs[0], "--output_dir", tmp_path)
    assert (tmp_path / "runs.csv").read_text() == "mine"
    assert "training run" in refused("compare", *runs, "--output_dir", runs[0])
