"""The published raw formats give UNITER's records."""

import gzip
import json
import os
import pickle
import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from tests.prepare.support import SMALL
from tests.support import image_arrays, read_json, read_lines, write_images, write_json
from uniter_data import DetectFeatLmdb, ReDataset, ReTxtTokLmdb, TxtTokLmdb, VcrTxtTokLmdb
from uniter_data.prepare.downstream.answers import normalise_answer

pytestmark = pytest.mark.slow


@pytest.fixture
def formats(original):
    return original.formats


@pytest.fixture
def prepare(cli, tmp_path):
    def run(task, *args, kind=TxtTokLmdb):
        run.said = cli("prepare-task", task, *args, "--output_dir", tmp_path / "db", "--overwrite")
        run.db = kind(tmp_path / "db", -1)
        return {id_: run.db[id_] for id_ in run.db.caption_ids}

    return run


def write_lines(file, rows):
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return file


def test_answers_take_the_official_form(formats):
    expected = read_json(formats / "vqa_expected.json")["normalised"]
    assert len(expected) == 200 and {a: normalise_answer(a) for a in expected} == expected
    table = read_json(formats / "vqa_contractions.json")
    for word in {*table, *table.values(), "well", "were", "its", "shed", "shell", "wed", "lets"}:
        assert normalise_answer(word) == table.get(word.lower(), word.lower())


@given(st.text("ab1 ,.-/'?", max_size=12))
def test_a_normal_answer_has_single_spaces_and_no_marks(answer):
    normal = normalise_answer(answer)
    assert normal == " ".join(normal.split()) and not set(normal) & set(",-/?")


def test_vqa_targets(prepare, formats, tmp_path):
    files = formats / "vqa_annotations.json", formats / "vqa_questions.json"
    listed = "--answers", formats / "ans2label.json"
    records = prepare("vqa", *files, *listed, "--image_prefix", "coco_val2014")
    (expected,) = (
        v for k, v in read_json(formats / "vqa_expected.json").items() if k != "normalised"
    )
    assert {id_: record["target"] for id_, record in records.items()} == expected
    assert records["413918000"]["img_fname"] == "coco_val2014_000000413918.npz"
    assert read_json(tmp_path / "db/ans2label.json") == read_json(formats / "ans2label.json")

    header = {"info": {"year": 2017}, "data_subtype": "test-dev2015", **read_json(files[1])}
    (tmp_path / "q.json.gz").write_bytes(gzip.compress(json.dumps(header, indent=1).encode()))
    record = prepare("vqa", tmp_path / "q.json.gz")["413918000"]
    assert "target" not in record and record["img_fname"] == "coco_test2015_000000413918.npz"

    img_db = write_images(tmp_path / "img", {"COCO_val2014_000000081308.npz": image_arrays(3)})
    (record,) = prepare("vqa", *files, "--min_count", 2, "--img_db", img_db).values()
    assert record["question_id"] == 81308004 and "49 left out" in prepare.said


def test_vqa_refusals(refused, formats, tmp_path):
    def refusal(*args):
        return refused("prepare-task", "vqa", *args, "--output_dir", tmp_path / "db")

    questions, annotations = formats / "vqa_questions.json", formats / "vqa_annotations.json"
    assert "--image_prefix" in refusal(questions)
    assert "has no questions" in refusal(annotations)
    assert "--min_count" in refusal(questions, annotations, "--min_count", 99)
    gap = write_json(tmp_path / "gap.json", {"yes": 0, "no": 2})
    assert "without gaps" in refusal(questions, annotations, "--answers", gap)
    other = write_json(tmp_path / "other.json", [{"question_id": 1, "answers": ["yes"]}])
    assert "one split" in refusal(questions, other, "--min_count", 1, "--image_prefix", "vg")
    assert "takes no --regression" in refusal(questions, "--regression")
    assert not (tmp_path / "db").exists()


