"""A caption meets its own image, or the command names the flag that settles it, and that works."""

import pytest

from tests.prepare.support import CAPTIONS, CASES, KITE, advice, paired, write, write_features

pytestmark = pytest.mark.slow

ROWS = [f"{text}\thttps://example.org/{name}.jpg\n" for text, name in zip(CAPTIONS, "wxyz")]


def case(preparing, name):
    preparing.images(CASES / name / "feats")
    return next((CASES / name).glob("captions.*"))


def test_ids_beside_row_numbers(preparing):
    file = case(preparing, "url_table_a")
    message = preparing.text_refused(file)
    assert preparing.text(file, *advice(message, "--image_column")) == paired("3102")
    assert preparing.text(file, *advice(message, "--first_row")) == paired("0123")


def test_images_that_count_from_one(preparing):
    file = case(preparing, "row_shift_a")
    message = preparing.text_refused(file)
    assert "seem to count from 1" in message
    assert preparing.text(file, *advice(message, "--first_row")) == paired("1234")


def test_a_row_finds_its_padded_name(preparing):
    assert preparing.text(case(preparing, "padded_rows_a")) == paired(f"{n:09}" for n in range(4))


def test_an_id_that_a_table_spells_out_is_not_padded(preparing, tmp_path):
    preparing.images(write_features(tmp_path / "f", ["007"]))
    assert "look like '007.npz'" in preparing.text_refused(write(tmp_path / "t", "image,text\n7,x"))


@pytest.mark.parametrize(
    ("lines", "stems", "flag", "expected"),
    [
        ([*ROWS[:2], "\t\n", *ROWS[2:]], "01234", "--empty_rows", "0134"),
        (["Exported\tMay 2024\n", *ROWS], "0123", "--skip_lines", "0123"),
        (["My captions\t\n", *ROWS], "0123", "--skip_lines", "0123"),
        (["a row that lost its URL and its tab\n", *ROWS], "1234", "--first_row", "1234"),
        (ROWS, "wxyz", "--image_column", "wxyz"),
    ],
)
def test_a_doubtful_count_is_settled_as_advised(preparing, tmp_path, lines, stems, flag, expected):
    preparing.images(write_features(tmp_path / "f", stems))
    file = write(tmp_path / "in.tsv", "".join(lines))
    assert preparing.text(file, *advice(preparing.text_refused(file), flag)) == paired(expected)


@pytest.mark.parametrize(
    ("stems", "cause"),
    [
        (["00", "01", "002"], "not the rows of one table"),
        (["a/0", "b/0"], "not the rows of one table"),
        ([f"{n:09}" for n in (0, 1, 10, 11)], "power of ten"),
        ([f"{n:09}" for n in (1, 2, 3, 4)], "count from 1"),
    ],
)
def test_names_that_are_no_row_numbers(preparing, tmp_path, stems, cause):
    preparing.images(write_features(tmp_path / "f", stems))
    assert cause in preparing.text_refused(write(tmp_path / "in.tsv", "".join(ROWS)))


def test_several_tables_of_urls_count_on_only_when_told_to(preparing, tmp_path):
    files = [write(tmp_path / f"{n}.tsv", "".join(ROWS[n : n + 2])) for n in (0, 2)]
    flags = advice(preparing.text_refused(*files), "--first_row")
    assert preparing.text(*files, *flags) == paired("0123")


def test_another_folders_file_is_no_match(preparing, tmp_path):
    file = case(preparing, "other_folder_a")
    message = preparing.text_refused(file)
    assert "another folder" in message and "train/1.npz" in message and "--match_by_name" in message
    assert preparing.text(file, "--match_by_name") == paired("12")
    preparing.images(CASES / "other_folder_a/feats/train")
    assert "another folder" in preparing.text_refused(file)
    both = write(tmp_path / "in.csv", f"image,text\nval/1.jpg,no\ntrain/1.jpg,{KITE}\n")
    assert preparing.text(both) == paired("1")
    assert preparing.text(write(both, f"image,text\n/old/images/1.jpg,{KITE}\n")) == paired("1")


def test_merged_shards_remember_the_folders(cli, preparing, tmp_path):
    for shard in "12":
        folder = CASES / "other_folder_a/feats"
        cli("prepare-images", folder, "--shard", f"{shard}/2", "--output_dir", tmp_path / shard)
    preparing.images(tmp_path / "1", tmp_path / "2")
    assert "another folder" in preparing.text_refused(CASES / "other_folder_a/captions.csv")
