"""Each command for a few steps, with a GPU's defaults."""

import shutil

import numpy as np
import pytest
import torch

import uniter
from tests.conftest import scenes_config, skip_or_fail
from tests.downstream.conftest import HEADS, original  # noqa: F401
from tests.downstream.test_training import VARIANTS, command
from tests.finetuning.conftest import questions  # noqa: F401
from tests.support import logged, read_json, read_lines, write_json
from uniter.cli.main import main
from uniter_data import DetectFeatLmdb, InputError
from uniter_data.prepare.vision_models import load_vision_model

TASKS = ["itm", "mlm", "mrfr", "mrc", "mrckl", "caption", "blind_mlm"]
IMAGE = "val_0001.npz"


@pytest.fixture(scope="module")
def brief(corpus, tmp_path_factory):
    """A run of every objective that has been resumed once."""
    run = tmp_path_factory.mktemp("brief") / "run"
    for steps in (14, 18):
        keys = {"num_train_steps": steps, "n_workers": 1, "val_batch_size": 4000}
        config = write_json(run.with_suffix(".json"), scenes_config(corpus, run, TASKS, **keys))
        assert main(["pretrain", "--config", str(config)]) == 0
    return run


def test_evaluation_agrees_between_precisions(cli, brief, corpus, tmp_path):
    data = ["--checkpoint", brief, "--txt_db", corpus / "val_db", "--img_db", corpus / "img_db"]
    losses = []
    for precision in ("fp32", "tf32", "bf16", "fp16"):
        flags = [*data, "--precision", precision, "--output_dir"]
        cli("eval-mlm", *flags, tmp_path / precision)
        losses.append(read_json(tmp_path / precision / "metrics.json")["image"]["nll"])
        assert "4 of 40" in cli("eval-retrieval", "--max_images", 4, *flags, tmp_path / "recall")
    assert len(set(losses)) == 4 and losses == pytest.approx([losses[0]] * 4, rel=0.01)


@pytest.mark.parametrize("static", [False, True], ids=["plain", "static"])
def test_a_dry_run_and_a_profile(cli, make_config, static, tmp_path):
    config = make_config(static_shapes=static, num_train_steps=6, profile_step=3)
    assert "of a GPU" in cli("pretrain", "--config", config, "--dry_run")
    cli("pretrain", "--config", config)
    assert len(list((tmp_path / "run/profile").glob("step_3_rank_0.*"))) == 2
    assert logged(tmp_path / "run")[-1]["peak_memory_mb"] > 0


@pytest.mark.parametrize("static", [False, True], ids=["plain", "static"])
def test_contrast_and_its_retrieval(cli, make_config, corpus, static, tmp_path):
    keys = {"static_shapes": static, "gradient_accumulation_steps": 2, "log_steps": 1}
    cli("pretrain", "--config", make_config(tasks=["itc", "itm"], num_train_steps=6, **keys))
    assert all(2 < line["loss"] < 6 for line in logged(tmp_path / "run", task="itc"))
    data = ["--txt_db", corpus / "val_db", "--img_db", corpus / "img_db", "--max_images", 6]
    flags = ["--rerank", 2, "--precision", "bf16", "--output_dir", tmp_path / "recall"]
    printed = cli("eval-retrieval", "--checkpoint", tmp_path / "run", *data, *flags)
    assert "the best 2 with the matching head" in printed


@pytest.mark.parametrize("words", [{}, {"snow": "white snow"}], ids=["one length", "two"])
def test_a_prompt(cli, brief, questions, words, tmp_path):  # noqa: F811
    keys = {"checkpoint": str(brief), "prompt": "{text} [MASK]", "label_words": words}
    losses = []
    for run in (tmp_path / "plain", tmp_path / "static"):
        config = questions.config(run, num_train_steps=4, dropout=0, **keys)
        cli("finetune", "--config", config, "--static_shapes", str(run.name == "static").lower())
        losses.append(logged(run)[-1]["loss"])
    assert losses[1] == pytest.approx(losses[0], rel=0.02)


def test_ablate(cli, make_config, corpus, tmp_path):
    cli("pretrain", "--config", make_config(tasks=["mlm", "mrfr", "mrckl"], num_train_steps=3))
    row = {"image": IMAGE, "text": "the red sun", "phrase": "red sun", "boxes": [0, 0, 0.5, 1]}
    flags = ["--input", write_json(tmp_path / "in.json", [row]), "--img_db", corpus / "img_db"]
    found = []
    for precision in ("fp32", "bf16"):
        more = ["--precision", precision, "--output_dir", tmp_path / precision]
        cli("ablate", "--checkpoint", tmp_path / "run", *flags, *more)
        metrics = read_json(tmp_path / precision / "metrics.json")
        found.append([metrics["words"]["object"]["nll"], metrics["regions"]["all"]["mrckl"]])
    assert found[0] != found[1] == pytest.approx(found[0], rel=0.02)


