"""Caption files in the shapes that people have, each with its right reading."""

import json
import tracemalloc

import pytest

from tests.prepare.support import (
    APPLES,
    CAPTIONS,
    CASES,
    GOATS,
    KITE,
    TRAM,
    advice,
    paired,
    write,
)

pytestmark = pytest.mark.slow

TABLES = CASES / "tables"
PETS = ["a dog", "a cat"]
NINE_DIGITS = [f"{number:09}" for number in range(4)]
COCO = [f"COCO_val2014_{number:012}" for number in (0, 0, 1, 1)]
ANIMALS = ["a dog runs", "a cat sits", "a bird flies", "a fish swims"]


@pytest.mark.parametrize(
    ("name", "flags", "expected", "said"),
    [
        ("tables/cc_first_no_url.tsv", "", paired("123", ANIMALS[1:]), "line 1: it has no URL"),
        ("tables/flickr_noext.txt", "", paired("abcd", ANIMALS), "4 used + 0 left out"),
        ("list_cell_a/captions.csv", "", paired([100, 100, 101, 101]), "1 left out (headers: 1)"),
        ("list_cell_b/caption.tsv", "", paired(["k0", "k0", "k1", "k1"]), ""),
        ("tables/nan.jsonl", "", paired([1000092795, 3], PETS), "line 2: it has no caption"),
        ("tables/joined2.csv", "", paired("ab", PETS), "headers: 2"),
        ("tables/pandas.json", "", paired("ab", PETS), ""),
        ("sidecar/data", "", paired(NINE_DIGITS[:3]), "Read 3: 3 used"),
        ("binary_a/captions.tsv.gz", "", paired("0123"), ""),
        ("binary_b/00000.tar", "", paired(NINE_DIGITS[:3]), "Read 3: 3 used"),
        ("coco_partial_a/filter_cap.json", "", paired("0123"), ""),
        ("json_shape_a/captions.json", "", paired("0123"), ""),
        (
            "json_shape_c/captions.json",
            "--caption_column caption_str --image_column image_id",
            paired(["ab0", "ab1", "ab2", "ab3"]),
            "'reference_strs'",
        ),
        (
            "json_shape_d/sbu.json",
            "--image_column image_urls",
            paired(["kite", "goats", "tram", "apples"]),
            "",
        ),
        ("json_shape_d/sbu.json", "", paired("0123"), "by row number"),
        ("nested_text_a/chat.json", "", paired(NINE_DIGITS), ""),
        ("nested_text_b/a.json", "", paired(COCO, [KITE, GOATS] * 2), ""),
        (
            "tables/q2.csv",
            "",
            paired("234", ["a cat sits", 'a screen of 15"', "a bird"]),
            "line 2: it opens a quotation mark that it does not close",
        ),
    ],
)
def test_the_right_pairs(preparing, name, flags, expected, said):
    assert preparing.text(CASES / name, *flags.split()) == expected
    assert said in preparing.printed
    for key, text in (expected[0], expected[-1]):
        assert f"  {key}: {text.splitlines()[0]}" in preparing.printed.split("as they were read")[1]


def test_a_language_tag_is_no_part_of_a_key(preparing):
    preparing.images(CASES / "token_tag_a/feats")
    found = preparing.text(CASES / "token_tag_a/captions.txt", "--allow_unknown_tokens")
    assert [key for key, _ in found] == ["101_ab.npz", "101_ab.npz", "202_cd.npz"]


def test_a_header_in_unknown_words_asks_for_the_columns(preparing):
    message = preparing.text_refused(TABLES / "de2.csv")
    assert "'Foto', 'Bildtext', 'Autor'" in message and "--caption_column" in message
    for image, text in (("foto", "Bildtext"), (1, 2)):
        found = preparing.text(
            TABLES / "de2.csv", "--image_column", image, "--caption_column", text
        )
        assert found == paired("ab", ["Hund", "Katze"])