@pytest.mark.parametrize(
    ("name", "count", "id_", "key", "label"),
    [
        ("snli_ve.jsonl", 16, "2248275918.jpg#2r1c", "flickr30k_002248275918.npz", 0),
        ("snli_ve_old_field.jsonl", 5, "555378351.jpg#2r1e", "flickr30k_000555378351.npz", 1),
        ("esnlive.csv", 30, "2727062058.jpg#2r1n", "flickr30k_002727062058.npz", 2),
    ],
)
def test_entailment_files(prepare, formats, bert_vocabulary, name, count, id_, key, label):
    records = prepare("ve", formats / name)
    record = records[id_]
    assert (len(records), record["img_fname"]) == (count, key)
    assert record["target"] == {"labels": [label], "scores": [1.0]}
    hypothesis = record.get("sentence2") or record["hypothesis"]
    assert record["input_ids"] == bert_vocabulary.encoder([hypothesis])[0]


def test_plain_snli(prepare, refused, tmp_path):
    row = {"captionID": "12.jpg#3", "sentence1": "Never read.", "sentence2": "A dog."}
    labels = {"a": "Neutral", "b": "-", "c": "", "d": "maybe"}
    rows = [row | {"pairID": id_, "gold_label": label} for id_, label in labels.items()]
    rows += [rows[0], rows[0] | {"pairID": "e", "captionID": "vg_len12"}]
    records = prepare("ve", write_lines(tmp_path / "snli.jsonl", rows))
    assert list(records) == ["a", "c"] and "target" not in records["c"]
    assert records["a"]["img_fname"] == "flickr30k_000000000012.npz"
    assert "Read 6: 2 used + 4 left out" in prepare.said
    numbered = write_lines(tmp_path / "hub.jsonl", [row | {"pairID": "a", "label": 0}])
    assert "Spell them out" in refused(
        "prepare-task", "ve", numbered, "--output_dir", tmp_path / "x"
    )


@pytest.mark.parametrize(
    ("task", "head"), [("ve", "ve"), ("nlvr2", "nlvr2_paired"), ("vcr", "vcr")]
)
def test_uniters_records_come_back_from_their_raw_fields(prepare, original, task, head, tmp_path):
    kind = VcrTxtTokLmdb if task == "vcr" else TxtTokLmdb
    db = kind(original.txt_db(head), -1)
    expected = {id_: db[id_] for id_ in db.caption_ids}
    names = {"qa_target": "answer_label", "qar_target": "rationale_label"}
    made = ("input_ids", "img_fname", "target", "image_id")
    rows = [
        {names.get(k, k): v for k, v in r.items() if not k.startswith(made)}
        for r in expected.values()
    ]
    raw = write_lines(tmp_path / "raw.json", rows)
    records = prepare(task, raw, "--img_db", original.img_db(head), kind=kind)
    assert all(record.items() <= records[id_].items() for id_, record in expected.items())
    for file in original.txt_db(head).glob("*.json"):
        assert file.name == "meta.json" or read_json(tmp_path / "db" / file.name) == read_json(file)
    assert (tmp_path / "db/id2len.json").exists() == (task != "vcr")


def test_nlvr2_with_and_without_its_images(prepare, refused, formats, tmp_path):
    records = prepare("nlvr2", formats / "nlvr2_dev.json")
    assert len(records) == 41 and records["dev-850-0-0"]["target"] == 0
    assert records["dev-850-0-0"]["img_fname"] == [f"nlvr2_dev-850-0-img{n}.npz" for n in (0, 1)]
    stored = [f"dev-850-{name}.npz" for name in ("0-img0", "0-img1", "2-img0")]
    img_db = write_images(tmp_path / "img", dict.fromkeys(stored, image_arrays(3)))
    records = prepare("nlvr2", formats / "nlvr2_dev.json", "--img_db", img_db)
    assert {tuple(record["img_fname"]) for record in records.values()} == {tuple(stored[:2])}
    assert "lacks nlvr2_dev-850-2-img1.npz" in prepare.said
    rows = [
        {"identifier": "t-1-0-0", "sentence": "Two."},
        {"identifier": "t-1-0-1", "sentence": "One.", "label": True},
    ]
    records = prepare("nlvr2", write_lines(tmp_path / "t.json", rows))
    assert [record["target"] for record in records.values()] == [None, 1]


