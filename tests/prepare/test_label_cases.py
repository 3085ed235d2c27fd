"""Labelled data in the shapes of published data sets, each with its right result."""

import datetime
import json
import subprocess
import sys
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.prepare.support import advice, jpeg, write, write_features
from tests.support import read_json
from uniter_data import TxtTokLmdb

pytestmark = pytest.mark.slow


@pytest.fixture
def task(cli, refused, tmp_path):
    """Runs prepare-task on files, or on rows, and gives the records by id."""

    def run(name, *inputs, images=None, is_refused=False):
        inputs = [_saved(tmp_path / f"in{n}", each) for n, each in enumerate(inputs)]
        command = ["prepare-task", name, *inputs, "--output_dir", tmp_path / "db", "--overwrite"]
        if images is not None:
            folder = write_features(tmp_path / "features", images)
            cli("prepare-images", folder, "--output_dir", tmp_path / "img", "--overwrite")
            command += ["--img_db", tmp_path / "img"]
        command += ["--min_count", 1] if name == "vqa" else []
        if is_refused:
            return refused(*command)
        run.printed = cli(*command)
        db = TxtTokLmdb(tmp_path / "db", -1)
        return {id_: db[id_] for id_ in db.caption_ids}

    return run


def _saved(path, content):
    if isinstance(content, pa.Table):
        pq.write_table(content, path)
        return path
    if isinstance(content, list | dict):
        return write(path, json.dumps(content))
    return write(path, content) if "\n" in str(content) else content


def field(records, name):
    return [record.get(name) for record in records.values()]


def lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def labelled(labels):
    return [{"text": f"row {n}", "label": label} for n, label in enumerate(labels)]


@pytest.mark.parametrize(
    "spell",
    [
        list,
        str,
        lambda marks: list(map(float, marks)),
        lambda marks: list(map(bool, marks)),
        lambda marks: " ".join(map(str, marks)),
        lambda marks: "[" + " ".join(f"{mark}." for mark in marks) + "]",
        lambda marks: dict(zip("0123", marks)),
    ],
)
def test_a_vector_of_0_and_1_marks_labels_by_position(task, spell):
    rows = labelled(map(spell, [[1, 0, 0, 1], [0, 1, 0, 0], [0, 0, 1, 1], [0, 0, 0, 0]]))
    records = task("classify", rows, "--multi_label")
    assert field(records, "label") == [["0", "3"], ["1"], ["2", "3"], []]
    assert "--multi_label" in task("classify", rows, is_refused=True)


def test_short_lists_of_0_and_1_are_told_by_the_whole_column(task):
    def labels(*cells):
        return field(task("classify", labelled(cells), "--multi_label"), "label")

    assert labels([0, 1], [1, 0]) == [["1"], ["0"]]
    assert labels(*[[0, 1]] * 60, [2])[-2:] == [["0", "1"], ["2"]]
    assert labels("16 0", "7") == [["0", "16"], ["7"]]
    ragged = labelled([[1, 0, 0], [0, 1, 0, 0]])
    assert "item 1" in task("classify", ragged, "--multi_label", is_refused=True)
    one_hot = labelled([[0, 1, 0], [0, 0, 1]])
    assert field(task("classify", one_hot, "--single_label"), "label") == ["1", "2"]


@pytest.mark.parametrize("cell", ["[cat, dog]", "{dog,cat}", "('dog', 'cat')", "['cat' 'dog']"])
def test_a_printed_list_of_labels(task, cell):
    records = task("classify", f"text\tlabel\nx\t{cell}\ny\t[]\nz\t[cat]\n", "--multi_label")
    assert field(records, "label") == [["cat", "dog"], [], ["cat"]]


def test_labels_between_spaces_need_their_separator(task):
    table = "text,labels\nx,clear primary\ny,clear\n"
    flag = advice(task("classify", table, "--multi_label", is_refused=True), "--label_separator")
    records = task("classify", table, "--multi_label", *flag)
    assert field(records, "label") == [["clear", "primary"], ["clear"]]


