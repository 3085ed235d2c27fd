"""Merging, cutting, cleaning and splitting, from files and from text databases."""

import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.prepare.support import captions_table, records_of, write, write_features
from tests.support import read_json, write_captions
from uniter_data import TxtTokLmdb
from uniter_data.prepare.entries import Entry
from uniter_data.prepare.held_out import HeldOut, Units
from uniter_data.repeats import Repeats

pytestmark = pytest.mark.slow

FIRST = [(f"{n}.jpg", f"Kite number {n}") for n in range(6)]
SECOND = [("2.jpg", "Kite number 2"), ("7.jpg", '"[""looks like a list""]"'), ("8.jpg", "Goats")]


@pytest.fixture
def prepare(cli, tmp_path):
    def run(name, *inputs):
        inputs = [
            captions_table(tmp_path / f"{name}{n}.csv", each) if isinstance(each, list) else each
            for n, each in enumerate(inputs)
        ]
        run.printed = cli("prepare-text", *inputs, "--output_dir", tmp_path / name)
        return tmp_path / name

    return run


def test_databases_merge_and_cut_as_their_files_do(prepare, tmp_path):
    parts = prepare("a", FIRST), prepare("b", SECOND)
    assert records_of(prepare("merged", *parts)) == records_of(prepare("whole", FIRST, SECOND))
    assert records_of(prepare("mixed", parts[0], SECOND)) == records_of(tmp_path / "whole")
    for name, flags in [
        ("cut", ["--images", write(tmp_path / "list.txt", "2.jpg\n8.jpg\n")]),
        ("split", ["--val_fraction", 0.3, "--seed", 1]),
        ("uncased", ["--tokenizer", "bert-base-uncased"]),
    ]:
        expected = records_of(prepare(f"{name}_files", FIRST, SECOND, *flags))
        assert (
            records_of(prepare(name, *parts, *flags)) == expected != records_of(tmp_path / "whole")
        )


def test_uniters_database_keeps_its_fields(prepare, flickr, tmp_path):
    stored = records_of(flickr / "txt_db")
    one = prepare(
        "one", flickr / "txt_db", "--images", write(tmp_path / "list.txt", "1000092795.jpg")
    )
    assert list(records_of(one).values()) == list(stored.values())[:5]
    roberta = prepare("anew", flickr / "txt_db", "--tokenizer", "FacebookAI/roberta-base")
    db = TxtTokLmdb(roberta, -1)
    assert db.vocabulary.decode(db["0"]["input_ids"]) == stored["0"]["raw"] == db["0"]["raw"]
    assert "toked_caption" not in db["0"] and db["0"]["sentid"] == 0


def test_a_database_of_bare_ids_is_copied_but_not_tokenized_anew(prepare, refused, tmp_path):
    bare = write_captions(tmp_path / "bare", [([7, 8], "a"), ([7, 8], "a"), ([9], "dir/b")])
    assert list(records_of(prepare("copy", bare, "--dedupe")).values()) == [
        {"input_ids": [7, 8], "img_fname": "a"},
        {"input_ids": [9], "img_fname": "dir/b"},
    ]
    output = ["--output_dir", tmp_path / "out"]
    assert "only token ids" in refused(
        "prepare-text", bare, "--tokenizer", "bert-base-cased", *output
    )
    assert "--tokenizer" in refused("prepare-text", bare, prepare("a", FIRST), *output)
    assert "remove the input" in refused("prepare-text", bare, "--output_dir", bare, "--overwrite")


def test_merging_refuses_two_files_under_one_key(prepare, refused, tmp_path):
    parts = [prepare(name, [(f"{name}/1.jpg", "A kite")]) for name in ("train", "val")]
    assert "--match_by_name" in refused("prepare-text", *parts, "--output_dir", tmp_path / "out")


def test_a_labelled_database_keeps_its_ids_and_labels(prepare, cli, tmp_path):
    table = write(
        tmp_path / "t.csv", "id,image,text,label\nx,1.jpg,,a\ny,2.jpg,hi,b\nz,3.jpg,ho,a\n"
    )
    cli("prepare-task", "classify", table, "--output_dir", tmp_path / "labels")
    cut = prepare(
        "cut", tmp_path / "labels", "--images", write(tmp_path / "list.txt", "1.jpg\n3.jpg")
    )
    assert records_of(cut) == {id_: records_of(tmp_path / "labels")[id_] for id_ in "xz"}
    assert read_json(cut / "meta.json")["task"] == {"name": "classify", "kind": "one label"}


