import csv
import io
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.prepare.support import read_captions
from uniter_data import InputError
from uniter_data.prepare.entries import Entry
from uniter_data.readers.records import Broken

ROWS = [
    ("007", "NA"),
    ("a.jpg", "null"),
    ("b.jpg", "1.0"),
    ("c d.jpg", 'He said "hi", then left; a|b'),
    ("é.jpg", "first line,\nsecond line"),
    ("e.jpg", "un café 犬 кошка"),
    ("f.jpg", '"Quoted" from the start'),
]


@pytest.fixture
def read(tmp_path):
    def run(text, encoding="utf-8", **options):
        path = tmp_path / "captions.txt"
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return [
            str(row).split(", ", 1)[1]
            if isinstance(row, Broken)
            else (row.images[0].name, row.text)
            for row in read_captions(path, encoding=encoding, **options)
            if isinstance(row, Entry | Broken)
        ]

    return run


def written(rows, header=("image", "caption"), **dialect):
    buffer = io.StringIO()
    csv.writer(buffer, **{"lineterminator": "\n", **dialect}).writerows([header, *rows])
    return buffer.getvalue()


def json_lines(rows, names=("image", "caption")):
    return "".join(json.dumps(dict(zip(names, row)), ensure_ascii=False) + "\n" for row in rows)


VARIANTS = {
    "csv": written(ROWS),
    "tsv": written(ROWS, delimiter="\t"),
    "semicolons": written(ROWS, delimiter=";"),
    "pipes": written(ROWS, delimiter="|"),
    "all quoted": written(ROWS, quoting=csv.QUOTE_ALL),
    "all quoted tsv": written(ROWS, delimiter="\t", quoting=csv.QUOTE_ALL),
    "header case": written(ROWS, (" File Name", "TEXT ")),
    "title": "Captions of the image set, 2024\n\n" + written(ROWS),
    "excel's hint": "sep=;\n" + written(ROWS, delimiter=";"),
    "empty rows": written([(), ("", ""), *ROWS[:2], (), *ROWS[2:], ("", "")]),
    "joined files": written(ROWS[:3]) + written(ROWS[3:]),
    "other columns": written(
        [(n, text, "x", image, "") for n, (image, text) in enumerate(ROWS)],
        ("", "comment", "comment_number", "image_name", ""),
    ),
    "a last column without a name": written(
        [(*row, n) for n, row in enumerate(ROWS)], ("image", "caption", "")
    ),
    "jsonl": json_lines(ROWS),
    "jsonl case": "\n"
    + json_lines(ROWS[:2], ("Image", "Sentence"))
    + "\n"
    + json_lines(ROWS[2:], ("image", "sentence")),
    "json list": json.dumps([{"filename": image, "text": text} for image, text in ROWS], indent=1),
    "json map": json.dumps(
        {n: {"image": row[0], "caption": row[1]} for n, row in enumerate(ROWS)}, indent=1
    ),
}


@pytest.mark.parametrize("name", VARIANTS)
@pytest.mark.parametrize(("mark", "newline"), [("", "\n"), ("\ufeff", "\r\n"), ("", "\r")])
def test_every_way_of_saving_gives_the_same_rows(read, name, mark, newline):
    assert read(mark + VARIANTS[name].replace("\n", newline)) == ROWS


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("image_name| n| comment\na.jpg| 0| A dog , running\n", ["A dog , running"]),
        ('image | caption\na.jpg | "x | y" \n', ["x | y"]),
        ("image,caption\na.jpg,A dog, running, fast\n", ["A dog, running, fast"]),
        ("image,caption,\na.jpg,A dog, running\n", ["A dog, running"]),
        ("image,caption,\na.jpg,A dog,0\nb.jpg,A cat,1\n", ["A dog", "A cat"]),
        ('image,caption\na.jpg,"5 inch\nb.jpg,a 6"\nc.jpg,x\n', ['"5 inch', 'a 6"', "x"]),
        ('image\tcaption\na\t"open\nb\tclosed"\nc\t"Title"\n', ['"open', 'closed"', '"Title"']),
        ('image,caption\na.jpg,"He said \\"hi\\", twice"\n', ['He said "hi", twice']),
        ('a.jpg#0\t" Fish " and " chips "\na.jpg#1\tx, y\n', ['" Fish " and " chips "', "x, y"]),
        ("a.jpg,A dog\nb.jpg,A cat, asleep\n", ["A dog", "A cat, asleep"]),
        ("a.jpg#0 A dog, wet\nb.jpg#0 A cat\n", ["A dog, wet", "A cat"]),
        ("A dog\ta.jpg#0\nCat\ta.jpg#1\n", ["A dog", "Cat"]),
        ("a.jpg|0|A dog|x\nb.jpg|1|A cat|y\n", ["A dog", "A cat"]),
        ('{"image": 7, "caption": 1.0}', ["1.0"]),
        ('{"image": "a", "captions": ["x", "y"]}\n', ["x", "y"]),
    ],
)
def test_hand_typed_text_is_kept(read, text, expected):
    assert [row[1] for row in read(text)] == expected