@pytest.mark.parametrize("precision", ["fp32", "auto"])
def test_the_calls_of_a_loaded_model(brief, corpus, precision):
    model = uniter.load(brief, img_db=corpus / "img_db", precision=precision)
    on_cpu = uniter.load(brief, img_db=corpus / "img_db", device="cpu")
    assert next(model.network.parameters()).is_cuda
    for read in (
        lambda m: m.score("red sun", IMAGE).log_probs,
        lambda m: m.match("red sun", IMAGE),
        lambda m: m.embed("red sun", IMAGE).tokens,
        lambda m: m.attention("red sun", IMAGE).weights,
        lambda m: m.fill_mask("red [MASK]", IMAGE)[0][0].probability,
    ):
        gap = np.abs(np.subtract(read(model), read(on_cpu))).max()
        assert gap < 1e-4 if precision == "fp32" else 0 < gap < 0.1
    assert len(model.rank("sun", [IMAGE])) == 1
    for how in ({}, {"beams": 3}, {"temperature": 2, "top_p": 0.9}):
        assert len(model.generate(None, [IMAGE] * 2, max_new_tokens=3, **how)) == 2


def test_the_commands_that_load_a_model(cli, brief, corpus, tmp_path):
    model = ["--checkpoint", brief, "--img_db", corpus / "img_db", "--precision", "bf16"]
    vectors = ["--vectors", "pooled", "mean", "words", "regions"]
    cli("embed", *model, "--txt_db", corpus / "val_db", *vectors, "--output_dir", tmp_path / "e")
    assert np.isfinite(np.load(tmp_path / "e/mean.npy")).all()
    assert "blind" in cli("fill-mask", *model, "red [MASK]", "--image", IMAGE)
    (tmp_path / "in.csv").write_text(f"image,text\n{IMAGE},red sun\n")
    cli("score", *model, "--input", tmp_path / "in.csv", "--output", tmp_path / "scores.jsonl")
    assert read_lines(tmp_path / "scores.jsonl")[0]["pll"] < 0
    assert cli("generate", *model, "--image", IMAGE, "--max_new_tokens", 3)


def test_the_commands_that_compute_little(cli, brief, tmp_path):
    assert "GPU 0" in cli("doctor")
    assert "Nothing here would stop" in cli("check", "--config", brief.with_suffix(".json"))
    assert "report.html" in cli("compare", brief, "--output_dir", tmp_path / "compared")
    for kind in ("uniter", "transformers"):
        cli("export", "--checkpoint", brief, "--format", kind, "--output_dir", tmp_path / kind)
        assert uniter.load(tmp_path / kind).score("red sun").pll < 0


@pytest.mark.parametrize("extractor", ["facebook/dinov2-small", "facebook/detr-resnet-50"])
def test_extraction_in_each_precision(cli, corpus, tmp_path, extractor):
    try:
        load_vision_model(extractor)
    except InputError as error:  # a GPU node may have no network
        skip_or_fail(str(error))
    (tmp_path / "photos").mkdir()
    shutil.copy(corpus / "pictures/val_0000.png", tmp_path / "photos")
    means = []
    for precision in ("fp32", "bf16"):
        flags = ["--extractor", extractor, "--image_size", 64, "--precision", precision]
        flags += ["--conf_th", -1, "--num_bb", 100, "--output_dir", tmp_path / precision]
        cli("prepare-images", tmp_path / "photos", *flags)
        means.append(DetectFeatLmdb(tmp_path / precision)["val_0000.npz"][0].mean(0))
    assert not means[0].equal(means[1]) and torch.cosine_similarity(*means, dim=0) > 0.95


@pytest.mark.parametrize("static", [False, True], ids=["plain", "static"])
@pytest.mark.parametrize("variant", VARIANTS)
def test_finetune(cli, original, variant, tmp_path, static):  # noqa: F811
    keys = {"static_shapes": static, "num_train_steps": 3}
    assert "in bf16" in cli(*command(original, variant, tmp_path / "run", **keys))
    assert logged(tmp_path / "run", "val")


@pytest.mark.parametrize("head", HEADS)
def test_predict(cli, original, head, tmp_path):  # noqa: F811
    cli(*original.predicting(head, tmp_path), "--precision", "bf16")
    assert read_json(tmp_path / "metrics.json") and (tmp_path / "report.html").exists()


@pytest.mark.parametrize("flags", [[], ["--multi_label"], ["--regression"]])
def test_classify(cli, questions, tmp_path, flags):  # noqa: F811
    for split in ("train", "val"):
        questions.prepare(f"x_{split}", questions.rows(split, lambda words: len(words) % 3), *flags)
    config = questions.config(tmp_path / "run", "x_train", "x_val", num_train_steps=3)
    cli("finetune", "--config", config, "--static_shapes")
    cli(*questions.predicting(tmp_path / "run", "x_val", tmp_path / "out"), "--precision", "fp16")
    assert len(read_lines(tmp_path / "out/predictions.jsonl")) == 40
