import csv
import gzip
import json

import numpy as np
import pytest
import torch

import uniter
from tests.conftest import scenes_config
from tests.data.test_masking_schemes import FAMILIES, vocabulary_of
from tests.support import ROOT, launch, opened, read_json, read_lines, write_images
from uniter.checkpoints.restore import restore_model
from uniter.config.commands import AblationOptions
from uniter.demo.scenes import HEIGHT, WIDTH
from uniter.evaluation.ablation.inputs import read_phrases
from uniter_data import DetectFeatLmdb, InputError, TxtTokLmdb, mlm_collate, mrc_collate
from uniter_data.datasets.pretraining.ablation import Phrases
from uniter_data.readers.images import ImageRef
from uniter_data.readers.options import ReadOptions
from uniter_data.readers.phrases import GroundedPhrase, open_phrases
from uniter_data.storage.image_layout import norm_boxes

pytestmark = pytest.mark.slow


def write_lines(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@pytest.fixture(scope="module")
def rows(corpus):
    """Each thing of each scene, in pixels."""
    txt_db = TxtTokLmdb(corpus / "val_db")
    return [
        {
            "image": f"{scene['id']}.png",
            "text": txt_db[txt_db.img2txts[f"{scene['id']}.npz"][0]]["raw"],
            "phrase": r["phrase"].removeprefix("the "),
            "boxes": [[r["x"], r["y"], r["x"] + r["width"], r["y"] + r["height"]]],
            **{"width": WIDTH, "height": HEIGHT, "side": side, "mrfr": 1},
        }
        for scene in read_json(corpus / "val_regions.json")
        if len({r["phrase"] for r in scene["regions"]}) == 2
        for side, r in zip(("left", "right"), scene["regions"])
    ]


@pytest.fixture(scope="module")
def with_heads(trained, corpus, tmp_path_factory):
    run = tmp_path_factory.mktemp("heads") / "run"
    keys = {"checkpoint": str(trained), "val_datasets": [], "num_train_steps": 60}
    return uniter.pretrain(scenes_config(corpus, run, ["mlm", "mrfr", "mrckl"], **keys)).path


@pytest.fixture
def flags(corpus, rows, tmp_path):
    return ["--img_db", corpus / "img_db", "--input", write_lines(tmp_path / "in.jsonl", rows)]


@torch.no_grad()
def plain_loop(run, img_db, rows):
    """One phrase at a time, through UNITER's padded batches."""
    restored = restore_model(run)
    model, vocabulary = restored.model, restored.description.vocabulary
    images = {row["image"]: img_db.get_dump(row["image"][:-3] + "npz") for row in rows}
    mean = torch.tensor(np.concatenate([each["features"] for each in images.values()])).mean(0)
    losses = {}
    for row in rows:
        names = ("features", "norm_bb", "soft_labels")
        features, boxes, labels = (torch.tensor(images[row["image"]][name]) for name in names)
        positions = torch.cat([boxes, boxes[:, 4:5] * boxes[:, 5:]], 1)
        ids = torch.tensor(vocabulary.tokenizer(row["text"])["input_ids"])
        first = 1 + row["text"][: row["text"].index(row["phrase"])].count(" ")
        in_phrase = torch.isin(torch.arange(len(ids)), torch.tensor([first, first + 1]))
        attended, best = torch.ones(len(ids) + 3, dtype=torch.long), 1 + (row["side"] == "right")
        hidden = {"none": [], "object": [0, best], "elsewhere": [0, 3 - best], "all": [0, 1, 2]}
        for name, regions in hidden.items():
            shown = features.clone()
            shown[regions] = mean
            masked, targets = ids.masked_fill(in_phrase, vocabulary.mask), ids.where(in_phrase, -1)
            batch = mlm_collate([(masked, shown, positions, attended, targets)])
            losses.setdefault(("words", name, "nll"), []).extend(model(batch, "mlm").tolist())
        every = ~torch.isin(ids, torch.tensor([vocabulary.cls, vocabulary.sep]))
        is_masked = torch.isin(torch.arange(3), torch.tensor(hidden["object"]))
        is_target = torch.cat([ids < 0, is_masked])
        for name, words in {"none": ids < 0, "phrase": in_phrase, "all": every}.items():
            item = ids.masked_fill(words, vocabulary.mask), features, positions, labels, attended
            batch = mrc_collate([(*item, is_masked, is_target)])
            divergence = model(batch, "mrckl")[1].sum()
            error = (model(batch, "mrfr", compute_loss=False)[1] - features[best]).square().mean()
            losses.setdefault(("regions", name, "mrckl"), []).append(divergence.item())
            losses.setdefault(("regions", name, "mrfr"), []).append(error.item())
    return {key: np.mean(values) for key, values in losses.items()}


def figures(folder, keys):
    metrics = read_json(folder / "metrics.json")
    return {(side, name, loss): metrics[side][name][loss] for side, name, loss in keys}


def test_it_agrees_with_a_plain_loop_on_one_and_two_ranks(
    cli, with_heads, corpus, rows, flags, horovod, tmp_path
):
    expected = plain_loop(with_heads, DetectFeatLmdb(corpus / "img_db"), rows)
    flags = ["--checkpoint", with_heads, *flags, "--batch_size", 200, "--output_dir"]
    cli("ablate", *flags, tmp_path / "one")
    launch("horovodrun", 2, ROOT / "scripts/ablate.py", *flags, tmp_path / "two")
    assert len(expected) == 10
    assert figures(tmp_path / "one", expected) == pytest.approx(expected, abs=1e-4)
    assert read_lines(tmp_path / "one/phrases.jsonl")[0]["record_mrfr"] == 1
    moved = write_lines(tmp_path / "moved", [row | {"boxes": [0, 0, 9, 9]} for row in rows])
    cli("ablate", *flags, tmp_path / "other", "--input", moved)
    cli("compare", *(tmp_path / n for n in ("one", "two", "other")), "--output_dir", tmp_path / "c")
    with (tmp_path / "c/differences.csv").open() as file:
        differences = list(csv.DictReader(file))
    assert len(differences) == 14 and {row["group"] for row in differences} == {"two"}
    assert all(abs(float(row[key])) < 1e-6 for row in differences for key in ("difference", "low"))
    assert (tmp_path / "two/results.csv").read_text() == (tmp_path / "one/results.csv").read_text()


def test_the_named_shape_costs_far_more_than_another(
    cli,
    trained,
    corpus,
    rows,
    flags,
    browser,
    tmp_path,
):
    flags = ["--checkpoint", trained, *flags, "--output_dir", out := tmp_path / "out"]
    more = ["--overlap", 0.5, 0, 1, "--group_by", "Side", "--image_dir", corpus / "pictures"]
    assert "only words are predicted" in cli("ablate", *flags, *more)
    metrics = read_json(out / "metrics.json")
    words = metrics["words"]
    assert "regions" not in metrics and words["none"]["tokens"] == 2 * len(rows)
    assert [figures["hidden_regions"] for figures in words.values()] == [0, 2, 2, 3]
    assert words["object"]["cost"]["low"] > 3 * max(words["elsewhere"]["cost"]["high"], 0.3)
    assert metrics["object_over_elsewhere"]["phrases"] == len(rows)
    curve = [each["words"]["object"]["nll"] for each in metrics["overlaps"]]
    assert curve == pytest.approx([words[name]["nll"] for name in ("object", "object", "none")])
    left = [
        line["nll"]["all"] for line in read_lines(out / "phrases.jsonl") if line["side"] == "left"
    ]
    assert metrics["groups"]["Side"]["left"]["words"]["all"]["nll"] == pytest.approx(np.mean(left))
    for width in (390, 1280):
        page = opened(browser, out / "report.html", width)
    assert page.locator(".photo img").count() == page.locator(".hidden").count() == 24

    cli("ablate", *flags)
    assert not any(out.glob("breakdown*")) and not any(out.glob("overlaps*"))


def test_refusals(refused, cli, make_config, trained, flags, tmp_path):
    command = ["ablate", *flags, "--output_dir", tmp_path / "out", "--checkpoint"]
    assert "from 0 to 1" in refused(*command, trained, "--overlap", 50)
    assert "Did you mean 'side'" in refused(*command, trained, "--group_by", "sides")
    cli("pretrain", "--config", make_config(tasks=["blind_mlm"], num_train_steps=1))
    assert "text alone" in refused(*command, tmp_path / "run")
    row = {"image": "other.jpg", "text": "a star", "phrase": "star", "boxes": [0, 0, 1, 1]}
    assert "image absent: 1" in refused(
        *command, trained, "--input", write_lines(tmp_path / "x", [row])
    )
    assert not (tmp_path / "out").exists()


def read(path):
    return list(open_phrases(path, ReadOptions(), lambda image: True)[1])


@pytest.mark.parametrize(
    "text",
    [
        '{"image": "a.jpg", "text": "A cat, a dog", "phrase": "a dog", '
        '"boxes": [[0.1, 0.2, 0.5, 1]]}',
        '[{"Image": "a.jpg", "Caption": "A cat, a dog", "Phrase": "A  Dog", '
        '"box": [0.1, 0.2, 0.5, 1]}]',
        '{"image": "a.jpg", "text": "A cat, a dog", "phrase": "a dog", "width": 200, "height": 50, '
        '"boxes": [{"xmin": 20, "ymin": 10, "xmax": 100, "ymax": 50}]}',
        'image,text,phrase,boxes\na.jpg,"A cat, a dog",a dog,"[[0.1, 0.2, 0.5, 1.0]]"\n,,,\n',
        'image,text,phrase,boxes\na.jpg,"A cat, a dog",a dog,"[array([.1, .2, 5e-1, 1.])]"\n',
        "My phrases\n\nIMAGE\tText\tPhrase\tBoxes\tWidth\tHeight\r\n"
        "a.jpg\tA cat, a dog\ta dog\t20 10 100 50\t200\t50\r\n",
        "image;text;phrase;x1;y1;x2;y2\na.jpg;A cat, a dog;a dog;0,1;0,2;0,5;1\n",
    ],
)
def test_tables_as_people_save_them(text, tmp_path):
    (tmp_path / "phrases").write_text(text, newline="")
    (phrase,) = (each for each in read(tmp_path / "phrases") if isinstance(each, GroundedPhrase))
    assert (phrase.image.name, phrase.span) == ("a.jpg", (7, 12))
    np.testing.assert_allclose(phrase.boxes, [[0.1, 0.2, 0.5, 1]])


def test_unclear_rows(tmp_path):
    row = {"image": "a", "text": "a dog and a dog", "phrase": "a dog", "boxes": [0, 0, 1, 1]}
    changes = [{"start": 10}, {}, {"phrase": "do"}, {"boxes": [[0, 0, 1, 1, 0.9]]}, {"boxes": []}]
    placed, *others = read(write_lines(tmp_path / "a", [row | change for change in changes]))
    assert placed.span == (10, 15)
    moved = [{"text": " A dog and a dog", "start": start} for start in ("1.0", 2)]
    placed, misplaced = read(write_lines(tmp_path / "a", [row | change for change in moved]))
    assert placed.span == (0, 5) and "`start`" in misplaced.problem
    for event, cause in zip(
        others, ["2 times", "not among", "four numbers", "without a box"], strict=True
    ):
        assert cause in str(event)
    for boxes, cause in (([5, 5, 90, 90], "in pixels"), ([0.5, 0.5, 0.2, 0.2], "corners")):
        with pytest.raises(InputError, match=cause):
            read(write_lines(tmp_path / "b", [row | {"boxes": boxes, "start": 0}]))


def test_entities_folders_give_the_published_boxes(shared, bert_vocabulary, tmp_path):
    folder = shared / "finetuning/data/formats/flickr30k_entities"
    phrases = [each for each in read(folder) if isinstance(each, GroundedPhrase)]
    lines = gzip.decompress((folder.parent.parent / "entities/train.jsonl.gz").read_bytes())
    published = {
        f"{image['flickr_id']}.jpg": image for image in map(json.loads, lines.splitlines())
    }
    names = sorted({each.image.name for each in phrases})
    expected = [
        (name, each["text"].lower(), sorted(published[name]["boxes"][n] for n in each["boxes"]))
        for name in names
        for each in published[name]["phrases"]
    ]
    sizes = {name: [published[name]["width"], published[name]["height"]] * 2 for name in names}
    found = [
        (p.image.name, p.phrase.lower(), sorted((p.boxes * sizes[p.image.name]).round().tolist()))
        for p in phrases
    ]
    assert sorted(found) == sorted(expected) and len(names) == 5

    arrays = {"features": np.ones((1, 64)), "norm_bb": norm_boxes(np.array([[0, 0, 1, 1.0]]))}
    keys = [published[name]["image"][:-3] + "npz" for name in names]  # as Flickr8k names them
    (tmp_path / "list").write_text("\n".join(published[name]["image"] for name in names[:2]))
    images = write_images(tmp_path / "img", dict.fromkeys(keys, arrays))
    paths = {"input": folder, "img_db": images, "images": tmp_path / "list", "output_dir": tmp_path}
    job = AblationOptions(checkpoint=[], **paths)
    listed = read_phrases(
        job, ReadOptions(), DetectFeatLmdb(images), bert_vocabulary, True
    ).examples
    assert [each.image for each in listed] == [
        keys[names.index(each.image.name)] for each in phrases if each.image.name in names[:2]
    ]


@pytest.mark.parametrize("family", FAMILIES[:3])
def test_a_grids_cells_and_a_phrases_tokens(family, tmp_path):
    cells = [[x, y, x + 1, y + 1] for y in range(3) for x in range(3)]
    boxes = {"grid.npz": np.array([[0, 0, 3, 3], *cells]) / 3}
    boxes["detected.npz"] = boxes["grid.npz"][:-1]
    arrays = {
        k: {"features": np.ones((len(b), 4)), "norm_bb": norm_boxes(b)} for k, b in boxes.items()
    }
    img_db, vocabulary = (
        DetectFeatLmdb(write_images(tmp_path / "img", arrays)),
        vocabulary_of(family),
    )
    box, text = np.array([[0, 0, 0.9, 0.4]]), "Look, (two unicyclists), again."
    phrase = GroundedPhrase("", ImageRef(""), text, (7, 22), box, {})
    phrases = Phrases([(phrase, key) for key in boxes], img_db, vocabulary)
    hidden = [np.flatnonzero(phrases.hidden(n, "object", 0.5)).tolist() for n in (0, 1)]
    assert hidden == [[0, 1, 2, 3], [0]]
    assert np.flatnonzero(phrases.hidden(0, "elsewhere", 0.5)).tolist() == [0, 7, 8, 9]
    example = phrases.examples[0]
    assert vocabulary.decode(example.input_ids[example.places].tolist()) == "two unicyclists"