@given(
    st.lists(
        st.text('ab ,;|"\n\té犬\\', min_size=1).map(str.strip).filter(bool), min_size=1, max_size=5
    ),
    st.sampled_from(",;"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_whatever_csv_writes_is_read_back(read, texts, delimiter, quoting):
    rows = [(f"{number}.jpg", text) for number, text in enumerate(texts)]
    assert read(written(rows, delimiter=delimiter, quoting=quoting)) == rows


@pytest.mark.parametrize("row", ["{text}\thttp://x.org/{n}.jpg", "https://x.org/{n}.jpg\t{text}"])
def test_urls_mean_images_named_by_row_number(read, row):
    lines = [row.format(text=text, n=n + 5) for n, text in enumerate(["a dog", "", "a cat"])]
    expected = [("0", "a dog"), "line 3: it has no caption", ("2", "a cat")]
    assert read("\n".join(["A title", *lines])) == expected


@pytest.mark.parametrize("name", ["{}.jpg", "{}", "http://x.org/{}"])
@pytest.mark.parametrize(
    "note",
    [{"version": "1.0"}, {"description": "Our pets"}, {"made by": {"url": "http://x.org"}}],
)
def test_a_note_in_a_map_of_images_is_no_caption(read, name, note):
    rows = [(name.format(number), f"{number} dogs") for number in range(3)]
    reported, *found = read(json.dumps(note | dict(rows)))
    assert found == rows and reported.startswith(f"item {next(iter(note))!r}: unlike the other")


@pytest.mark.parametrize("keys", [("a1B", "9xY", "abC"), ("1.jpg", "2.jpg", "dog.jpg")])
def test_an_image_in_a_map_need_have_no_digit(read, keys):
    assert read(json.dumps(dict.fromkeys(keys, "a dog"))) == [(key, "a dog") for key in keys]


def test_broken_rows_are_named_by_line_and_the_rest_goes_on(read):
    assert read('image,caption\na,"x\ny"\nb\n,z\nc,1,2\nd,ok\ne,' + "x" * 10_001) == [
        ("a", "x\ny"),
        "line 4: it has no caption",
        "line 5: it has no image",
        "line 6: it has 3 fields, not 2",
        ("d", "ok"),
        "line 8: its caption is over the limit of 10,000 characters",
    ]
    assert read(
        '{"image": "a", "cap\n{"image": "b", "caption": "ok"}\n{"image": "c", "caption": null}'
    ) == [
        "line 1: it is not a JSON object",
        ("b", "ok"),
        "line 3: it has no caption",
    ]


def test_an_ambiguous_file_names_the_flag_that_settles_it(read):
    text = "image,caption,text\na,x,y\n"
    with pytest.raises(InputError, match=r"'caption' and 'text'.*--caption_column"):
        read(text)
    assert read(text, columns={"text": ["Text"]}) == [("a", "y")]
    with pytest.raises(InputError, match=r"no image column among 'pic', 'words'.*--image_column"):
        read("pic,words\na,x\n")
    assert read("pic,words\na,x\n", columns={"image": ["pic"], "text": ["words"]}) == [("a", "x")]


@pytest.mark.parametrize(("encoding", "line"), [("cp1252", 2), ("utf-16", 1)])
def test_another_encoding_is_named_not_guessed(read, encoding, line):
    data = "image,caption\na,café\n".encode(encoding)
    with pytest.raises(InputError, match=f"line {line} is not utf-8.*--encoding"):
        read(data)
    assert read(data, encoding) == [("a", "café")]


@pytest.mark.parametrize(
    ("text", "line"),
    [
        ("```csv\nimage,caption\na,x\n```\n", 4),
        ('{"image": "a", "caption": "x"}\n// made by hand\n{"image": "b", "caption": "y"}\n', 2),
        ("image,caption\na,x\ncaption,image\ny,b\n", 3),
        ("image,caption\na,x\nText,File Name\ny,b\n", 3),
    ],
)
def test_what_no_program_writes_is_refused_by_its_line(read, text, line):
    with pytest.raises(InputError, match=f"line {line} is a "):
        read(text)


def test_a_stray_quotation_mark_costs_only_its_own_row(read):
    assert read('image_id,caption\n1,a cat\n2,"a dog\n3,a hen\n4,a nail of 5"\n5,an owl\n') == [
        ("1", "a cat"),
        "line 3: it opens a quotation mark that it does not close",
        ("3", "a hen"),
        ("4", 'a nail of 5"'),
        ("5", "an owl"),
    ]
    assert read('image_id,caption\n1,"built in\n1990, in stone"\n') == [
        ("1", "built in\n1990, in stone")
    ]
