"""Labels as numpy, spreadsheets and labelling tools save them."""

import bz2
import csv
import io

import numpy as np
import openpyxl
import pytest
import torch
from PIL import Image

from tests.prepare.support import write, write_features
from tests.prepare.test_label_cases import field, labelled, task  # noqa: F401
from uniter_data import DetectFeatLmdb, TxtTokLmdb
from uniter_data.readers.decoding import as_rgb
from uniter_model import read_weights

pytestmark = pytest.mark.slow

# ruff: noqa: F811


def table(rows):
    writer = csv.DictWriter(text := io.StringIO(), list(rows[0]))
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["[np.int64(1), np.int64(0)]", "[np.int64(1), np.int64(1)]"], [["0"], ["0", "1"]]),
        (["[ True False  True]", "[False  True False]"], [["0", "2"], ["1"]]),
        (["[np.str_('cat')]", "[np.str_('a (b)'), np.str_('cat')]"], [["cat"], ["a (b)", "cat"]]),
        (["set()", "{'cat', 'dog'}"], [[], ["cat", "dog"]]),
        (["cat", '{"choices":["cat","dog"]}'], [["cat"], ["cat", "dog"]]),
    ],
)
def test_printed_lists(task, cells, expected):
    assert field(task("classify", table(labelled(cells)), "--multi_label"), "label") == expected


@pytest.mark.parametrize(
    ("cells", "flags", "advice"),
    [
        (["haze primary", "clear primary water", "clear water"], ["--multi_label"], "separator"),
        (["scab", "rust", "scab rust"], [], "--multi_label"),
        (["16 0", "7 1 2 0", "1"], [], "--multi_label"),
        (["('cat', 'dog')", "('cat',)"], [], "--multi_label"),
        (["12.5", "1,200"], ["--regression", "--decimal_comma"], "thousands"),
    ],
)
def test_labels_with_two_readings(task, cells, flags, advice):
    assert advice in task("classify", table(labelled(cells)), *flags, is_refused=True)


def test_commas_between_thousands(task):
    records = task("classify", table(labelled(["12.5", "1,200", "1,200,000"])), "--regression")
    assert field(records, "label") == [12.5, 1200, 1_200_000]


def test_lists_of_one_label(task):
    for rows in (labelled([["cat"], ["dog"]]), table(labelled([["cat"], ["dog"]]))):
        assert field(task("classify", rows, "--single_label"), "label") == ["cat", "dog"]


def test_columns_of_labels(task):
    signed = "text,bald,male\na,-1,1\nb,1,1\nc,-1,-1\n"
    assert field(task("classify", signed, "--multi_label"), "label") == [
        ["male"],
        ["bald", "male"],
        [],
    ]
    assert "-1" in task("classify", signed + "d,0,1\n", "--multi_label", is_refused=True)
    one_hot = "text,cat,dog\na,1,0\nb,0,1\n"
    assert field(task("classify", one_hot, "--single_label"), "label") == ["cat", "dog"]
    wider = "text,cat,dog,cow\nc,0,0,1\n"
    assert "'cow'" in task("classify", one_hot, wider, "--multi_label", is_refused=True)
    named = task("classify", "text,l1,l2\na,cat,dog\nb,cow,\n", "--label_column", "l1,l2")
    assert field(named, "label") == [["cat", "dog"], ["cow"]]


def test_a_second_text_is_not_passed_over_in_silence(task):
    task(
        "classify",
        "premise,hypothesis,label\nthe dog runs far,a dog moves,y\nit is a cat,a dog,n\n",
    )
    assert "--text_column hypothesis,premise" in task.printed


def test_a_maps_keys_may_name_the_images(task):
    rows = {key: {"img_url": f"http://x/{key}.jpg", "text": "a", "label": key} for key in "10"}
    assert "--image_column key" in task("classify", rows, images=["0", "1"], is_refused=True)
    records = task("classify", rows, "--image_column", "key", images=["0", "1"])
    assert field(records, "img_fname") == ["1.npz", "0.npz"]


