"""Python's calls, unlabelled data, and bad input."""

import csv
import shutil

import numpy as np
import pytest
import torch

import uniter
from tests.support import (
    assert_near,
    image_arrays,
    logged,
    read_json,
    write_images,
    write_json,
)
from uniter_data import DetectFeatLmdb, InputError, TxtTokLmdb, TxtTokLmdbWriter, VcrTxtTokLmdb
from uniter_data.storage.joined_images import joined
from uniter_model.backbone import UniterModel

pytestmark = pytest.mark.slow


def loaded(original, head, checkpoint=None, **options):
    img_db = original.img_db(head).split(";")[0]
    return uniter.load(
        checkpoint or original.checkpoint(head), original.model_config, img_db=img_db, **options
    )


def first_record(original, head, kind=TxtTokLmdb):
    db = kind(original.txt_db(head), -1)
    return db[db.caption_ids[0]]


def test_asking_and_verifying(original):
    record, listed = first_record(original, "vqa"), original.formats / "ans2label.json"
    answer = loaded(original, "vqa", answers=listed).ask(record["question"], record["img_fname"])
    assert answer.answer == read_json(original.folder / "predictions/vqa.json")[0]["answer"]
    with pytest.raises(InputError, match="answers="):
        loaded(original, "vqa").ask(record["question"], record["img_fname"])
    record = first_record(original, "ve")
    assert (
        loaded(original, "ve").predict(record["sentence2"], record["img_fname"]).label
        == "entailment"
    )
    for head in ("nlvr2_paired", "nlvr2_paired_attn", "nlvr2_triplet"):
        record, model = first_record(original, head), loaded(original, head)
        expected = original.values(head)["out.scores"][0].softmax(0)[1]
        assert_near(
            model.verify(record["sentence"], *record["img_fname"]).probability, float(expected)
        )
    with pytest.raises(InputError, match="right image"):
        model.verify("Two dogs.", record["img_fname"][0], None)
    with pytest.raises(InputError, match="verify"):
        model.predict("Two dogs.", record["img_fname"][0])


def test_ranking_finding_and_choosing(original):
    keys, record = (
        list(read_json(original.txt_db("itm") / "img2txts.json")),
        first_record(original, "itm"),
    )
    for name, checkpoint in (("matrix", None), ("matrix_zero_shot", original.pretrained)):
        ranked = loaded(original, "itm", checkpoint).rank(record["raw"], keys)
        scores, order = original.values("itm")[f"out.{name}"][0].sort(descending=True)
        assert [each.image for each in ranked] == [keys[index] for index in order]
        assert_near([each.score for each in ranked], scores.tolist())

    record = first_record(original, "re_mlp2")
    found = loaded(original, "re_mlp2").find(record["sent"], record["img_fname"])
    expected = original.values("re_mlp2")["out.scores"][0].softmax(0)[: len(found.boxes)]
    assert_near(found.probabilities.tolist(), expected.tolist())
    assert (np.asarray(found.picture()) == (255, 0, 179)).all(2).any()

    record = first_record(original, "vcr", VcrTxtTokLmdb)
    stored = zip(map(DetectFeatLmdb, original.img_db("vcr").split(";")), record["img_fname"])
    image = joined(*(img_db.regions(key) for img_db, key in stored))
    question = " ".join(map(str, record["question"]))
    texts = question, record["answer_choices"], image, record["rationale_choices"]
    chosen = loaded(original, "vcr").choose(*texts, objects=record["objects"])
    expected = original.values("vcr")["out.scores_test"][0].view(5, 4).softmax(1)
    assert_near(chosen.answer_probabilities, expected[0].tolist())
    assert_near(chosen.rationale_probabilities, expected[1 + chosen.answer].tolist())


