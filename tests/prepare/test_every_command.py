"""One labelled table, saved in any form that we read, gives the same records in every command."""

import gzip
import json

import openpyxl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.prepare.support import records_of, write
from tests.prepare.test_any_form import LINE_FORMS, save
from tests.support import read_lines
from uniter_data import Seq2SeqDataset, TxtTokLmdb

pytestmark = pytest.mark.slow

WORDS = ["the", "red", "circle", "NA", "007", "café", '"big"', "it's", "red,", "x;", "[sic]", "on"]
LABELS = ["A+", "A-", "007", "NA", "no", "red circle", "-5"]
HEADERS = [["id", "image", "text", "label"], ["ID", "File Name", "Caption", "Answer"]]
CHOSEN = {"id": "nr", "image": "pic", "text": "words", "label": "verdict"}
texts = st.lists(st.sampled_from(WORDS), min_size=1, max_size=5).map(" ".join)


@settings(max_examples=30)
@given(
    rows=st.lists(
        st.tuples(st.integers(0, 39), texts, st.sampled_from(LABELS)), min_size=2, max_size=5
    ),
    form=st.sampled_from([*LINE_FORMS, "parquet", "list", "under a key", "lists", "pandas", "map"]),
    header=st.sampled_from([*HEADERS, list(CHOSEN.values())]),
    order=st.permutations(range(4)),
    spelling=st.sampled_from(["{}.jpg", "{}.JPG#0", "{}", "['{}.png']", "C:\\photos\\{}.jpg"]),
    titles=st.sampled_from([[], ["Labels"], ["Exported on 3 May, 2024"]]),
    newline=st.sampled_from(["\n", "\r\n"]),
    packing=st.sampled_from([None, "gzip", "utf-16", "utf-8-sig"]),
)
def test_every_command_reads_the_same_rows(
    cli, corpus, trained, tmp_path, rows, form, header, order, spelling, titles, newline, packing
):
    keys = list(TxtTokLmdb(corpus / "val_db").img2txts)
    expected = [(f"0{n}", keys[image], text, label) for n, (image, text, label) in enumerate(rows)]
    cells = [
        [id_, spelling.format(key.removesuffix(".npz")), *rest] for id_, key, *rest in expected
    ]
    path, reading = tmp_path / "in", ["--encoding", "utf-16"] if packing == "utf-16" else []
    if form == "map":
        write(path, json.dumps({row[0]: dict(zip(header[1:], row[1:])) for row in cells}))
    else:
        ordered = [[row[n] for n in order] for row in [header, *cells]]
        save(path, form, ordered[0], ordered[1:], titles if form in LINE_FORMS else [], newline)
    if packing and form not in ("xlsx", "parquet"):
        data = path.read_bytes()
        write(path, gzip.compress(data) if packing == "gzip" else data.decode().encode(packing))

    def flags(*roles):
        roles = [role for role in roles if header[0] == "nr" and (role, form) != ("id", "map")]
        chosen = [word for role in roles for word in (f"--{role}_column", CHOSEN[role])]
        return [*chosen, *reading, "--img_db", corpus / "img_db", "--overwrite"]

    def prepared(*command):
        tokenizer = ["--tokenizer", corpus / "train_db/tokenizer", "--allow_unknown_tokens"]
        cli(*command, *tokenizer, "--output_dir", tmp_path / "db")
        return records_of(tmp_path / "db").items()

    ids, images, words, _ = zip(*expected)
    records = prepared("prepare-task", "classify", path, *flags(*CHOSEN))
    assert [(id_, r["img_fname"], r["raw"], r["label"]) for id_, r in records] == expected
    records = prepared("prepare-task", "vqa", path, "--min_count", 1, *flags(*CHOSEN))
    assert [(id_, r["img_fname"], r["raw"], *r["scored_answers"]) for id_, r in records] == [
        (*row[:3], row[3].lower()) for row in expected
    ]
    records = prepared("prepare-text", path, *flags("image", "text"))
    assert [(r["img_fname"], r["raw"]) for _, r in records] == list(zip(images, words))

    model = ["--checkpoint", trained, "--input"]
    clean = "".join(json.dumps({"image": i, "text": t}) + "\n" for i, t in zip(images, words))
    scores = []
    for input_flags in (
        [path, *flags("image", "text")],
        [write(tmp_path / "clean", clean), "--img_db", corpus / "img_db"],
    ):
        cli("score", *model, *input_flags, "--output", tmp_path / "scores.jsonl")
        scores.append([line["pll"] for line in read_lines(tmp_path / "scores.jsonl")])
    assert scores[0] == scores[1]
    cli("embed", *model, path, *flags("id", "image", "text"), "--output_dir", tmp_path / "vectors")
    assert [(v["id"], v["text"]) for v in read_lines(tmp_path / "vectors/ids.jsonl")] == list(
        zip(ids, words)
    )
    vocabulary, encoding = TxtTokLmdb(corpus / "val_db").vocabulary, (reading or ["", "utf-8"])[1]
    pairs = Seq2SeqDataset(path, vocabulary, header[2], header[3], encoding=encoding)
    assert list(zip(pairs.source_texts, pairs.target_texts)) == [row[2:] for row in expected]


@pytest.mark.parametrize("flags", [["--sheet", "B"], ["--sheet", "C", "--skip_lines", 2]])
def test_generate_reads_the_sheet_that_it_is_given(cli, corpus, tmp_path, flags):
    book = openpyxl.Workbook()
    for name, rows in [
        ("A", [["red", "blue"]]),
        ("B", [["circle", "star"]]),
        ("C", [["", ""], ["X", "y"], ["circle", "star"]]),
    ]:
        sheet = book.create_sheet(name)
        for row in [["X", "y"], *rows]:
            sheet.append(row)
    book.save(tmp_path / "book.xlsx")
    data = json.dumps(
        {"db": str(tmp_path / "book.xlsx"), "tasks": "seq2seq", "options": {"sheet": "A"}}
    )
    model = ["--model_config", corpus / "micro.json", "--tokenizer", corpus / "train_db/tokenizer"]
    short = ["--num_train_steps", 1, "--n_workers", 0]
    cli("pretrain", *model, *short, "--train_datasets", data, "--output_dir", tmp_path / "run")
    files = ["--input", tmp_path / "book.xlsx", "--output", tmp_path / "out.jsonl"]
    cli("generate", "--checkpoint", tmp_path / "run", "--task", "seq2seq", *files, *flags)
    assert [line["source"] for line in read_lines(tmp_path / "out.jsonl")] == ["circle"]
