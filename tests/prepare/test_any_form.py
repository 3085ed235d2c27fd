"""Known pairs, in any form and with any clutter, give those pairs or a refusal. Never others."""

import csv
import gzip
import io
import json
from collections import Counter

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
from hypothesis import event, given, settings
from hypothesis import strategies as st

from tests.prepare.support import paired, read_captions, write
from uniter_data import InputError
from uniter_data.prepare.entries import Entry
from uniter_data.readers.skipping import Skipper

WORDS = ["a", "dog", "NA", "007", "café", "犬", '"big"', "it's", "red,", "x;", "[sic]", "caption"]
TITLES = ["Captions of the set", "Exported on 3 May, 2024", "# made by a script", "Flickr"]
LINE_FORMS = [",", "\t", ";", "|", "xlsx", "jsonl"]
sentences = st.lists(st.sampled_from(WORDS), min_size=2, max_size=5).map(" ".join)
# A row is a caption, or None for one that lacks it, or "" for an empty line.
rows_of = st.lists(st.one_of(sentences, sentences, st.sampled_from([None, ""])), max_size=8)


def save(path, form, header, rows, titles, newline):
    """`rows` are lists of cells, and an empty one is an empty line."""
    lines = [[title] for title in titles] + [header] * bool(header) + rows
    records = [dict(zip(header or (), row)) for row in rows if row]
    if form == "xlsx":
        book = openpyxl.Workbook()
        for line in lines:
            book.active.append(line)
        book.save(path)
    elif form == "jsonl":
        objects = [json.dumps(dict(zip(header, row))) if row else "" for row in rows]
        write(path, newline.join([*titles, *objects, ""]))
    elif form in LINE_FORMS:
        buffer = io.StringIO()
        buffer.writelines(title + newline for title in titles)
        csv.writer(buffer, delimiter=form, lineterminator=newline).writerows(lines[len(titles) :])
        write(path, buffer.getvalue())
    elif form == "parquet":
        pq.write_table(pa.Table.from_pylist(records), path)
    else:
        columns = {name: [record[name] for record in records] for name in header}
        shapes = {
            "list": records,
            "under a key": {"version": 1, "data": records},
            "lists": columns,
            "pandas": {name: dict(enumerate(cells)) for name, cells in columns.items()},
        }
        write(path, json.dumps(shapes[form]))


@settings(max_examples=300)
@given(
    texts=st.tuples(rows_of, sentences, sentences).map(lambda parts: [*parts[0], *parts[1:]]),
    form=st.sampled_from([*LINE_FORMS, "parquet", "list", "under a key", "lists", "pandas"]),
    name=st.sampled_from(["{}.jpg", "my photos/p {}.PNG", "https://x.org/{}", "ab{}", "00{}"]),
    header=st.sampled_from([None, ["image", "caption"], ["File Name", "TEXT"]]),
    titles=st.lists(st.sampled_from(TITLES), max_size=2),
    is_flipped=st.booleans(),
    is_packed=st.booleans(),
    newline=st.sampled_from(["\n", "\r\n"]),
)
def test_the_right_pairs_and_counts_or_a_refusal(
    tmp_path, texts, form, name, header, titles, is_flipped, is_packed, newline
):
    by_number = name.startswith("http")
    if header is None and form not in LINE_FORMS[:-1]:
        header = ["img", "sentence"]
    if header and by_number:
        header = ["url", header[1]]
    if form not in LINE_FORMS:
        texts, titles = [text for text in texts if text != ""], []
    if form == "jsonl":  # where it would be a comment
        titles = [title.strip("# ") for title in titles]
    order = -1 if is_flipped else 1
    rows = [[name.format(n + 5), t][::order] if t != "" else [] for n, t in enumerate(texts)]
    path = tmp_path / "in"
    save(path, form, header and header[::order], rows, titles, newline)
    if is_packed and form not in ("xlsx", "parquet"):
        write(path, gzip.compress(path.read_bytes()))

    skipper, found = Skipper(lambda text: None), []
    try:
        for read in read_captions(path):
            found.append(read) if isinstance(read, Entry) else skipper.take(read)
    except InputError as error:
        event("refused")
        assert "--" in str(error)
        assert by_number or not header, "nothing is in doubt where a header names the images"
        return
    filled = [(n, text) for n, text in enumerate(texts) if text != ""]
    assert [(caption.images[0].name, caption.text) for caption in found] == [
        (str(row) if by_number else name.format(n + 5), text)
        for row, (n, text) in enumerate(filled)
        if text
    ]
    has_header = bool(header) and form in LINE_FORMS[:-1]
    counts = Counter(headers=has_header, titles=len(titles), broken=texts.count(None))
    assert +skipper.left_out == +(counts + Counter({"empty rows": texts.count("")}))


def test_a_workbook_is_read_as_it_is_shown(preparing, tmp_path):
    book = openpyxl.Workbook()
    for row in [["Image ID", "Text"], [7.0, "one\ntwo"], [8, "#N/A"], [9, True], [10, 1.5]]:
        book.active.append(row)
    book.active["A2"].number_format = "000"
    book.create_sheet("Empty")
    book.save(tmp_path / "in.xlsx")
    expected = paired(["007", 9, 10], ["one\ntwo", "TRUE", "1.5"])
    assert preparing.text(tmp_path / "in.xlsx") == expected
    assert "line 3: it has no caption" in preparing.printed
    book.create_sheet("Notes").append(["to do"])
    book.save(tmp_path / "in.xlsx")
    assert preparing.text(tmp_path / "in.xlsx") == expected
    assert "the sheet 'Sheet' (not 'Notes')" in preparing.printed
    book["Notes"].append(["image", "caption"])
    book.save(tmp_path / "in.xlsx")
    assert "'Sheet', 'Notes'. Choose one with --sheet" in preparing.text_refused(
        tmp_path / "in.xlsx"
    )
    assert preparing.text(tmp_path / "in.xlsx", "--sheet", "sheet") == expected
