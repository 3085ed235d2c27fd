"""`predict --input`, which needs no database."""

import csv
import os
import shutil
import tempfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.finetuning.album import HEADER, KINDS, VAL, colour, run, write_table
from tests.support import read_json, read_lines, truncate
from uniter_data import DetectFeatLmdb
from uniter_data.prepare.extractors import GridExtractor


def predictions(folder):
    return {line.pop("id"): line for line in read_lines(folder / "predictions.jsonl")}


def assert_alike(found, expected):
    assert list(found) == list(expected)
    for line, other in zip(found.values(), expected.values()):
        key = "probabilities" if "probabilities" in line else "label"
        assert line[key] == pytest.approx(other[key], abs=1e-4, rel=1e-5)


@pytest.fixture(scope="module")
def expected(album, tmp_path_factory):
    run(*album.from_databases("one", folder := tmp_path_factory.mktemp("expected")))
    return predictions(folder)


@pytest.mark.parametrize("kind", KINDS)
def test_a_table_gives_what_its_databases_give(cli, album, kind, tmp_path, monkeypatch):
    cli(*album.from_databases(kind, tmp_path / "stored"))
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    printed = cli(*album.from_table(kind, tmp_path / "read"))
    assert_alike(predictions(tmp_path / "read"), predictions(tmp_path / "stored"))
    ours, theirs = (read_json(tmp_path / name / "metrics.json") for name in ("read", "stored"))
    assert ours["conditions"].keys() == theirs["conditions"].keys()
    for name, figures in theirs["conditions"].items():
        for metric in figures["intervals"]:
            assert ours["conditions"][name][metric] == pytest.approx(figures[metric], abs=1e-2)
    assert sorted(os.listdir(tmp_path / "read")) == sorted(os.listdir(tmp_path / "stored"))
    assert str(scratch) not in printed and not list(scratch.glob("uniter-*"))


def test_rows_whose_photographs_cannot_be_read_are_named(cli, refused, album, expected, tmp_path):
    photos = shutil.copytree(album.photos, tmp_path / "photos")
    (photos / "37.jpg").unlink()
    truncate(photos / "40.jpg")
    (photos / "41.jpg").write_text("<html>404</html>")
    rows = [*album.rows("one"), ["again", "37.jpg", "a circle", "", "red"]]
    command = album.from_table("one", tmp_path / "out", write_table(tmp_path / "t.csv", rows))
    assert "line 3" in refused(*command, "--image_dir", photos, "--strict")
    assert not (tmp_path / "out/predictions.jsonl").exists()
    printed = cli(*command, "--image_dir", photos)
    lost = {"r37": "no such file", "r40": "truncated", "r41": "known format", "again": "no such"}
    assert_alike(
        predictions(tmp_path / "out"), {k: v for k, v in expected.items() if k not in lost}
    )
    with (tmp_path / "out/left_out.csv").open(newline="") as file:
        listed = list(csv.DictReader(file))
    assert [row["id"] for row in listed] == list(lost)
    assert all(lost[row["id"]].lower() in row["problem"].lower() for row in listed)
    assert all(f"t.csv, line {line}: the image" in printed for line in (3, 6, 7, 20))
    cli(*command)
    assert not (tmp_path / "out/left_out.csv").exists()
    (tmp_path / "empty").mkdir()
    assert "--image_dir" in refused(*command, "--image_dir", tmp_path / "empty")
    assert len(predictions(tmp_path / "out")) == len(rows)


def test_each_photograph_is_extracted_once(cli, album, tmp_path, monkeypatch):
    rows = [[n, f"{36 + n % 5}.jpg", "a circle", "", "red"] for n in range(60)]
    command = album.from_table("one", tmp_path / "out", write_table(tmp_path / "t.csv", rows))
    counts, real = [], GridExtractor.__call__
    spy = lambda self, pixels, boxes: counts.append(len(pixels)) or real(self, pixels, boxes)  # noqa: E731
    monkeypatch.setattr(GridExtractor, "__call__", spy)
    cli(*command)
    assert sum(counts) == 5 and "shuffled" in read_json(tmp_path / "out/metrics.json")["conditions"]
    assert "data:image/" in (tmp_path / "out/report.html").read_text()


@pytest.mark.parametrize("name", ["{}", "{}.JPG", "C:\\Users\\me\\photos\\{}.jpg", "./{}.jpg"])
def test_names_as_people_write_them(cli, album, expected, name, tmp_path):
    rows = [[id_, name.format(id_[1:]), text] for id_, _, text, *_ in album.rows("one")]
    table = write_table(tmp_path / "t.csv", rows, ("ID", "Image", "Text"), delimiter=";")
    assert "no labels" in cli(*album.from_table("one", tmp_path / "out", table))
    assert_alike(predictions(tmp_path / "out"), expected)


def test_no_other_file_passes_for_the_one_that_is_named(cli, album, expected, tmp_path):
    (photos := tmp_path / "test").mkdir()
    for source, target in (("36.jpg", "a.jpg"), ("40.jpg", "a.png"), ("37.jpg", "b.jpg")):
        shutil.copyfile(album.photos / source, photos / target)
    rows = [["r36", "a.jpg", "a circle"], ["r40", "a.png", "a circle"], ["x", "train/b.jpg", ""]]
    table = write_table(photos / "t.csv", rows, HEADER[:3])
    assert "another folder" in cli(*album.from_table("one", tmp_path / "out", table)[:-2])
    assert_alike(predictions(tmp_path / "out"), {key: expected[key] for key in ("r36", "r40")})


