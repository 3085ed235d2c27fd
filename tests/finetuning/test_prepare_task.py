import json

import pytest

from tests.prepare.support import write
from uniter_data import TxtTokLmdb


@pytest.fixture
def prepare(cli, refused, corpus, tmp_path):
    def run(text, *flags, is_refused=False):
        table, tokenizer = write(tmp_path / "t", text), corpus / "train_db/tokenizer"
        command = ["prepare-task", "classify", table, "--tokenizer", tokenizer, *flags]
        command += ["--output_dir", tmp_path / "db", "--overwrite"]
        if is_refused:
            return refused(*command)
        run.printed = cli(*command)
        db = TxtTokLmdb(tmp_path / "db", -1)
        return {id_: db[id_].get("label") for id_ in db.caption_ids}

    return run


def test_labels_and_ids_stay_text(prepare):
    found = prepare("My labels\nID;Image;Text;Label\n007;a;x;007\n7;a;y;NA\n\nb;a;z;\n;a;z;1\n")
    assert found == {"007": "007", "7": "NA", "b": None}
    assert "line 7: it has no id" in prepare.printed and "1 rows have no label" in prepare.printed
    rows = [{"id": 1.0, "text": "x", "label": True}, {"id": 2, "text": "x", "label": 0}]
    assert prepare(json.dumps(rows)) == {"1": "true", "2": "0"}


def test_other_names_and_no_labels(prepare):
    table = "nr,pic,q,verdict\n5,a,x,yes\n6,b,y,no\n"
    assert prepare(table, "--text_column", "q") == {"0": None, "1": None}
    assert (
        "for predicting (--label_column can choose among 'nr', 'pic', 'verdict')" in prepare.printed
    )
    flags = ["--id_column", "nr", "--text_column", "q", "--label_column", "verdict"]
    assert prepare(table, *flags) == {"5": "yes", "6": "no"}


@pytest.mark.parametrize("cell", ["b|a", "a; b", "a, b", '"a,b,a"', '''"['b', 'a']"'''])
def test_several_labels(prepare, cell):
    assert prepare(f"text,label\nx,{cell}\ny,\n", "--multi_label") == {"0": ["a", "b"], "1": []}


def test_numbers(prepare):
    assert prepare("text,label\nx,-1.5e3\ny,many\nz,2\n", "--regression") == {"0": -1500, "2": 2}
    assert "line 3: its label 'many' is not a number" in prepare.printed
    assert "--decimal_comma" in prepare("text;label\nx;1,5\n", "--regression", is_refused=True)
    assert prepare("text;label\nx;1.000,5\n", "--regression", "--decimal_comma") == {"0": 1000.5}


def test_what_cannot_be_right_is_refused(prepare):
    assert "line 3 repeats the id 'a'" in prepare("id,text\na,x\na,y\n", is_refused=True)
    assert "--multi_label" in prepare('{"text": "x", "label": ["a"]}', is_refused=True)