def test_check_counts_what_cleaning_drops(prepare, cli, tmp_path):
    junk = [(f"{n}.jpg", "Click here to download") for n in range(12)]
    dirty = prepare(
        "dirty", [*FIRST, *junk, FIRST[1], ("1.jpg", "Kite  number 1"), ("9.jpg", FIRST[1][1])]
    )
    features = write_features(tmp_path / "features", range(12))
    shutil.copy(features / "3.npz", features / "copy.npz")
    cli("prepare-images", features, "--output_dir", tmp_path / "img")
    printed = cli("check", "--txt_db", dirty, "--img_db", tmp_path / "img")
    assert "repeated pairs of caption and image: 2;" in printed
    assert "over 10 images: 12, such as 'Click here to download' on 12" in printed
    assert "under a second key: 1, such as 'copy.npz' of '3.npz'" in printed
    clean = prepare("clean", dirty, "--dedupe", "--max_images_per_caption", 10)
    assert "7 used + 14 left out (on too many images: 12, repeated pairs: 2)" in prepare.printed
    assert [record["raw"] for record in records_of(clean).values()] == [
        *(text for _, text in FIRST),
        FIRST[1][1],
    ]
    assert "caption and image: 0\n" in cli("check", "--txt_db", clean)


@given(st.lists(st.tuples(st.lists(st.integers(0, 2), max_size=2), st.sampled_from("abc"))))
def test_repeats_agree_with_counting_by_hand(rows):
    repeats = Repeats(None)
    for ids, image in rows:
        repeats.add(ids, image, str)
    is_repeat, images = repeats.count()
    assert is_repeat.tolist() == [row in rows[:n] for n, row in enumerate(rows)]
    assert images.tolist() == [len({i for t, i in rows if t == ids and t}) or 1 for ids, _ in rows]


def split_of(rows, **options):
    """`rows` are each an image or none, a group or none, and a class."""
    units, entries = Units(), []
    for number, (image, group, label) in enumerate(rows):
        entry = Entry("", f"text {number}", [], {}, group=group, classes=[label])
        entries.append((entry, [image] if image else []))
        units.add(*entries[-1])
    chosen = units.chosen(HeldOut(None, **options))
    return [units.of(*entry) in chosen for entry in entries]


@given(
    st.lists(
        st.tuples(
            *(st.sampled_from(["", "", *names]) for names in ("abcdefgh", "pqrs")), st.just("x")
        )
    ),
    st.booleans(),
)
def test_no_image_or_group_is_on_both_sides(rows, stratify):
    rows += [("", "", "x")] * 2
    sides = split_of(rows, fraction=0.3, stratify=stratify)
    assert set(sides) == {False, True}
    for column in (0, 1):
        seen = {(row[column], side) for row, side in zip(rows, sides) if row[column]}
        assert len(seen) == len({name for name, _ in seen})


@given(
    st.lists(st.integers(2, 40), min_size=1, max_size=6), st.floats(0.05, 0.9), st.integers(0, 9)
)
def test_each_class_gets_its_share(sizes, fraction, seed):
    rows = [("", "", str(label)) for label, size in enumerate(sizes) for _ in range(size)]
    sides = split_of(rows, fraction=fraction, seed=seed, stratify=True)
    for label, size in enumerate(sizes):
        held = sum(side for row, side in zip(rows, sides) if row[2] == str(label))
        assert 0 < held < size and abs(held - fraction * size) < 1


def test_splitting_a_table_without_images(cli, refused, tmp_path):
    rows = [f"note {n},p{n // 3},{'rare' if n in (0, 59) else 'usual'}" for n in range(60)]
    table = write(tmp_path / "t.csv", "\n".join(["text,patient,label", *rows]))
    command = ["prepare-task", "classify", table, "--output_dir", tmp_path / "db", "--overwrite"]

    def sides(name, *flags):
        cli(*command, "--val_fraction", 0.2, "--keep_columns", "patient", *flags)
        return [[r[name] for r in records_of(tmp_path / db).values()] for db in ("db", "db_val")]

    assert list(map(len, sides("label"))) == [48, 12]
    assert [side.count("rare") for side in sides("label", "--stratify")] == [1, 1]
    trained, held = sides("patient", "--group_column", "Patient")
    assert len(held) == 12 and set(trained).isdisjoint(held)
    assert [s.count("rare") for s in sides("label", "--stratify", "--group_column", "patient")] == [
        1,
        1,
    ]
    assert "--val_fraction" in refused(*command, "--stratify")
    assert "no group column" in refused(*command, "--val_fraction", 0.2, "--group_column", "ward")
