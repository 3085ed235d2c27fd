import csv
import json

import numpy as np
import pytest
import torch

import uniter
from tests.support import assert_near, read_lines, write_json
from uniter_data import DetectFeatLmdb, InputError, ItmDataset, TxtTokLmdb, itm_collate

KEY = "flickr30k_001000092795.npz"
TEXTS = ["Two guys with shaggy hair", "Dog", "A [MASK] stays text ."]


@pytest.fixture(scope="module")
def on_reference(reference, flickr):
    return reference / "model_step_0.pt", reference / "model.json", None, flickr / "img_db"


@pytest.fixture(scope="module")
def model(on_reference):
    return uniter.load(*on_reference, device="cpu")


@torch.no_grad()
def hidden_states(model, ids, key):
    regions = None, None
    if key:
        features, boxes = model.runner.images.img_db[key]
        regions = features[None], torch.cat([boxes, boxes[:, 4:5] * boxes[:, 5:]], 1)[None]
    mask = torch.ones(1, len(ids) + (len(features) if key else 0))
    return model.network.uniter(torch.tensor([ids]), torch.arange(len(ids))[None], *regions, mask)


@pytest.mark.parametrize("batch_size", [1, 10240])
@pytest.mark.parametrize("method", ["token", "word-l2r"])
@torch.no_grad()
def test_score_agrees_with_a_slow_loop(on_reference, bert_vocabulary, batch_size, method):
    model, keys = uniter.load(*on_reference, "cpu", batch_size), [KEY, KEY, None]
    for score, key in zip(model.score(TEXTS, keys, method), keys, strict=True):
        ids, expected = bert_vocabulary.tokenizer.convert_tokens_to_ids(score.tokens), []
        for position, id_ in enumerate(ids):
            end = position + 1
            while method == "word-l2r" and end < len(ids) and score.tokens[end].startswith("##"):
                end += 1
            masked = [101, *ids[:position], *[103] * (end - position), *ids[end:], 102]
            state = hidden_states(model, masked, key)[-1][0, position + 1]
            expected.append(float(model.network.word_head(state).log_softmax(0)[id_]))
        assert 103 not in ids
        assert score.log_probs == pytest.approx(expected, abs=1e-4)
        assert score.pll == pytest.approx(sum(expected), abs=1e-3)


def test_short_captions_score_as_in_eval_mlm(cli, on_reference, flickr, tmp_path):
    flags = [
        "--checkpoint",
        on_reference[0],
        "--model_config",
        on_reference[1],
        "--img_db",
        on_reference[3],
    ]
    cli(
        "eval-mlm", *flags, "--txt_db", flickr / "txt_db", "--output_dir", tmp_path, "--no_shuffled"
    )
    txt_db = TxtTokLmdb(flickr / "txt_db", 7)
    with (tmp_path / "in.csv").open("w", newline="") as file:
        rows = [
            (id_, txt_db[id_]["raw"], f"{txt_db[id_]['image_id']}.jpg") for id_ in txt_db.id2len
        ]
        csv.writer(file, delimiter=";").writerows([("id", "Text", "image"), *rows])
    cli("score", *flags, "--input", tmp_path / "in.csv", "--output", tmp_path / "out.jsonl")
    tokens, lines = read_lines(tmp_path / "tokens.jsonl"), read_lines(tmp_path / "out.jsonl")
    assert [(line["id"], line["Text"], line["image"]) for line in lines] == rows != []
    for line in lines:
        own = [token for token in tokens if token["id"] == line["id"]]
        assert line["tokens"] == [token["token"] for token in own]
        assert line["log_probs"] == pytest.approx(
            [-token["nll"]["image"] for token in own], abs=1e-4
        )


@torch.no_grad()
def test_match_embed_and_attention(model, flickr):
    txt_db = TxtTokLmdb(flickr / "txt_db")
    texts, dataset = (
        [txt_db["0"]["raw"], "Dog"],
        ItmDataset(txt_db, DetectFeatLmdb(flickr / "img_db"), 0),
    )
    expected = model.network(itm_collate([dataset[0]]), "itm", False)[0].softmax(1)[0, 1]
    assert model.match(texts, KEY)[0] == pytest.approx(float(expected), abs=1e-5)

    layers = hidden_states(model, dataset[0][0].tolist(), KEY)
    vectors = model.embed(texts, KEY)[0]
    assert_near(np.concatenate([vectors.tokens, vectors.regions]), layers[-1][0].numpy())
    assert_near(vectors.pooled, model.network.uniter.pooler(layers[-1])[0].numpy())

    attention, last = (
        model.attention(texts, KEY)[0],
        model.network.uniter.encoder.layer[1].attention.self,
    )
    query, key = (part(layers[0][0]).view(-1, 4, 8) for part in (last.query, last.key))
    weights = (torch.einsum("qhd,khd->hqk", query, key) / 8**0.5).softmax(2).mean(0)
    assert_near(attention.weights, weights[1:20, 21:].numpy())
    assert (attention.words[:2], attention.boxes.shape) == (
        ["Two", "young"],
        (len(vectors.regions), 4),
    )
    assert attention.picture().width == 1100


