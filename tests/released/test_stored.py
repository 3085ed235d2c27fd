"""What a release stored keeps opening, and its runs end as they would have.

The releases themselves wrote the folders v*, through the write_*.py scripts beside them.
"""

import re
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import uniter
from tests.support import final_weights, largest_difference, read_json, read_lines, writable_copy
from tests.training.processes import TIMING, log_without_timing
from uniter.config.files import load_config
from uniter.training.run_folder import PastRun, RunFolder, fixed_settings
from uniter_data import DetectFeatLmdb, InputError, TxtTokLmdb


@pytest.fixture
def enter(tmp_path, monkeypatch):
    """Makes a copy of a release's folder the current one."""
    for stored in Path(__file__).parent.glob("v*"):
        writable_copy(stored, tmp_path / stored.name)

    def go_to(name):
        monkeypatch.chdir(tmp_path / name)
        return tmp_path / name

    return go_to


@pytest.fixture
def release(enter):
    return enter("v1")


@pytest.fixture
def finetuning(enter):
    return enter("v1_finetuning")


def test_databases_open_whole(release):
    records, txt_db = read_json(release / "records.json"), TxtTokLmdb("txt_db")
    assert {id_: txt_db[id_] for id_ in txt_db.caption_ids} == records["captions"]
    first = records["captions"]["0"]
    assert txt_db.vocabulary.encoder([first["raw"]]) == [first["input_ids"]]
    img_db = DetectFeatLmdb("img_db")
    assert sorted(img_db) == sorted(records["images"])
    for key, arrays in records["images"].items():
        regions = img_db.regions(key, soft_labels=True)
        found = regions.features, regions.boxes, regions.soft_labels
        assert [array.tolist() for array in found] == list(arrays.values())


def test_a_checkpoint_gives_the_released_figures(cli, release):
    data = ["--txt_db", "txt_db", "--img_db", "img_db", "--output_dir", "eval"]
    cli("eval-mlm", "--checkpoint", "run", *data)
    found, expected = (read_json(release / f"eval{s}metrics.json") for s in "/_")
    for condition in ("image", "blind"):
        assert found[condition]["nll"] == pytest.approx(expected[condition]["nll"], abs=1e-5)
    model = uniter.load("run", img_db="img_db")
    assert model.score("a red cat", "0.npz").tokens == ["a", "red", "cat"]


@pytest.mark.skipif(torch.cuda.is_available(), reason="the released weights are a CPU's")
@pytest.mark.parametrize(("name", "command"), [("v1", "pretrain"), ("v1_finetuning", "finetune")])
def test_a_half_finished_run_ends_with_the_released_weights(cli, enter, name, command):
    release = enter(name)
    expected = load_file(release / "final.safetensors")
    assert largest_difference(final_weights(release / "run"), expected) > 1e-3
    assert "Resuming" in cli(command, "--config", "config.json")
    assert largest_difference(final_weights(release / "run"), expected) < 1e-4
    lines = log_without_timing(release / "run"), read_lines(release / "final_metrics.jsonl")
    for line, released in zip(*lines, strict=True):
        names = released.keys() - TIMING - {"grad_norm"}  # the release logged only the latest
        assert {n: line[n] for n in names} == pytest.approx(
            {n: released[n] for n in names}, abs=1e-4
        )


def test_a_key_that_the_run_lacks_has_its_released_value(release):
    past = PastRun(read_json(release / "run/run.json")["outcome"])
    outcome = fixed_settings(load_config("config.json"), world_size=1)
    RunFolder(release / "run").check_same_settings(
        past, outcome | {"warmup_steps": 1, "max_txt_len": 60}
    )
    for key in outcome.keys() - past.outcome.keys():
        with pytest.raises(InputError, match=re.escape(f"{key} was {outcome[key]}, is now other")):
            RunFolder(release / "run").check_same_settings(past, past.outcome | {key: "other"})


def test_a_labelled_database_opens_whole(finetuning):
    txt_db = TxtTokLmdb("labels")
    rows = [line.split(",") for line in Path("labels.csv").read_text().splitlines()[1:]]
    assert list(txt_db.caption_ids) == [id_ for id_, *_ in rows]
    for id_, image, text, label in rows:
        record = txt_db[id_]
        assert [record[name] for name in ("img_fname", "raw", "label")] == [
            f"{image}.npz",
            text,
            label,
        ]
        assert [record["input_ids"]] == txt_db.vocabulary.encoder([text])


@pytest.mark.parametrize("checkpoint", ["run", "for_transformers"])
def test_a_classifier_gives_the_released_predictions(cli, finetuning, checkpoint):
    data = ["--txt_db", "labels_val", "--img_db", "../v1/img_db", "--output_dir", "predicted"]
    cli("predict", "--checkpoint", checkpoint, *data)
    lines = (read_lines(folder / "predictions.jsonl") for folder in (Path("predicted"), finetuning))
    for line, released in zip(*lines, strict=True):
        assert (line["id"], line["label"]) == (released["id"], released["label"])
        assert line["probabilities"] == pytest.approx(released["probabilities"], abs=1e-5)


def test_an_export_for_uniter_opens_and_can_be_replaced(cli, finetuning):
    exported, run = (uniter.load(name, img_db="../v1/img_db") for name in ("for_uniter", "run"))
    found, expected = (model.embed("a red cat", "0.npz").tokens for model in (exported, run))
    assert found == pytest.approx(expected, abs=1e-6)
    cli("export", "--checkpoint", "run", "--output_dir", "for_uniter", "--overwrite")