def test_uniters_run_folder_tells_its_answers_and_image_types(cli, original, tmp_path):
    (tmp_path / "ckpt").mkdir(), (tmp_path / "log").mkdir()
    shutil.copyfile(original.formats / "ans2label.json", tmp_path / "ckpt/ans2label.json")
    write_json(tmp_path / "log/hps.json", {"use_img_type": False})
    files = {h: tmp_path / f"ckpt/{h}.pt" for h in ("vqa", "nlvr2_paired")}
    for head, file in files.items():
        torch.save(original.weights(head), file)
    cli(*original.predicting("vqa", tmp_path / "a", files["vqa"])[:-2], "--save_logits")
    logits = np.load(tmp_path / "a/logits.npz")["238177000"]
    assert logits.dtype == np.float16
    assert_near(torch.tensor(logits).float(), original.values("vqa")["out.scores"][0], 1e-2)
    record = first_record(original, "nlvr2_paired")
    verdict = loaded(original, "nlvr2_paired", files["nlvr2_paired"]).verify(
        record["sentence"], *record["img_fname"]
    )
    untyped = original.values("nlvr2_paired")["out.scores_without_img_type"]
    assert_near(verdict.probability, float(untyped[0].softmax(0)[1]))


@pytest.mark.parametrize("head", ["vqa", "nlvr2_triplet"])
def test_records_without_labels_are_predicted_but_not_trained_on(
    cli, refused, original, head, tmp_path
):
    source = TxtTokLmdb(original.txt_db(head), -1)
    for name, labelled in (("none", 0), ("some", 10)):
        with TxtTokLmdbWriter(tmp_path / name, source.vocabulary) as writer:
            for number, id_ in enumerate(source.caption_ids):
                writer.add(id_, **source[id_] | ({} if number < labelled else {"target": None}))
        cli(*original.predicting(head, tmp_path / f"of_{name}", txt_db=tmp_path / name))
    (none,), (some,) = (tmp_path.glob(f"of_{name}/predictions.*") for name in ("none", "some"))
    assert none.read_text() == some.read_text() and not none.with_name("metrics.json").exists()
    assert read_json(some.with_name("metrics.json"))["labelled"] == 10
    config = write_json(
        tmp_path / "c.json", original.config(head, tmp_path / "run", num_train_steps=1)
    )
    training = "finetune", "--task", head.partition("_")[0], "--config", config, "--train_txt_db"
    assert "only for predicting" in refused(*training, tmp_path / "none")
    assert "6 examples without a label" in cli(
        *training, tmp_path / "some", "--allow_validation_overlap"
    )


def test_a_database_with_its_own_answer_list_is_numbered_anew(cli, original, tmp_path):
    for name, answers in (("train", ["yes", "no", "red"]), ("val", ["red", "red", "blue"])):
        with (tmp_path / f"{name}.csv").open("w", newline="") as file:
            rows = [(n, 238177, f"Is it {name}?", answer) for n, answer in enumerate(answers)]
            csv.writer(file).writerows([("question_id", "image_id", "question", "answer"), *rows])
        data = "--img_db", original.img_db("vqa"), "--output_dir", tmp_path / name, "--min_count", 1
        cli("prepare-task", "vqa", tmp_path / f"{name}.csv", *data)
    keys = {"train_txt_dbs": [str(tmp_path / "train")], "num_train_steps": 1}
    keys |= dict.fromkeys(["val_txt_db", "test_txt_db"], str(tmp_path / "val"))
    config = write_json(tmp_path / "c.json", original.config("vqa", tmp_path / "run", **keys))
    cli("finetune", "--task", "vqa", "--config", config)
    metrics = read_json(tmp_path / "run/test/metrics.json")
    assert metrics["conditions"]["majority"]["acc"] == 0  # yes has the number that red has there
    assert metrics["acc"] == logged(tmp_path / "run", "val")[0]["acc"]
    cli("export", "--checkpoint", tmp_path / "run", "--output_dir", tmp_path / "out")
    assert read_json(tmp_path / "out/ckpt/ans2label.json") == {"yes": 0, "no": 1, "red": 2}