def test_photographs_in_the_table_and_rows_with_none_or_two(cli, album, expected, tmp_path):
    def held(name):
        return {"bytes": (album.photos / name).read_bytes(), "path": name}

    rows = [{"id": id_, "image": held(name), "text": t} for id_, name, t, *_ in album.rows("one")]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "t.parquet")
    cli(*album.from_table("one", tmp_path / "held", tmp_path / "t.parquet")[:-2])
    assert_alike(predictions(tmp_path / "held"), expected)

    rows = [["two", "36.jpg;37.jpg", "a circle", "", "red"], ["none", "", "a circle", "", "red"]]
    txt_db = album.prepare("one", rows, "panels")
    cli(*album.from_databases("one", tmp_path / "stored"), "--txt_db", txt_db)
    cli(*album.from_table("one", tmp_path / "read", txt_db.with_suffix(".csv")))
    assert_alike(predictions(tmp_path / "read"), predictions(tmp_path / "stored"))


def test_imported_features_come_from_files_or_a_database(cli, questions, finetuned, tmp_path):
    cli(*questions.predicting(finetuned, "val", tmp_path / "stored"))
    img_db, table = DetectFeatLmdb(questions.img_db), questions.folder / "val.csv"
    for name in questions.scenes("val"):
        regions = img_db.regions(f"{name}.npz")
        np.savez(tmp_path / f"{name}.npz", features=regions.features, norm_bb=regions.boxes)
    for name, images in (("files", tmp_path), ("keys", questions.img_db)):
        flags = ["--image_dir" if name == "files" else "--img_db", images, "--input", table]
        cli("predict", "--checkpoint", finetuned, *flags, "--output_dir", tmp_path / name)
        assert_alike(predictions(tmp_path / name), predictions(tmp_path / "stored"))


def test_the_models_labels_may_be_columns_among_others(cli, album, tmp_path):
    header = ("image", "text", "red", "green", "blue", "is_new", "checked")
    marks = ([int(colour(n) == name) for name in header[2:5]] for n in VAL)
    rows = [[f"{n}.jpg", "a circle", *own, n % 2, 1] for n, own in zip(VAL, marks)]
    cli(*album.from_table("several", tmp_path / "a", write_table(tmp_path / "t.csv", rows, header)))
    assert read_json(tmp_path / "a/metrics.json")["per_label"]["red"]["support"] == 6
    table = write_table(tmp_path / "t.csv", [r[:2] + r[5:] for r in rows], header[:2] + header[5:])
    assert "no labels" in cli(*album.from_table("several", tmp_path / "b", table))


def test_faults_show_before_a_photograph_is_read(refused, album, tmp_path, monkeypatch):
    def command(rows, header=HEADER, kind="one"):
        return album.from_table(kind, tmp_path / "o", write_table(tmp_path / "t.csv", rows, header))

    album.model("one"), album.model("prompt")
    monkeypatch.delattr(GridExtractor, "__call__")
    rows = album.rows("one")
    message = refused(*command([*rows[1::3], ["x", "36.jpg", "a", "", "RED"]]))
    assert message.startswith(f"error: {tmp_path / 't.csv'}") and "--similar_labels" in message
    assert "repeats the id" in refused(*command(rows + rows[:1]))
    assert "--image_column" in refused(*command([["a circle"]], ["text"]))
    assert "'shape'" in refused(*command([row[:3] for row in rows], HEADER[:3], "prompt"))
    assert "not both" in refused(*command(rows), "--txt_db", album.folder / "one_val")
    assert "--delimiter" in refused(*album.from_databases("one", tmp_path / "o"), "--delimiter=;")
    assert not (tmp_path / "o").exists()


@pytest.mark.parametrize("task", ["vqa", "ve", "nlvr2", "retrieval"])
def test_the_other_tasks_that_read_tables(cli, refused, album, corpus, task, tmp_path):
    header, label = {
        "vqa": (("question_id", "image", "question", "answer"), colour),
        "ve": (HEADER[:3] + HEADER[4:], lambda n: ("entailment", "neutral")[n % 2]),
        "nlvr2": (("id", "images", "sentence", "label"), lambda n: n % 2),
        "retrieval": (("id", "image", "caption", "other"), colour),
    }[task]
    images = "{0}.jpg;1.jpg" if task == "nlvr2" else "{0}.jpg"
    rows = [[n, images.format(n), f"a {colour(n)} circle", label(n)] for n in range(30)]
    table, txt_db, run = (
        write_table(tmp_path / "t.csv", rows, header),
        tmp_path / "db",
        tmp_path / "run",
    )
    data = ["--img_db", album.img_db, "--tokenizer", corpus / "train_db/tokenizer"]
    cli("prepare-task", task, table, *data, "--output_dir", txt_db)
    keys = ["--model_config", corpus / "micro.json", "--num_train_steps=2", "--n_workers=0"]
    cli(
        "finetune",
        "--task",
        task,
        "--train_txt_db",
        txt_db,
        "--train_img_db",
        album.img_db,
        *keys,
        "--output_dir",
        run,
    )
    cli(
        "predict",
        "--checkpoint",
        run,
        "--txt_db",
        txt_db,
        *data[:2],
        "--output_dir",
        tmp_path / "stored",
    )
    cli(*album.from_table(None, tmp_path / "read", table, run))
    ours, theirs = (read_json(tmp_path / name / "metrics.json") for name in ("read", "stored"))
    assert ours["labelled"] == 30 and ours["intervals"] == theirs["intervals"]
    assert ours.get("per_label") == theirs.get("per_label")
    assert ("per_label" in ours) == (task in ("ve", "nlvr2"))

    export = ["export", "--checkpoint", run, "--output_dir", tmp_path / "hf", "--format"]
    is_classifier = task in ("vqa", "ve")
    assert ("SequenceClassification" in cli(*export, "transformers")) == is_classifier
    if not is_classifier:
        assert f"as {task} does not give labels" in refused(*export, "onnx", "--overwrite")
