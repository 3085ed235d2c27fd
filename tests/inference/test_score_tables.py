"""Foils, and rows of two captions and two images."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import uniter
from tests.prepare.support import SMALL, captions_table, jpeg, write
from tests.support import read_lines
from uniter_data import TxtTokLmdb

TRUE, FALSE = "the red circle on sand", "the blue star on snow"


@pytest.fixture
def score(cli, refused, trained, corpus, tmp_path):
    def run(rows, *flags, is_refused=False):
        table = write(tmp_path / "in.json", json.dumps(rows))
        command = [
            "score",
            "--checkpoint",
            trained,
            "--img_db",
            corpus / "img_db",
            "--input",
            table,
        ]
        command += ["--output", tmp_path / "out.jsonl", *flags]
        if is_refused:
            return refused(*command)
        run.printed = cli(*command)
        return read_lines(tmp_path / "out.jsonl")

    return run


@pytest.fixture(scope="module")
def scenes(corpus):
    """Each image with one of its captions."""
    db = TxtTokLmdb(corpus / "val_db")
    return [(key, db[ids[0]]["raw"]) for key, ids in db.img2txts.items()]


def test_a_second_column_of_sentences_is_a_foil_or_is_refused(score, scenes):
    def added(foil_name, *flags, **options):
        rows = {"0": {"filename": scenes[0][0], "caption": TRUE, foil_name: FALSE}}
        found = score(rows, *flags, **options)
        return found if options else {k: v for k, v in found[0].items() if k not in rows["0"]}

    expected = added("foil")
    assert expected.keys() >= {"caption_pll", "foil_pll", "wins", "blind_wins"}
    assert added("negative_caption") == expected and "the true caption wins" in score.printed
    assert "--foil_column distractor" in added("distractor", is_refused=True)
    assert added("distractor", "--foil_column", "distractor") == expected
    assert added("distractor", "--text_column", "caption")["pll"] == pytest.approx(
        expected["caption_pll"], abs=1e-4
    )
    numbered = [{"image": scenes[0][0], "sentence1": TRUE, "sentence2": FALSE}]
    assert "--foil_column sentence2" in score(numbered, is_refused=True)


def test_winoground_scores_agree_with_single_scores(score, scenes, trained, corpus):
    model, pairs = (
        uniter.load(trained, img_db=corpus / "img_db"),
        list(zip(scenes[:20], scenes[20:])),
    )
    pairs += [((first[0], second[1]), (second[0], first[1])) for first, second in pairs[:5]]
    # Of these, the longer caption is the less likely with either image.
    pairs += [(first, (second[0], f"{second[1]} {second[1]}")) for first, second in pairs[:5]]
    rows = [
        {
            "image_0": a[0].removesuffix(".npz"),
            "image_1": b[0],
            "caption_0": a[1],
            "caption_1": b[1],
        }
        for a, b in pairs
    ]
    lines, expected = score(rows), []
    for pair in pairs:
        pll = [[model.score(text, image).pll for image, _ in pair] for _, text in pair]
        text = pll[0][0] > pll[1][0] and pll[1][1] > pll[0][1]
        image = pll[0][0] > pll[0][1] and pll[1][1] > pll[1][0]
        expected.append([text, image, text and image])
    assert [
        [line[f"{name}_wins"] for name in ("text", "image", "group")] for line in lines
    ] == expected
    shares = [sum(column) / len(pairs) for column in zip(*expected)]
    assert shares[0] != shares[1] and 0 < shares[2] < 1
    assert f"model 30 {' '.join(f'{share:.1%}' for share in shares)}" in " ".join(
        score.printed.split()
    )
    as_lists = [{"images": [a[0], b[0]], "caption": a[1], "foil": b[1]} for a, b in pairs]
    assert [line["group_wins"] for line in score(as_lists)] == [wins[2] for wins in expected]


def test_photographs_score_alike_from_a_folder_a_table_and_a_database(cli, corpus, tmp_path):
    for number in range(2):
        write(tmp_path / f"photos/ex_{number}.png", jpeg(number))
    cli("prepare-images", tmp_path / "photos", *SMALL, "--output_dir", tmp_path / "img")
    table = captions_table(tmp_path / "t.csv", [("ex_0", TRUE), ("ex_1", FALSE)])
    tokenizer = ["--tokenizer", corpus / "train_db/tokenizer"]
    cli("prepare-text", table, *tokenizer, "--output_dir", tmp_path / "txt")
    data = {"db": str(tmp_path / "txt"), "img": str(tmp_path / "img"), "tasks": "mlm"}
    keys = {"train_datasets": data, "num_train_steps": 1, "n_workers": 0}
    run = uniter.pretrain(output_dir=tmp_path / "run", model_config=corpus / "micro.json", **keys)
    captions = {"caption_0": TRUE, "caption_1": FALSE}
    named = write(
        tmp_path / "t.jsonl", json.dumps(captions | {"image_0": "ex_0", "image_1": "ex_1"})
    )
    held = {f"image_{n}": {"bytes": jpeg(n), "path": None} for n in range(2)}
    pq.write_table(pa.Table.from_pylist([captions | held]), tmp_path / "t.parquet")
    cli("prepare-images", tmp_path / "t.parquet", *SMALL, "--output_dir", tmp_path / "held")

    def scores(*flags):
        cli(
            "score", "--checkpoint", run.path, "--output", tmp_path / "out.jsonl", "--input", *flags
        )
        (line,) = read_lines(tmp_path / "out.jsonl")
        assert len(line["image_0"]) < 40
        return [value for name, value in line.items() if name.endswith("_pll")]

    expected = pytest.approx(scores(named, "--img_db", tmp_path / "img"), abs=1e-3)
    assert scores(named, "--image_dir", tmp_path / "photos") == expected
    assert scores(tmp_path / "t.parquet") == expected
    assert scores(tmp_path / "t.parquet", "--img_db", tmp_path / "held") == expected


@pytest.mark.parametrize(
    ("cells", "columns"),
    [
        ({"negs": [FALSE, "a star"]}, "negs"),
        ({"negs": str([FALSE, "a star"])}, "negs"),
        ({"a": FALSE, "b": "a star"}, "a,b"),
    ],
)
def test_each_of_several_foils_gets_a_line(score, scenes, cells, columns):
    row = {"image": scenes[0][0], "caption": TRUE}
    (alone,) = score([row | {"foil": FALSE}])
    lines = score([row | cells], "--foil_column", columns)
    assert [line["foil"] for line in lines] == [FALSE, "a star"]
    assert lines[0]["foil_pll"] == pytest.approx(alone["foil_pll"], abs=1e-4)