def test_several_columns_of_0_and_1_are_the_labels(task):
    table = "text,cat,dog\nx,1,1\ny,0,1.0\nz,0,0\nw,,\n"
    expected = [["cat", "dog"], ["dog"], [], None]
    assert field(task("classify", table, "--label_column", "cat,dog"), "label") == expected
    assert field(task("classify", table, "--multi_label"), "label") == expected
    wider = "text,year,cat,dog\nx,1999,1,0\ny,2001,0,1\nz,2002,2,0\n"
    message = task("classify", wider.rpartition("z")[0], "--multi_label", is_refused=True)
    records = task("classify", wider, "--single_label", *advice(message, "--label_column"))
    assert field(records, "label") == ["cat", "dog"]
    assert "line 4: its 'cat' is '2', and must be 0 or 1" in task.printed


def test_labels_are_counted_once_where_names_have_folders(task):
    rows = [{"img": f"img/{n}.png", "label": n % 2, "text": "a note"} for n in range(5)]
    task("classify", rows, "--val_fraction", 0.4, images=[f"img/{n}" for n in range(5)])
    assert "The table has 2 labels: '0' 3, '1' 2" in task.printed


def test_a_row_may_have_no_text_no_image_or_several(task):
    table = 'image_name,text\na.png,toast\nb.png,\n,monday\n"a.png; b.png",two\n'
    records = task("classify", table, images="ab")
    assert field(records, "img_fname") == ["a.npz", "b.npz", "-.npz", ["a.npz", "b.npz"]]
    assert records["1"]["input_ids"] == [] and list(records) == list("0123")
    records = task("classify", "right_img,left_img,label\na.png,b.png,x\nb.png,,y\n", images="ab")
    assert field(records, "img_fname") == [["b.npz", "a.npz"], "b.npz"]


def test_text_under_an_unknown_name_is_not_passed_over(task):
    table = "image,tweet,label\na.png,what a fine day,good\n"
    flag = advice(task("classify", table, images="a", is_refused=True), "--text_column")
    assert field(task("classify", table, *flag, images="a"), "raw") == ["what a fine day"]
    assert field(task("classify", table, "--text_column", "none", images="a"), "raw") == [""]
    both = task("classify", table, "--text_column", "label,tweet", images="a")
    assert field(both, "raw") == ["good what a fine day"]


def test_folders_and_maps_of_labelled_photographs(task, tmp_path):
    for number, name in enumerate(["cat/1.jpg", "dog/1.jpg"]):
        write(tmp_path / "photos" / name, jpeg(number))
    records = task("classify", tmp_path / "photos", "--label_column", "folder")
    assert field(records, "label") == ["cat", "dog"]
    assert field(records, "img_fname") == ["cat/1.npz", "dog/1.npz"]
    assert field(task("classify", {"a.jpg": "cat", "b.jpg": "dog"}), "label") == ["cat", "dog"]
    headerless = "a.jpg,golden retriever\nb.jpg,tabby cat\n"
    assert "go by number" in task("classify", headerless, is_refused=True)
    records = task("classify", headerless, "--image_column", 1, "--label_column", 2)
    assert field(records, "label") == ["golden retriever", "tabby cat"]
    assert field(records, "raw") == ["", ""]


@pytest.mark.parametrize(
    "cell",
    [
        {"path": "a.jpg", "bytes": None},
        ["a.jpg"],
        "['a.jpg']",
        "{'bytes': None, 'path': 'a.jpg'}",
        "a.jpg#0",
    ],
)
@pytest.mark.parametrize("name", ["classify", "vqa", "retrieval"])
def test_every_form_of_an_image_cell(task, name, cell):
    rows = [{"image": cell, "text": "is it red", "answer": "no"}]
    assert field(task(name, rows, images="a"), "img_fname") == ["a.npz"]


def test_columns_that_first_appear_late(task):
    rows = [{"text": f"row {n}", "category": "x"} for n in range(60)]
    rows[55] |= {"label": "cat", "image": "a.jpg"}
    records = task("classify", lines(rows), images="a")
    assert (records["55"]["label"], records["55"]["img_fname"]) == ("cat", "a.npz")
    assert len(records) == 60 and "label" not in records["0"]
    rows = [
        row | ({"split": "test"} if n > 57 else {"split": "train"} if n > 55 else {})
        for n, row in enumerate(rows)
    ]
    assert "--split" in task("classify", lines(rows), is_refused=True)