def test_unread_caption_columns_are_named_with_a_way_to_read_them(preparing):
    assert preparing.text(TABLES / "multi.csv") == [("a.npz", "a dog")]
    assert "'caption2', 'caption3'" in preparing.printed
    found = preparing.text(TABLES / "multi.csv", *advice(preparing.printed, "--caption_column"))
    assert found == paired("aaa", ["a dog", "a brown dog", "a puppy"])
    assert "not read" not in preparing.printed


@pytest.mark.parametrize(
    ("cell", "expected"),
    [
        ("""['a dog', "a dog's toy"]""", ["a dog", "a dog's toy"]),
        ("['a dog' 'a cat'\n 'a cow']", ["a dog", "a cat", "a cow"]),
        ("('a dog', 'a cat')", PETS),
        ("[{'raw': 'a dog', 'id': None}]", ["a dog"]),
        ("[music] plays", ["[music] plays"]),
        ("[sic]", ["[sic]"]),
        ("[1, 2]", ["[1, 2]"]),
        ('["Hi"] he said', ['["Hi"] he said']),
        ('["a dog", "a c', []),
        ("[]", []),
        ('{"en": "a dog", "de": "ein Hund"}', []),
    ],
)
def test_what_a_cell_spells(preparing, tmp_path, cell, expected):
    quoted = cell.replace('"', '""')
    file = write(tmp_path / "in.csv", f'image,caption\na.jpg,"{quoted}"\nb.jpg,last\n')
    assert [text for _, text in preparing.text(file)] == [*expected, "last"]
    assert ("line 2: it" in preparing.printed) == (not expected)


@pytest.mark.parametrize(
    ("content", "flags"),
    [
        ({"a.jpg": {"caption": KITE}, "b.jpg": {"caption": [GOATS]}}, ""),
        ({"a.jpg": [{"caption": KITE}], "b.jpg": [{"caption": GOATS}]}, ""),
        ({"columns": ["image", "text"], "data": [["a", KITE], ["b", GOATS]]}, ""),
        ({"images": [{"file": "a", "text": KITE}, {"file": "b", "text": GOATS}]}, ""),
        (
            {"train": [{"img": "a", "text": KITE}], "val": [{"img": "b", "text": GOATS}]},
            "--split all",
        ),
        ({"v": 1, "rows": {"x": {"img": "a", "text": KITE}, "y": {"img": "b", "text": GOATS}}}, ""),
        ({"image": {"1": "b", "0": "a"}, "text": {"0": KITE, "1": GOATS}}, ""),
        ([["a.jpg", KITE], ["b.jpg", GOATS]], "--image_column 1 --caption_column 2"),
        (
            [{"image": "a", "t": {"en": KITE}}, {"image": "b", "t": {"en": GOATS}}],
            "--caption_column t.en",
        ),
    ],
)
@pytest.mark.parametrize("indent", [None, 1])
def test_shapes_of_json(preparing, tmp_path, content, flags, indent):
    file = write(tmp_path / "in.json", json.dumps(content, indent=indent))
    assert sorted(preparing.text(file, *flags.split())) == paired("ab")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (json.dumps({"images": ["a", "b"], "captions": CAPTIONS}), "cannot be paired"),
        (json.dumps({KITE: "a.jpg", GOATS: "b.jpg"}), "no image column"),
        (json.dumps({"0": {"pic": "a.jpg", "text": KITE}}), "--image_column"),
        (json.dumps({"data": [{"pic": "a.jpg", "words": KITE}]}), "'pic', 'words'"),
        ('{"image": "a", "caption": "x", "caption": "y"}', "no image column"),
        (f"id,caption\n7,{KITE}\n8,{GOATS}\n", "--image_column"),
        (f"a.jpg,{KITE}\nimage,caption\nb.jpg,{GOATS}\n", "stands above the header in line 2"),
        ("image,split\na.jpg,train\nb.jpg,val\n", "no caption column"),
        (f'// by hand\n{{"1": "{KITE}"}}', "--skip_lines 1"),
        (f"identifier,url,text\ndev-8,http://x.org/a,{KITE}\n", "--image_column identifier"),
        (b"\xd0\xcf\x11\xe0 an old workbook", ".xlsx or CSV"),
        ((CASES / "binary_a/captions.tsv.gz").read_bytes()[:-20], "cut short"),
        ((TABLES / "quote.csv").read_text(), "line 2: a quoted cell is over the limit of 100 line"),
    ],
    ids=lambda value: value if len(value) < 35 else "",
)
def test_what_could_be_misread_is_refused(preparing, tmp_path, content, cause):
    assert cause in preparing.text_refused(write(tmp_path / "in.txt", content))
    assert [entry.name for entry in tmp_path.iterdir()] == ["in.txt"]