def test_bad_input_gets_one_message(refused, original, tmp_path):
    def predicting(head, *flags, **other):
        return refused(*original.predicting(head, tmp_path / "out", **other), *flags)

    def training(head, task, **keys):
        config = write_json(tmp_path / "c.json", original.config(head, tmp_path / "run", **keys))
        return refused("finetune", "--task", task, "--config", config)

    short = write_json(tmp_path / "short.json", {"yes": 0, "no": 1})
    assert "lists 2 answers, but the model has 3,129" in predicting("vqa", "--answers", short)
    assert "there are 2" in training("vqa", "vqa", answers=str(short))
    assert "--answers" in refused(*original.predicting("vqa", tmp_path / "out")[:-2])
    assert "takes no --answers" in predicting("ve", "--answers", short)
    assert "predicts vqa, not ve" in predicting("ve", checkpoint=original.checkpoint("vqa"))
    assert "predicts vcr, not retrieval" in predicting("itm", checkpoint=original.checkpoint("vcr"))
    assert "Run `uniter finetune`" in predicting("vcr", checkpoint=original.pretrained)
    assert "database for ve, not vqa" in predicting("vqa", txt_db=original.txt_db("ve"))
    assert "prepare-task referring" in training("vqa", "referring")
    assert "prepare-task vcr" in training("vqa", "vcr")
    assert "not a pair of images" in training("itm", "nlvr2")
    assert "model is a key of nlvr2" in training("nlvr2_paired", "ve")
    assert "mlp is 3" in training("re_mlp1", "referring", mlp=3)
    assert "Raise that" in training("itm", "retrieval", hard_neg_size=3)
    detected = original.img_db("re_mlp1", "re_coco_det")
    assert "no annotated boxes" in training("re_mlp1", "referring", train_img_db=detected)
    assert "holds neither" in predicting("vcr", img_db="vcr_val;nlvr2_dev")

    lefts = [key for key in DetectFeatLmdb(original.img_db("nlvr2_paired")) if "img0" in key]
    write_images(tmp_path / "lefts", dict.fromkeys(lefts, image_arrays(2, 2048)))
    assert "The second image" in predicting("nlvr2_paired", "--img_db", tmp_path / "lefts")
    boxes = DetectFeatLmdb(original.img_db("re_mlp1"))
    for name, rows in (
        ("regions in use", slice(1, None)),
        ("another order", slice(None, None, -1)),
    ):
        changed = {key: {n: a[rows] for n, a in boxes.get_dump(key).items()} for key in boxes}
        write_images(tmp_path / name, changed, rule=boxes.rule)
        assert name in predicting("re_mlp1", "--img_db", tmp_path / name).replace(
            str(tmp_path / name), ""
        )
    assert not (tmp_path / "out").exists() and not (tmp_path / "run").exists()


def test_retrieval_embeds_each_images_regions_once(cli, original, tmp_path, monkeypatch):
    embed, embedded = UniterModel.embed_regions, []

    def counted(model, batch):
        embedded.append(len(batch["region_features"]))
        return embed(model, batch)

    monkeypatch.setattr(UniterModel, "embed_regions", counted)
    cli(*original.predicting("itm", tmp_path), "--batch_size", 100)
    assert sum(embedded) == sum(DetectFeatLmdb(original.img_db("itm")).name2nbb.values())


@pytest.mark.parametrize("head", ["vqa", "nlvr2_paired", "re_mlp1", "vcr"])
def test_check_reads_a_fine_tuning_config(cli, original, head, tmp_path):
    config = write_json(tmp_path / "c.json", original.config(head, tmp_path / "run"))
    task = {"nlvr2_paired": "nlvr2", "re_mlp1": "referring"}.get(head, head)
    said = cli("check", "--config", config, "--task", task, "--report", tmp_path / "pairs.html")
    assert "Nothing here would stop training" in said
