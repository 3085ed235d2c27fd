import math

import pytest
import torch

from tests.support import (
    ROOT,
    image_arrays,
    launch,
    long,
    read_json,
    read_lines,
    write_captions,
    write_images,
)
from uniter.checkpoints.restore import restore_model
from uniter.evaluation import token_scores
from uniter_data import DetectFeatLmdb, DetectFeatTxtTokDataset, TxtTokLmdb

pytestmark = pytest.mark.slow


@pytest.fixture
def on_reference(reference, flickr):
    return [
        *(
            "--checkpoint",
            reference / "model_step_0.pt",
            "--model_config",
            reference / "model.json",
        ),
        *("--txt_db", flickr / "txt_db", "--img-db", flickr / "img_db"),
    ]


def figures(folder):
    metrics = read_json(folder / "metrics.json")
    keys = ("tokens", "nll", "perplexity", "top1", "top5")
    return {(name, key): metrics[name][key] for name in metrics for key in keys}


@pytest.mark.parametrize("batch_size", [90, 1000, 100_000])
def test_the_reference_figures_hold_at_any_batch_size(
    cli, on_reference, reference, tmp_path, batch_size, monkeypatch
):
    monkeypatch.setattr(token_scores, "CHUNK_CAPTIONS", 16)
    printed = cli("eval-mlm", *on_reference, "--output_dir", tmp_path, "--batch_size", batch_size)
    metrics = read_json(tmp_path / "metrics.json")
    for name, expected in read_json(reference / "mlm_eval.json").items():
        assert metrics[name]["tokens"] == expected["tokens"]
        assert metrics[name]["nll"] == pytest.approx(expected["nll"], abs=1e-5)
        assert metrics[name]["perplexity"] == pytest.approx(math.exp(metrics[name]["nll"]))
        assert f"{expected['nll']:.4f}" in printed
    assert len(read_lines(tmp_path / "tokens.jsonl")) == 608


@torch.no_grad()
def test_evaluation_agrees_with_a_slow_loop(cli, trained, corpus, tmp_path):
    databases = ["--txt_db", corpus / "val_db", "--img_db", corpus / "img_db"]
    cli("eval-mlm", "--checkpoint", trained, *databases, "--output_dir", tmp_path)
    model, txt_db = restore_model(trained).model, TxtTokLmdb(corpus / "val_db")
    dataset = DetectFeatTxtTokDataset(txt_db, DetectFeatLmdb(corpus / "img_db"))
    metrics, lines = read_json(tmp_path / "metrics.json"), read_lines(tmp_path / "tokens.jsonl")
    for condition in ("image", "blind"):
        losses, ranks = [], []
        for record in dataset:
            features, boxes, count = dataset._get_img_feat(record["img_fname"])
            regions = (features[None], boxes[None]) if condition == "image" else (None, None)
            for position, token in enumerate(record["input_ids"]):
                ids = txt_db.combine_inputs(record["input_ids"])
                ids[1:-1][position % 7 :: 7] = txt_db.mask
                mask = torch.ones(1, len(ids) + count * (condition == "image"))
                hidden = model.uniter(ids[None], torch.arange(len(ids))[None], *regions, mask)[-1]
                log_probs = model.word_head(hidden[0, position + 1]).log_softmax(0)
                losses.append(-float(log_probs[token]))
                ranks.append(int((log_probs > log_probs[token]).sum()))
        assert [line["nll"][condition] for line in lines] == pytest.approx(losses, abs=1e-4)
        assert metrics[condition]["nll"] == pytest.approx(sum(losses) / len(losses), abs=1e-5)
        for k in (1, 5):
            assert metrics[condition][f"top{k}"] == sum(rank < k for rank in ranks) / len(ranks)


@pytest.mark.parametrize(("captions", "ranks"), [long(81, 2), (81, 3), (2, 3)])
def test_any_number_of_ranks_gives_the_same_figures(
    horovod, cli, trained, corpus, tmp_path, captions, ranks
):
    source = TxtTokLmdb(corpus / "train_db")
    records = [source[str(2 * number)] for number in range(captions)]
    pairs = [
        (record["input_ids"][: 1 + n % 9], record["img_fname"]) for n, record in enumerate(records)
    ]
    txt_db = write_captions(tmp_path / "txt", pairs, source.vocabulary)
    args = ["--checkpoint", trained, "--txt_db", txt_db, "--img_db", corpus / "img_db"]
    args += ["--batch_size", 700, "--n_workers", 0]
    cli("eval-mlm", *args, "--output_dir", tmp_path / "one")
    done = launch(
        "horovodrun", ranks, ROOT / "scripts/eval_mlm.py", *args, "--output_dir", tmp_path / "many"
    )
    assert figures(tmp_path / "many") == pytest.approx(figures(tmp_path / "one"), rel=1e-6)
    assert figures(tmp_path / "many")["image", "tokens"] == sum(len(ids) for ids, _ in pairs)
    assert done.stdout.count("perplexity") == 1


def test_without_images_there_is_only_blind(cli, trained, corpus, tmp_path):
    cli(
        "eval-mlm", "--checkpoint", trained, "--txt_db", corpus / "val_db", "--output_dir", tmp_path
    )
    assert list(read_json(tmp_path / "metrics.json")) == ["blind"]


def test_ids_stand_in_for_words_where_the_tokenizer_is_out_of_reach(cli, reference, tmp_path):
    txt_db = write_captions(tmp_path / "txt", [([7, 8], "a"), ([], "a")])
    model = [
        "--checkpoint",
        reference / "model_step_0.pt",
        "--model_config",
        reference / "model.json",
    ]
    cli("eval-mlm", *model, "--txt_db", txt_db, "--output_dir", tmp_path / "out")
    assert [line["token"] for line in read_lines(tmp_path / "out/tokens.jsonl")] == ["7", "8"]


def test_bad_input_is_refused_before_anything_is_written(
    refused, on_reference, trained, reference, flickr, corpus, tmp_path
):
    def message(*args):
        return refused("eval-mlm", *args, "--output_dir", tmp_path / "out")

    keys = TxtTokLmdb(flickr / "txt_db").img2txts
    narrow = write_images(tmp_path / "narrow", {key: image_arrays(3) for key in keys})
    assert "8 wide" in message(*on_reference, "--img_db", narrow)
    assert "--batch_size (20)" in message(*on_reference, "--batch_size", 20)
    assert "--model_config" in message(*on_reference[:2], *on_reference[4:])
    assert "lacks" in message(*on_reference, "--model_config", "small")
    assert "different tokenizers" in message("--checkpoint", trained, "--txt_db", flickr / "txt_db")
    assert "Did you mean --batch_size" in message(*on_reference, "--batchsize", 5)
    assert not (tmp_path / "out").exists()
    assert "is a training run" in refused(
        "eval-mlm", "--checkpoint", trained, "--txt_db", corpus / "val_db", "--output_dir", trained
    )