def test_referring_records_are_uniters(prepare, original, tmp_path):
    folder = original.txt_db("re_mlp1")
    parts = {n: read_json(folder / f"{n}.json") for n in ("images", "annotations", "categories")}
    order = {"iid_to_ann_ids": {image["id"]: image["ann_ids"] for image in parts["images"]}}
    files = [write_json(tmp_path / "order.json", order), folder / "refs.json"]
    files.append(write_json(tmp_path / "instances.json", parts))
    images = "--img_db", original.img_db("re_mlp1")
    records, db = prepare("referring", *files, *images, kind=ReTxtTokLmdb), ReTxtTokLmdb(folder)
    assert list(records) == list(db.caption_ids)
    assert all(db[id_].items() <= record.items() for id_, record in records.items())
    for name in ("refs.json", "images.json", "id2len.json"):
        assert read_json(tmp_path / "db" / name) == read_json(folder / name)
    assert not (tmp_path / "db/txt2img.json").exists()
    with pytest.raises(AssertionError, match="in another order"):
        prepare("referring", *files[1:], *images)


class Hostile:
    def __reduce__(self):
        return os.mkdir, (self.folder,)


def test_a_pickle_of_refs_runs_no_code(refused, formats, tmp_path):
    hostile = Hostile()
    hostile.folder = str(tmp_path / "ran")
    instances, output = formats / "refcoco_layout/instances.json", ("--output_dir", tmp_path / "db")
    for content, cause in (
        (pickle.dumps([hostile], 2), "could run code"),
        (b"(lp0\n(d", "neither"),
    ):
        (tmp_path / "refs.p").write_bytes(content)
        assert cause in refused(
            "prepare-task", "referring", tmp_path / "refs.p", instances, *output
        )
    assert not (tmp_path / "ran").exists()
    assert "one file of refs" in refused("prepare-task", "referring", instances, *output)


def test_a_users_file_in_a_text_database_is_never_replaced(prepare, refused, formats, tmp_path):
    prepare("ve", formats / "snli_ve.jsonl")
    (tmp_path / "db/images.json").write_text("mine")
    again = "prepare-task", "ve", formats / "snli_ve.jsonl", "--output_dir", tmp_path / "db"
    assert "images.json" in refused(*again, "--overwrite")


def test_referring_boxes_from_photographs(cli, prepare, formats, shared, tmp_path):
    files = formats / "refcoco_layout/refs(unc).p", formats / "refcoco_layout/instances.json"
    instances, photos = read_json(files[1]), tmp_path / "photos"
    photos.mkdir()
    for image in instances["images"][1:]:
        shutil.copyfile(
            shared / "data/flickr8k/images" / image["file_name"], photos / image["file_name"]
        )
    flags = *SMALL, "--output_dir", tmp_path / "img"
    said = cli("prepare-images", photos, "--boxes", files[1], *flags)
    assert "9 used + 1 left out" in said and (tmp_path / "img/feat_numbb100").is_dir()
    splits = ",".join({ref["split"] for ref in pickle.loads(files[0].read_bytes())})
    assert len(prepare("referring", *files, "--split", splits, kind=ReTxtTokLmdb)) == 88
    prepare("referring", *files, "--split", splits, "--img_db", tmp_path / "img", kind=ReTxtTokLmdb)
    dataset = ReDataset(prepare.db, DetectFeatLmdb(tmp_path / "img"))
    for index in range(len(dataset)):
        *_, boxes, _, _, (target,) = dataset[index]
        size = np.tile(dataset.image_sizes[index], 2)
        assert boxes[target, [0, 1, 4, 5]].numpy() * size == pytest.approx(
            dataset.true_boxes[index], abs=1.5
        )
    assert "Nothing here" in cli("check", "--txt_db", tmp_path / "db", "--img_db", tmp_path / "img")