def test_fill_mask_reads_the_image(cli, trained, corpus):
    record = TxtTokLmdb(corpus / "val_db")["0"]
    start, backdrop = record["raw"].rsplit(" ", 1)
    model = uniter.load(trained, img_db=corpus / "img_db")
    (sighted,), (blind,) = model.fill_mask(f"{start} [MASK]", [record["img_fname"], None], top_k=3)
    assert sighted[0].token == backdrop and sighted[0].probability > blind[0].probability
    flags = ["--checkpoint", trained, "--img_db", corpus / "img_db", "--image", record["img_fname"]]
    printed = cli("fill-mask", *flags, "[bold]{{x}}\x1b[2J [mask] on [MASK]")
    assert "[bold]{{x}}\\x1b[2J" in printed and "mask 2" in printed and "with the image" in printed


def test_valse_files_and_foils(cli, trained, corpus, tmp_path):
    txt_db, items = TxtTokLmdb(corpus / "val_db"), {}
    for number in range(0, 40, 2):
        start, backdrop = txt_db[str(number)]["raw"].rsplit(" ", 1)
        items[f"item_{number}"] = {
            "caption": f"{start} {backdrop}",
            "foil": f"{start} {'snow' if backdrop != 'snow' else 'sand'}",
            "image_file": f"val_{number // 2:04}.jpg",
            "mturk": {"caption": 1 if number < 6 else 2, "foil": 0},
        }
    for text in (json.dumps(items), json.dumps(items, indent=4)):
        (tmp_path / "valse.json").write_text(text)
        flags = [
            "--checkpoint",
            trained,
            "--img_db",
            corpus / "img_db",
            "--output",
            tmp_path / "out.jsonl",
        ]
        printed = cli("score", *flags, "--input", tmp_path / "valse.json")
        lines = read_lines(tmp_path / "out.jsonl")
        assert len(lines) == 17 and "3 items" in printed and "100.0%" in printed
        assert all(line["wins"] for line in lines) and not all(line["blind_wins"] for line in lines)


def test_a_photograph_goes_through_the_checkpoints_extractor(cli, make_config, corpus, tmp_path):
    (tmp_path / "photos").mkdir()
    for name in ("val_0000.png", "val_0001.png"):
        (tmp_path / "photos" / name).write_bytes((corpus / "pictures" / name).read_bytes())
    small = ["--grid", 2, "--image_size", 56, "--boxes", corpus / "val_regions.json"]
    cli("prepare-images", tmp_path / "photos", "--output_dir", tmp_path / "img", *small)
    options = {"skip_broken": True}
    dataset = {
        "db": str(corpus / "val_regions.json"),
        "img": str(tmp_path / "img"),
        "options": options,
    }
    config = make_config(
        train_datasets=[dataset | {"tasks": "region_caption"}],
        val_datasets=[],
        tokenizer=str(corpus / "val_db/tokenizer"),
        num_train_steps=2,
    )
    assert "76 broken regions" in cli("pretrain", "--config", config)
    model = uniter.load(tmp_path / "run", img_db=tmp_path / "img")
    photograph = tmp_path / "photos/val_0001.png"
    fresh, stored = model.embed("red sun", [photograph, "val_0001.npz"])
    assert fresh.regions == pytest.approx(stored.regions, abs=5e-3)

    region = json.loads((corpus / "val_regions.json").read_text())[1]["regions"][1]
    box = [region[key] for key in ("x", "y", "width", "height")]
    record = DetectFeatLmdb(tmp_path / "img").arrays("val_0001.npz")
    assert (len(record["features"]), len(model.embed("sun", "val_0001.npz").regions)) == (7, 5)
    assert_near(
        model.runner.images.boxed(photograph, box).features[-1], record["features"][6], 0.02
    )


def test_bad_input_names_the_line_and_writes_nothing(refused, trained, corpus, tmp_path):
    flags = ["--checkpoint", trained, "--img_db", corpus / "img_db"]
    assert "has no [MASK]" in refused("fill-mask", *flags, "the red sun")
    assert "is empty" in refused("fill-mask", *flags, " ")
    for row, expected in (
        ({"text": ""}, "is empty"),
        ({"text": "sun " * 63}, "has 65 tokens with CLS and SEP, but the model has 64"),
        ({"text": "sun", "image": "nowhere.npz"}, "neither a key"),
        ({"text": "sun", "image": str(corpus / "micro.json")}, "trained on imported features"),
    ):
        source = write_json(tmp_path / "in.jsonl", {"text": "sun", "image": "val_0001"})
        source.write_text(f"{source.read_text()}\n\n{json.dumps(row)}\n")
        message = refused("score", *flags, "--input", source, "--output", tmp_path / "out.jsonl")
        assert "in.jsonl, line 3" in message and expected in message
    assert list(tmp_path.iterdir()) == [source]
    with pytest.raises(InputError, match="trained with itm"):
        uniter.load(trained).match("sun", None)