def test_a_title_that_could_be_a_record_is_skipped_as_advised(preparing, tmp_path):
    file = write(tmp_path / "in.csv", f"\nExported,2024\ntext,image_id\n{KITE},7\n")
    assert preparing.text(file, *advice(preparing.text_refused(file), "--skip_lines")) == paired(
        "7"
    )
    assert "Read 4: 1 used + 3 left out (--skip_lines: 2, headers: 1)" in preparing.printed


def test_joined_files_may_spell_their_headers_otherwise(preparing, tmp_path):
    text = f"My photos\nimage,caption\na,{KITE}\nIMAGE,Caption\nb,{GOATS}\nfile_name,text\nc,{TRAM}"
    second = write(tmp_path / "more.jsonl", json.dumps({"image": "d", "caption": APPLES}))
    assert preparing.text(write(tmp_path / "in.csv", text), second) == paired("abcd")
    assert "line 1 is no record, and is passed over: 'My photos'" in preparing.printed
    assert "twice" in preparing.text_refused(second, second)


def test_large_cells_are_broken_rows_and_deep_json_is_refused_in_little_memory(preparing, tmp_path):
    tabs = write(tmp_path / "a.tsv", "image\tcaption\na.jpg" + '\t"a"' * 200_000 + "\nb.jpg\tok\n")
    assert preparing.text(tabs) == [("b.npz", "ok")] and "200001 fields" in preparing.printed
    rows = [{"image": "a", "caption": "x" * 30_000_000}, {"image": "b", "caption": "ok"}]
    assert preparing.text(write(tmp_path / "b.json", json.dumps(rows))) == [("b.npz", "ok")]
    assert "over the limit of 10,000 characters" in preparing.printed
    deep = write(tmp_path / "c.json", '[{"image":"a","caption":' + "[" * 20000 + "]" * 20000 + "}]")
    tracemalloc.start()
    assert "limit of 100 levels" in preparing.text_refused(deep)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 20e6


def test_a_config_with_a_repeated_key_is_refused(refused):
    assert "'learning_rate' twice" in refused("pretrain", "--config", TABLES / "dupkey.json")


def test_a_split_by_image_depends_on_the_seed_and_not_on_the_order(preparing, tmp_path):
    rows = [f"{number // 3}.jpg,caption {number},{number % 2}\n" for number in range(120)]

    def held_out(rows, *flags):
        file = write(tmp_path / "in.csv", "image,caption,Odd\n" + "".join(rows))
        train = preparing.text(file, "--val_fraction", 0.25, "--keep_columns", "odd", *flags)
        val = preparing.records(f"{preparing.txt_db}_val")
        keys = {record["img_fname"] for record in val}
        assert (len(train), len(val), len(keys)) == (90, 30, 10) and not keys & dict(train).keys()
        assert all(record["odd"] == str(int(record["raw"][-1]) % 2) for record in val)
        return keys

    assert held_out(rows) == held_out(rows[::-1]) != held_out(rows, "--seed", 1)
    file = tmp_path / "in.csv"
    assert "Did you mean 'caption'" in preparing.text_refused(file, "--keep_columns", "captoin")
    assert "of their own" in preparing.text_refused(file, "--keep_columns", "input_ids")
    inside = ["--val_fraction", 0.5, "--val_output_dir", preparing.txt_db / "val"]
    assert "beside" in preparing.text_refused(file, *inside)