def test_the_types_of_parquet_labels(task):
    def labels(values, *flags, **schema):
        table = pa.table({"text": ["a star"] * 3, "label": values}, **schema)
        return field(task("classify", table, *flags), "label")

    amounts = [Decimal("1.50"), Decimal("2.00"), None]
    assert labels(amounts, "--regression") == [1.5, 2, None]
    assert labels(amounts) == ["1.5", "2", None]
    assert labels([b"cat", b"dog", None]) == ["cat", "dog", None]
    assert labels([datetime.date(2024, 5, 3), None, None]) == ["2024-05-03", None, None]
    classes = {"names": ["cat", "dog"], "_type": "ClassLabel"}
    for feature, values, flags, expected in [
        (classes, [0, 1, -1], [], ["cat", "dog", None]),
        (
            {"feature": classes},
            [[0, 1], [1], [1]],
            ["--multi_label"],
            [["cat", "dog"], ["dog"], ["dog"]],
        ),
    ]:
        metadata = {"huggingface": json.dumps({"info": {"features": {"label": feature}}})}
        assert labels(values, *flags, metadata=metadata) == expected
    assert labels([b"\xff\xfe", b"x", b"y"]) == ["x", "y"] and "row 1: its label" in task.printed


def test_amounts_with_a_decimal_comma(task):
    def amounts(*cells, **options):
        table = "text;label\n" + "".join(f"x;{cell}\n" for cell in cells)
        return task("classify", table, "--regression", "--decimal_comma", **options)

    found = amounts("1.234,5", "12.000", "1 234,5", "-0,125", "NA")
    assert field(found, "label") == [1234.5, 12000, 1234.5, -0.125, None]
    assert "'12.000' could mark" in amounts("1.5", "12.000", is_refused=True)
    typed = task("classify", labelled([12.345, "1,5"]), "--regression", "--decimal_comma")
    assert field(typed, "label") == [12.345, 1.5]


def test_unused_columns_of_any_type_do_no_harm(task, tmp_path):
    rows = [{"text": "x", "label": "a", "hash": 2**64 - 1, "near": [-(2**70), 0.12345678901234567]}]
    (record,) = task("classify", rows, "--keep_columns", "hash").values()
    assert record["hash"] == 2**64 - 1
    moments = pa.array([1_700_000_000_123_456_789], pa.timestamp("ns"))
    nested = pa.StructArray.from_arrays([pa.ListArray.from_arrays([0, 1], moments)], ["seen"])
    file = _saved(tmp_path / "t.parquet", pa.table({"text": ["x"], "at": moments, "more": nested}))
    program = (
        "import sys, pathlib; sys.modules['pandas'] = None\n"
        "from uniter_data.readers.arrow import open_arrow\n"
        "print(open_arrow(pathlib.Path(sys.argv[1]), 'parquet').head[0]['at'])"
    )
    done = subprocess.run([sys.executable, "-c", program, file], capture_output=True, text=True)
    assert done.stdout == "2023-11-14 22:13:20.123456\n", done.stderr


def questions(answers, name="answer"):
    return [{"image": "a.png", "question": "which one", name: answer} for answer in answers]


def test_answers_are_normalised_only_in_vqas_own_layout(task, tmp_path):
    given = ["A", "A+", "A-", "-5", "5", "The Two", True]
    plain = [{answer: 1.0} for answer in ["a", "a+", "a-", "-5", "5", "the two", "true"]]
    assert field(task("vqa", questions(given)), "scored_answers") == plain
    own_list = write(tmp_path / "own.json", (tmp_path / "db/ans2label.json").read_text())
    assert field(task("vqa", questions(given), "--answers", own_list), "scored_answers") == plain
    official = task(
        "vqa", questions([[{"answer": "The Two", "answer_confidence": "yes"}]], "answers")
    )
    listed = task("vqa", questions(["The Two"]), "--answers", _saved(tmp_path / "l.json", {"2": 0}))
    assert field(official, "scored_answers") == field(listed, "scored_answers") == [{"2": 1.0}]


@pytest.mark.parametrize(
    "row",
    [
        {"label": {"ids": ["tea", "milk"], "weights": [0.3, 0.9]}},
        {"label": {"tea": 0.3, "milk": 0.9}},
        {"label": "{'tea': 0.3, 'milk': 0.9}"},
        {"answers": {"tea": 1, "milk": 3}},
        {"answers": [["tea", 0.3], ["milk", 0.9]]},
        {"answers": [{"answer": "tea", "score": 0.3}, {"answer": "milk", "score": 0.9}]},
        {"labels": ["tea", "milk"], "scores": [0.3, 0.9]},
        {"labels": "['tea', 'milk']", "scores": "[0.3, 0.9]"},
        {"direct_answers": ["milk", "tea", "milk", "Milk"], "choices": ["tea", "oil"]},
    ],
)
def test_answers_with_their_scores(task, row):
    (record,) = task("vqa", [{"image": "a.png", "question": "what is spilt", **row}]).values()
    assert record["scored_answers"] == {"tea": 0.3, "milk": 0.9}
    assert "[milk]" in task.printed


