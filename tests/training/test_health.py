"""Norms, spikes and divergence, and long curves."""

import base64
import json
import re
import shutil

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.support import final_weights, logged, opened, read_lines
from uniter.config.files import load_config
from uniter.reports.plots import Line
from uniter.training.data import RunData
from uniter.training.logging.health import Health
from uniter.training.streams import plan_updates
from uniter_data import TxtTokLmdb, TxtTokLmdbWriter


def test_norms_cover_the_window_and_each_layer(cli, make_config, tmp_path):
    for name, steps in (("each", 1), ("run", 5)):
        cli("pretrain", "--config", make_config(name, log_steps=steps, num_train_steps=10))
    each, last = (
        [line["grad_norm"] for line in logged(tmp_path / "each")],
        logged(tmp_path / "run")[-1],
    )
    assert (last["grad_norm"], last["grad_norm_max"]) == pytest.approx(
        (np.mean(each[5:]), max(each[5:]))
    )
    layers = {n: v for n, v in last.items() if n.startswith("grad_norm.")}
    assert len(layers) == 5 and np.linalg.norm([*layers.values()]) == pytest.approx(
        each[-1], rel=1e-3
    )
    weights = [w.flatten() for n, w in final_weights(tmp_path / "run").items() if ".layer.1." in n]
    assert last["weight_norm.layer.1"] == pytest.approx(torch.cat(weights).norm().item(), rel=1e-3)
    assert last["peak_memory_mb"] > 100


@pytest.mark.slow
def test_a_planted_batch_is_named(cli, make_config, trained, corpus, signal_at, browser, tmp_path):
    db = tmp_path / "planted"
    datasets = [{"name": "scenes", "db": str(db), "img": str(corpus / "img_db"), "tasks": "mlm"}]
    keys = {"checkpoint": str(trained), "learning_rate": 1e-4, "mlm_prob": 0.3, "dropout": 0}
    keys |= {"train_batch_size": 112, "batches_per_update": 2, "log_steps": 10}
    config = make_config(train_datasets=datasets, **keys)
    shutil.copytree(corpus / "train_db", db)
    updates = plan_updates(RunData(load_config(config)).train, budget=112, seed=42, accumulation=2)
    planted = next(u for u in updates if u.step == 23).all_requests[1].indices.tolist()
    source = TxtTokLmdb(corpus / "train_db")
    shutil.rmtree(db)
    with TxtTokLmdbWriter(db, source.vocabulary) as writer:
        for number, record in enumerate(map(source.__getitem__, source.caption_ids)):
            if number in planted:
                record |= {"img_fname": "train_0000.npz", "raw": f"<b>wrong {number}"}
            writer.add(str(number), **record)

    signal_at(25)
    assert "step 23  spike scenes/mlm  loss" in cli("pretrain", "--config", config)
    shutil.rmtree(tmp_path / "run/checkpoints")  # as if it had been killed before it saved
    assert "diverged" not in cli("pretrain", "--config", config)
    (spike,) = (s for s in read_lines(tmp_path / "run/spikes.jsonl") if "loss" in s["usual"])
    assert (spike["step"], spike["task"], spike["ids"]) == (
        23,
        "mlm",
        list(map(str, sorted(planted))),
    )
    text = opened(browser, tmp_path / "run/report.html", 390).inner_text("details:last-of-type")
    assert "Step 23" in text and all(f"<b>wrong {number}" in text for number in planted)


@pytest.mark.slow
def test_a_diverged_run_names_its_best_checkpoint(cli, make_config, trained, tmp_path):
    keys = {"checkpoint": str(trained), "learning_rate": 0.3, "warmup_steps": 30, "grad_norm": -1}
    printed = cli("pretrain", "--config", make_config(valid_steps=1, **keys))
    best = min(logged(tmp_path / "run", "val"), key=lambda line: line["loss"])["step"]
    assert "diverged: the loss of scenes/mlm rose" in printed and "Finished" not in printed
    assert f"by validation, is {tmp_path}/run/checkpoints/step_{best}." in printed and best < 5
    assert "diverged" in (tmp_path / "run/report.html").read_text()


def judged(losses):
    health = Health()
    spikes = [step for step, loss in enumerate(losses) if health.add(step, 1.0, (loss, 100), ())]
    return spikes, health.divergence()


@given(st.integers(0, 999), st.sampled_from([0.01, 0.1, 0.5]), st.integers(3, 1500))
def test_noise_is_no_divergence(seed, noise, steps):
    generator = np.random.default_rng(seed)
    losses = 1 + 5 * np.exp(-np.arange(steps) / 50) + generator.normal(0, noise, steps)
    spikes, divergence = judged(losses.tolist())
    assert divergence is None and len(spikes) <= 1


def test_a_rise_is_one_spike_and_a_divergence():
    spikes, divergence = judged([6.1] * 30 + [18.5] * 30)
    assert spikes == [30] and divergence == "rose from 6.1 at step 0 to 18.5"
    assert judged([6.1, *np.random.default_rng(0).uniform(12, 300, 40)])[1]
    assert judged([0.5, *np.random.default_rng(0).uniform(0.7, 1.6, 19)])[1] is None
    assert judged([5.0] + [0.001] * 30 + [0.02] * 30) == ([], None)


@given(st.integers(0, 999), st.integers(24, 600))
def test_thinning_keeps_the_extremes(seed, most):
    y = np.random.default_rng(seed).normal(size=5000)
    thin = Line("", np.arange(5000), y).thinned(most)
    assert len(thin.x) <= most and {0, 4999, y.argmin(), y.argmax()} <= set(thin.x)


@pytest.mark.slow
def test_a_comparison_of_long_runs_is_small_and_shows_one_step(cli, trained, tmp_path):
    for number in range(20):
        (run := tmp_path / f"run{number}").mkdir()
        record = json.loads((trained / "run.json").read_text())
        record["config"] |= {"seed": number % 2, "learning_rate": number // 2}
        (run / "run.json").write_text(json.dumps(record))
        losses = np.random.default_rng(number).uniform(1, 2, 5000)
        losses[1234] = 95 if number == 7 else 1
        line = {"split": "train", "dataset": "scenes", "task": "mlm", "seconds_per_update": 1}
        lines = (line | {"step": step, "loss": loss} for step, loss in enumerate(losses, 1))
        (run / "metrics.jsonl").write_text("".join(json.dumps(each) + "\n" for each in lines))
    cli("compare", *tmp_path.glob("run*"), "--output_dir", tmp_path / "out")
    page = (tmp_path / "out/report.html").read_text()
    chart = base64.b64decode(re.search(r'base64,([^"]+)" alt="[^"]* by update"', page)[1]).decode()
    assert len(page) < 1.5e6 and ">80</text>" in chart
