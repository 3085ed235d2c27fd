"""Evaluations of many checkpoints, by group and by word, and their tables."""

import csv
import math
import shutil
import subprocess
from collections import defaultdict

import numpy as np
import psutil
import pytest
import torch
from markdown_it import MarkdownIt

import uniter
from tests.conftest import scenes_config, skip_or_fail
from tests.support import ROOT, launcher, opened, read_json, read_lines, write_json
from tests.training.processes import all_gone, last_step, running, wait_until
from uniter.checkpoints.folder import checkpoints_of, step_of
from uniter.checkpoints.restore import restore_model
from uniter.demo.scenes import COLOURS, SHAPES
from uniter.evaluation import series
from uniter.reports.plots import Line, Plot, write_plots
from uniter.reports.tables import ResultTable
from uniter_data import TxtTokLmdb, TxtTokLmdbWriter, mlm_blind_collate

pytestmark = pytest.mark.slow


def table(file):
    with file.open(encoding="utf-8-sig") as opened_file:
        return list(csv.DictReader(opened_file))


@pytest.fixture(scope="module")
def marked(corpus, tmp_path_factory):
    """Half of the validation captions, with fields of their own and a word of several pieces."""
    source, folder = TxtTokLmdb(corpus / "val_db"), tmp_path_factory.mktemp("marked") / "marked"
    with TxtTokLmdbWriter(folder, source.vocabulary) as writer:
        for number in range(40):
            record = source[str(number)]
            (ids,) = source.vocabulary.encoder([record["raw"] + " today"])
            fields = {"source": ["a_b", "=c"][number // 20], "token": number}
            writer.add(str(number), ids, record["img_fname"], **fields)
    return folder


@pytest.fixture(scope="module")
def runs(corpus, tmp_path_factory):
    """Two recipes and a control, with two seeds each, and checkpoints at 10 and 20."""
    folder = tmp_path_factory.mktemp("runs")
    recipes = {"a": {}, "b": {"masking": "span"}, "blind": {"tasks": ["blind_mlm"]}}
    for name, keys in recipes.items():
        for seed in (1, 2):
            keys |= {"seed": seed, "num_train_steps": 20, "keep_every": 10, "keep_checkpoints": 1}
            uniter.pretrain(scenes_config(corpus, folder / f"{name}{seed}", **keys))
    return folder


@pytest.fixture
def evaluate(cli, corpus, tmp_path):
    def run(name, *flags):
        data = ["--txt_db", corpus / "val_db", "--img_db", corpus / "img_db", "--no_shuffled"]
        return cli("eval-mlm", *data, "--output_dir", tmp_path / name, "--checkpoint", *flags)

    return run


def test_whole_words_groups_and_classes(evaluate, trained, marked, browser, tmp_path):
    classes = write_json(
        tmp_path / "c.json", {"colour": [*COLOURS], "shape": [*SHAPES], "x": ["y"]}
    )
    flags = ["--txt_db", marked, "--group_by", "Source", "--word_classes", classes]
    assert "no word of these classes: x" in evaluate("out", trained, *flags, "--whole_words")
    lines = read_lines(tmp_path / "out/tokens.jsonl")
    own = [line for line in lines if line["id"] == "0"]
    assert [line["word"] for line in own] == [*range(9), *[9] * 5]
    assert (own[0]["source"], own[0]["record_token"]) == ("a_b", 0)

    restored = restore_model(trained)
    ids = TxtTokLmdb(marked).combine_inputs([line["token_id"] for line in own])
    is_masked = torch.tensor([False, *(line["word"] % 7 == 2 for line in own), False])
    item = ids.masked_fill(is_masked, restored.description.vocabulary.mask), torch.ones_like(ids)
    expected = restored.model(mlm_blind_collate([(*item, ids.where(is_masked, -1))]), "mlm")
    found = [line["nll"]["blind"] for line in own if line["word"] % 7 == 2]
    assert found == pytest.approx(expected.tolist(), abs=1e-4)

    members = defaultdict(list)
    for line in lines:
        kind = (
            "colour"
            if line["token"] in COLOURS
            else "shape"
            if line["token"] in SHAPES
            else "(none)"
        )
        for group in (kind, line["source"].replace("=", "'=")):
            members[group].append((line["nll"]["blind"] - line["nll"]["image"]) / math.log(2))
    rows = [row for row in table(tmp_path / "out/breakdown.csv") if row["condition"] == "blind"]
    assert {row["group"]: int(row["tokens"]) for row in rows} == {
        g: len(m) for g, m in members.items()
    }
    for row in rows:
        assert float(row["gain_bits"]) == pytest.approx(np.mean(members[row["group"]]), abs=1e-5)
        assert float(row["gain_low"]) < float(row["gain_bits"]) < float(row["gain_high"])
    assert opened(browser, tmp_path / "out/report.html", 390).locator(".plots img").count() == 2


def test_every_checkpoint_of_two_seeds_on_two_databases(
    evaluate,
    runs,
    corpus,
    marked,
    browser,
    tmp_path,
):
    shutil.copytree(corpus / "val_db", tmp_path / "val")
    shutil.copytree(marked, tmp_path / "marked")
    flags = [runs / "a1", runs / "a2", "--blind_checkpoint", runs / "blind1", runs / "blind2"]
    flags += ["--txt_db", tmp_path / "val", tmp_path / "marked"]
    assert "4 new, 0 from before" in evaluate("out", *flags, "--every_checkpoint")
    rows = table(tmp_path / "out/results.csv")
    assert [(row["data"], row["step"], row["condition"]) for row in rows] == [
        (data, step, condition)
        for data in ("val", "marked")
        for step in ("10", "20")
        for condition in ("image", "blind", "control")
    ]
    evaluate("one", *(runs / f"blind{seed}/checkpoints/step_10" for seed in (1, 2)))
    assert float(rows[2]["nll"]) == pytest.approx(
        read_json(tmp_path / "one/metrics.json")["blind"]["nll"]
    )
    assert opened(browser, tmp_path / "out/report.html", 390).locator(".plots img").count() == 4
    assert "0 new, 4 from before" in evaluate("out", *flags, "--every_checkpoint")
    assert "2 new" in evaluate("last", *flags) and "0 new" in evaluate("last", *flags)
    assert table(tmp_path / "last/results.csv") == [row for row in rows if row["step"] == "20"]


def test_a_result_belongs_to_its_inputs(cli, evaluate, make_config, corpus, marked, tmp_path):
    def scored(*flags):
        printed = evaluate("out", tmp_path / "run", "--every_checkpoint", "--txt_db", data, *flags)
        steps = {int(row["step"]) for row in table(tmp_path / "out/results.csv")}
        return printed.count("Scored step"), sorted(steps)

    data = shutil.copytree(corpus / "val_db", tmp_path / "val")
    config = make_config(save_steps=5, keep_checkpoints=2, val_datasets=[], warmup_steps=2)
    cli("pretrain", "--config", config, "--num_train_steps", 10)
    assert scored() == (2, [5, 10])
    cli("pretrain", "--config", config, "--num_train_steps", 20)
    assert scored() == (2, [5, 10, 15, 20])  # with those that have been pruned
    shutil.rmtree(tmp_path / "run")
    cli("pretrain", "--config", config, "--num_train_steps", 25)
    assert scored() == (2, [20, 25])
    assert scored("--whole_words") == (2, [20, 25])
    shutil.rmtree(data)
    shutil.copytree(marked, data)
    weights = tmp_path / "run/checkpoints/step_20/model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-1] + b"?")
    assert scored("--whole_words") == (1, [25])


def test_a_control_that_lags_changes_no_earlier_result(
    cli, evaluate, make_config, runs, signal_at, tmp_path
):
    config = make_config(tasks=["blind_mlm"], num_train_steps=20, val_datasets=[], keep_every=10)
    flags = [runs / "a1", "--blind_checkpoint", tmp_path / "run", "--every_checkpoint"]
    for step, new in ((3, 2), (7, 0), (12, 1)):
        signal_at(step)
        cli("pretrain", "--config", config)
        assert f"Evaluations: {new} new" in evaluate("out", *flags)
    assert [
        r["step"] for r in table(tmp_path / "out/results.csv") if r["condition"] == "control"
    ] == ["10"]


def test_a_checkpoint_that_is_pruned_meanwhile(evaluate, runs, monkeypatch, tmp_path):
    run, real = shutil.copytree(runs / "a1", tmp_path / "run"), series.evaluate_mlm

    def pruning(*args):
        shutil.rmtree(run / "checkpoints/step_10", ignore_errors=True)
        real(*args)

    monkeypatch.setattr(series, "evaluate_mlm", pruning)
    printed = evaluate("out", run, "--watch")
    assert "step_10 was pruned before" in printed and "1 new" in printed


@pytest.mark.long
def test_a_watcher_beside_two_ranks_survives_kills(make_config, corpus, horovod, tmp_path):
    keys = {"num_train_steps": 24, "save_steps": 2, "keep_checkpoints": 1, "keep_every": 4}
    config = make_config(plugins=[str(ROOT / "tests/cluster/paced.py")], log_steps=1, **keys)
    run, out, log = tmp_path / "run", tmp_path / "run/eval", tmp_path / "log"
    command = [*launcher("python", 1), ROOT / "scripts/eval_mlm.py", "--checkpoint", run, "--watch"]
    command += ["--txt_db", corpus / "val_db", "--output_dir", out, "--watch_timeout"]

    def watcher(timeout=90):
        with log.open("a") as file:
            return psutil.Popen([*map(str, command), str(timeout)], stdout=file, stderr=file)

    def written():
        return {file: file.stat().st_mtime_ns for file in out.glob("step_*/val_db/metrics.json")}

    (tmp_path / "run.slow").touch()
    process = watcher()
    try:
        with running("horovodrun", 2, config) as job:
            wait_until(lambda: written() and last_step(run) >= 5)
            ranks = job.children(recursive=True)
        wait_until(lambda: all_gone(ranks))
        process.kill()
        process.wait()
        first = written()
        assert watcher(timeout=1).wait(90) == 0 and "stopped before its end" in log.read_text()
        second, process = written(), watcher()
        (tmp_path / "run.slow").unlink()
        with running("horovodrun", 2, config) as job:
            assert job.wait(90) == 0
        assert process.wait(60) == 0, log.read_text()
    finally:
        if process.is_running():
            process.kill()
    steps = [int(row["step"]) for row in table(out / "results.csv")]
    assert set(steps) >= set(map(step_of, checkpoints_of(run))) >= set(range(4, 25, 4))
    assert len(steps) == len(set(steps)) and first.items() <= second.items() <= written().items()
    assert all(log.read_text().count(f"Scored step {step} ") <= 1 for step in steps)


def test_compare_pools_seeds_and_subtracts(cli, refused, evaluate, runs, marked, browser, tmp_path):
    evaluate("a", runs / "a2", runs / "a1", "--every_checkpoint")
    for name in ("b1", "b2"):
        evaluate(name, runs / name)
    evaluate("other", runs / "a1", "--txt_db", marked)
    folders = [tmp_path / name for name in ("a", "b1", "b2", "other")]
    out = tmp_path / "out"
    assert "not subtracted" in cli("compare", *folders, "--output_dir", out)
    row, *others = table(out / "differences.csv")
    assert (row["group"], row["baseline"], row["figure"]) == ("b1, b2", "a", "image/nll (val_db)")
    assert row["covers"] == "images and paired seeds" and len(others) == 2
    a = read_json(tmp_path / "a/step_20/val_db/metrics.json")["image"]["nll_by_run"][::-1]
    by_seed = np.array([read_json(f / "metrics.json")["image"]["nll"] for f in folders[1:3]]) - a
    assert float(row["difference"]) == pytest.approx(by_seed.mean())
    assert float(row["high"]) - float(row["low"]) > 0.95 * 2 * 12.7 * by_seed.std(ddof=1) / 2**0.5
    assert opened(browser, out / "report.html", 390).locator(".plots img").count() == 3

    evaluate("early", runs / "a1/checkpoints/step_10")
    assert "different steps" in cli("compare", folders[0], tmp_path / "early", "--output_dir", out)
    assert table(out / "differences.csv")[0]["covers"] == "images and one side's seeds"

    cli("compare", *(runs / name for name in ("a1", "a2", "b1", "b2")), "--output_dir", out)
    assert table(out / "differences.csv")[0]["covers"] == "paired seeds"
    assert "Name one kind" in refused("compare", runs / "a1", folders[0], "--output_dir", out)


@pytest.mark.parametrize("name", ["results.csv", "results.tex", "breakdown.md", "plots.pdf"])
def test_a_users_file_is_kept(name, refused, trained, corpus, tmp_path):
    (tmp_path / name).write_text("%PDF mine")
    flags = ["--checkpoint", trained, "--txt_db", corpus / "val_db", "--output_dir", tmp_path]
    assert "is kept" in refused("eval-mlm", *flags)
    assert [file.name for file in tmp_path.iterdir()] == [name]


def test_names_stay_text_in_latex_markdown_and_plots(tmp_path):
    if not (shutil.which("pdflatex") and shutil.which("pdftotext")):
        skip_or_fail("pdflatex or pdftotext is not installed")
    names = ["_a_b%c&d\\e", "[1ex]{#$x^2$}", "*--\\input{x}~<|>", "=1+1"]
    rows = [[name, "-0.5 (-1.0 to +2.0%)"] for name in names]
    ResultTable([names[0], "gain"], rows, [{"name": n} for n in names]).write(tmp_path, "compare")
    write_plots(tmp_path, "compare", [Plot("", "x", "y", [Line(n, [1], [1]) for n in names])])
    (tmp_path / "paper.tex").write_text(
        r"\documentclass{article}\usepackage[T1]{fontenc}\usepackage{lmodern}"
        r"\begin{document}\input{results}\end{document}"
    )
    subprocess.run(["pdflatex", "-halt-on-error", "paper"], cwd=tmp_path, check=True, input=b"")
    for pdf in ("paper.pdf", "plots.pdf"):
        text = subprocess.check_output(["pdftotext", tmp_path / pdf, "-"], text=True)
        assert set(names) <= set(text.split())
    tokens = MarkdownIt("commonmark").enable("table").parse((tmp_path / "results.md").read_text())
    cells = [child.content for token in tokens for child in token.children or ()]
    assert cells[2::2] == names and table(tmp_path / "results.csv")[3]["name"] == "'=1+1"