def test_the_layouts_of_question_sets(task, tmp_path):
    def pairs(rows, images):
        return {id_: r["img_fname"] for id_, r in task("vqa", rows, images=images).items()}

    lxmert = [
        {
            "img_id": "COCO_val2014_000000000011",
            "label": {"no": 1},
            "question_id": 7,
            "sent": "Wet?",
        }
    ]
    assert pairs(lxmert, ["COCO_val2014_000000000011"]) == {"7": "COCO_val2014_000000000011.npz"}
    gqa = {"0770011": {"question": "Wet?", "imageId": "n501", "answer": "no", "types": {"a": "b"}}}
    assert pairs(gqa, ["n501"]) == {"0770011": "n501.npz"}
    slake = [
        {
            "img_id": n,
            "img_name": f"scan{n}/source.jpg",
            "question": "Cast?",
            "answer": "No",
            "qid": 40 + n,
        }
        for n in range(2)
    ]
    scans = ["scan0/source", "scan1/source"]
    assert pairs(slake, scans) == {"40": "scan0/source.npz", "41": "scan1/source.npz"}
    ids = ["0a41c7e2b9d03f55", "0451872290036614", "0021", 21]
    text_vqa = {
        "data": [{"image_id": id_, "question": "Word?", "answers": ["beans"]} for id_ in ids]
    }
    stems = [*ids[:3], "000000000021"]
    assert list(pairs(text_vqa, stems).values()) == [f"{stem}.npz" for stem in stems]
    task("vqa", questions(["x"], "verdict"))
    assert "--label_column can choose among 'verdict'" in task.printed


def test_photographs_in_parquet_are_named_alike_by_every_task(task):
    photographs = [{"bytes": jpeg(seed), "path": None} for seed in (0, 0, 1)]
    table = pa.table(
        {"image": photographs, "question": ["Red?"] * 3, "answer": ["yes", "no", "blue"]}
    )
    records = task("vqa", table)
    assert field(records, "img_fname") == field(task("classify", table), "img_fname")
    assert list(records) == list("012") and len(set(field(records, "img_fname"))) == 2
    assert field(records, "image") == [None] * 3


def test_pairs_of_images_by_name(task):
    rows = [
        {
            "caption": "Both show a drum.",
            "left_img": left,
            "right_img": right,
            "id": id_,
            "label": truth,
        }
        for left, right, id_, truth in [
            ("3-0.jpg", "3-1.jpg", "xx-0", True),
            ("3-2.jpg", "3-0.jpg", "xx-1", False),
        ]
    ]
    records = task("nlvr2", lines(rows), images=["3-0", "3-1", "3-2"])
    assert field(records, "img_fname") == [["3-0.npz", "3-1.npz"], ["3-2.npz", "3-0.npz"]]
    assert field(records, "target") == [1, 0] and list(records) == ["xx-0", "xx-1"]


def test_refs_as_a_table_of_boxes(task, tmp_path):
    boxes = [[4, 4, 10, 12], [18, 4, 10, 12]]
    instances = {
        "images": [{"id": 1, "file_name": "s1.png", "width": 32, "height": 32}],
        "annotations": [{"id": 5 + n, "image_id": 1, "bbox": box} for n, box in enumerate(boxes)],
    }
    sentences = [["left block", "the red one"], ["gap on the right"]]
    columns = {"question": ["Describe it."] * 2, "answer": sentences, "bbox": boxes}
    assert "instances.json" in task("referring", pa.table(columns), is_refused=True)
    for found_by in ({"question_id": ["5", "6"]}, {"file_name": ["s1.png"] * 2}):
        records = task("referring", pa.table(columns | found_by), instances)
        assert field(records, "sent") == [*sentences[0], *sentences[1]]
        assert field(records, "bbox") == [boxes[0], *boxes]
    assert [ref["ann_id"] for ref in read_json(tmp_path / "db/refs.json")] == [5, 6]