def test_cocos_image_ids_are_not_file_names(task):
    images = [{"id": 1, "file_name": "2.jpg"}, {"id": 2, "file_name": "1.jpg"}]
    notes = [{"id": n, "image_id": n, "category_id": n + 4} for n in (1, 2)]
    content = {"images": images, "annotations": notes}
    records = task("classify", content, "--label_column", "category_id", images=["1", "2"])
    assert field(records, "img_fname") == ["2.npz", "1.npz"]


def test_merged_cells_hold_for_all_their_rows(task, tmp_path):
    book = openpyxl.Workbook()
    for row in (["text", "label"], ["a", "cat"], ["b"], ["c", "dog"], ["d"]):
        book.active.append(row)
    book.active.merge_cells("B2:B3")
    book.save(tmp_path / "in.xlsx")
    assert field(task("classify", tmp_path / "in.xlsx"), "label") == ["cat", "cat", "dog", None]


@pytest.mark.parametrize(
    ("column", "cells", "expected"),
    [
        ("multiple_choice_answer", ["A", "B"], [{"a": 1}, {"b": 1}]),
        ("answers", [[{"answer": "A+"}], [{"answer": "A-"}]], [{"a+": 1}, {"a-": 1}]),
        ("answers", ["[2, 2, 2, 3]", "[1]"], [{"2": 0.9, "3": 0.3}, {"1": 1}]),
        ("answers", ["[{'answer': 'x'} {'answer': 'x'}]", "y"], [{"x": 0.6}, {"y": 1}]),
    ],
)
def test_answers(task, column, cells, expected):
    rows = [{"image": "a.jpg", "question": "what?", column: each} for each in cells]
    assert field(task("vqa", table(rows), images=["a"]), "scored_answers") == expected


def test_conversations_are_no_questions(task):
    turns = [{"from": "human", "value": "What is it?"}, {"from": "gpt", "value": "dog"}]
    rows = [{"image": "a.jpg", "conversations": turns}]
    assert "conversations" in task("vqa", rows, images=["a"], is_refused=True)


def test_stratifying_single_images_names_the_flag(task):
    flags = "--val_fraction", 0.5, "--stratify"
    assert "--stratify" in task("classify", labelled("ab"), *flags, is_refused=True)


def test_captions_that_differ_in_unknown_tokens_are_no_repeats(cli, tmp_path):
    file = write(
        tmp_path / "in.csv", "image,caption\n" + "a.jpg,I am so 😀\na.jpg,I am so 😢\n" * 2
    )
    cli("prepare-text", file, "--output_dir", tmp_path / "db", "--dedupe")
    assert len(TxtTokLmdb(tmp_path / "db", -1)) == 2


def test_appended_features_whose_keys_grew_are_known(cli, tmp_path):
    write_features(tmp_path / "in/cats", ["1", "2"])
    cli(*(command := ["prepare-images", tmp_path / "in", "--output_dir", tmp_path / "img"]))
    arrays = dict(np.load(tmp_path / "in/cats/1.npz"))
    (tmp_path / "in/dogs").mkdir()
    np.savez(tmp_path / "in/dogs/1.npz", **arrays | {"features": arrays["features"] + 1})
    cli(*command, "--append")
    assert sorted(DetectFeatLmdb(tmp_path / "img")) == ["1.npz", "2.npz", "dogs/1.npz"]


def test_a_float_picture_may_overshoot_white():
    assert as_rgb(Image.fromarray(np.float32([[0.5, 1.02]])), 0).getextrema()[0] == (128, 255)


def test_files_of_another_kind_are_named(refused, tmp_path):
    command = ["prepare-text", tmp_path / "in", "--output_dir", tmp_path / "db"]
    (tmp_path / "in").write_bytes(bz2.compress(text := b"image,caption\na.jpg,a dog\n"))
    assert "bzip2" in refused(*command)
    (tmp_path / "in").write_bytes(text)
    assert "WordPiece" in refused(*command, "--tokenizer", write(tmp_path / "merges.txt", "a b\n"))


def test_weights_beside_a_numpy_score(tmp_path):
    state = {"bert.embeddings.word_embeddings.weight": torch.ones(2, 2)}
    torch.save({"model": state, "best": np.float64(0.3)}, tmp_path / "a.pt")
    assert list(read_weights(tmp_path / "a.pt")) == ["uniter.embeddings.word_embeddings.weight"]