def test_a_vcr_tag_is_no_unknown_word(prepare, tmp_path):
    (tokenizer := tmp_path / "tokenizer").mkdir()
    (tokenizer / "vocab.txt").write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\nwho")
    (tokenizer / "tokenizer_config.json").write_text('{"tokenizer_class": "BertTokenizer"}')
    row = {"annot_id": "val-0", "img_fn": "a.jpg", "objects": ["person"], "question": ["who", [0]]}
    choices = dict.fromkeys(("answer_choices", "rationale_choices"), [["who"]] * 4)
    file = write_lines(tmp_path / "val.jsonl", [row | choices])
    records = prepare("vcr", file, "--tokenizer", tokenizer, kind=VcrTxtTokLmdb)
    assert records["val-0"]["input_ids"] == [5, 6] and "are unknown" not in prepare.said


def test_vcr_from_photographs(cli, prepare, refused, formats, bert_vocabulary, tmp_path):
    rows, photos = read_lines(formats / "vcr.jsonl"), tmp_path / "photos"
    for row in rows:
        (photos / row["img_fn"]).parent.mkdir(parents=True)
        Image.effect_noise((96, 40), 60).save(photos / row["img_fn"])
    making = "prepare-images", photos, *SMALL
    boxes = "--boxes", formats / "vcr.jsonl", "--output_dir", tmp_path / "gt"
    assert "--metadata_dir" in refused(*making, *boxes)
    cli(*making, *boxes, "--metadata_dir", formats / "vcr_metadata")
    cli(*making, "--output_dir", tmp_path / "det")
    both = "--img_db", f"{tmp_path}/gt;{tmp_path}/det"
    record = prepare("vcr", formats / "vcr.jsonl", *both, kind=VcrTxtTokLmdb)["train-0"]
    does, rest = bert_vocabulary.encoder(["Does", "feel comfortable ?"])
    assert record["input_ids"] == [*does, 28998, *rest]
    assert (record["qa_target"], record["qar_target"]) == (1, 1)
    stem = "3015_CHARLIE_ST_CLOUD_00.23.57.935-00.24.00.783@0.npz"
    assert record["img_fname"] == [f"vcr_gt_train_{stem}", stem]
    metadata = read_json(formats / "vcr_metadata" / rows[0]["metadata_fn"])
    expected = np.array(metadata["boxes"])[:, :4] / ([metadata["width"], metadata["height"]] * 2)
    stored = DetectFeatLmdb(tmp_path / "gt").regions(record["img_fname"][0])
    assert stored.boxes[:, :4] == pytest.approx(expected, abs=1e-3)
    for folder in ("gt", "det"):
        assert "Nothing here" in cli(
            "check", "--txt_db", tmp_path / "db", "--img_db", tmp_path / folder
        )
    fewer = write_lines(tmp_path / "fewer.jsonl", [rows[0] | {"objects": ["person"] * 3}])
    assert "has 4 boxes" in refused(
        "prepare-task", "vcr", fewer, *both, "--output_dir", tmp_path / "x"
    )


@pytest.mark.parametrize("spelled", [float, str])
def test_cocos_numbers_as_converters_write_them(prepare, formats, tmp_path, spelled):
    refs, clean = (formats / "refcoco_layout" / name for name in ("refs(unc).p", "instances.json"))
    expected = prepare("referring", refs, clean, "--split", "train")
    converted = json.loads(clean.read_text(), parse_int=spelled, parse_float=spelled)
    converted = write_json(tmp_path / "instances.json", converted)
    assert prepare("referring", refs, converted, "--split", "train") == expected
