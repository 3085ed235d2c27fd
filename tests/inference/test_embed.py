import tracemalloc

import numpy as np
import pytest

import uniter
from tests.support import read_lines
from uniter.inference.embed_files import write_vectors
from uniter_data import DetectFeatLmdb, TxtTokLmdb

ALL = ["--vectors", "pooled", "mean", "words", "regions"]


@pytest.fixture
def embed(cli, versatile, corpus, tmp_path):
    def run(*flags):
        said = cli(
            "embed",
            "--checkpoint",
            versatile,
            "--output_dir",
            tmp_path / "out",
            "--overwrite",
            *flags,
        )
        arrays = {file.stem: np.load(file) for file in (tmp_path / "out").glob("*.npy")}
        return read_lines(tmp_path / "out/ids.jsonl"), arrays, said

    return run


def test_a_database_gives_the_vectors_of_the_python_call(embed, versatile, corpus):
    lines, arrays, _ = embed("--txt_db", corpus / "train_db", "--img_db", corpus / "img_db", *ALL)
    db, model = TxtTokLmdb(corpus / "train_db"), uniter.load(versatile, img_db=corpus / "img_db")
    assert [line["id"] for line in lines] == list(db.id2len)
    expected = model.embed([db[line["id"]]["raw"] for line in lines], [x["image"] for x in lines])
    for row, (line, own) in enumerate(zip(lines, expected)):
        words, regions = (arrays[kind][slice(*line[kind])] for kind in ("words", "regions"))
        found = [arrays["pooled"][row], arrays["mean"][row], words, regions]
        wanted = [own.pooled, own.tokens[1:-1].mean(0), own.tokens[1:-1], own.regions]
        np.testing.assert_allclose(np.vstack(found), np.vstack(wanted), atol=1e-4)
        assert (len(line["tokens"]), len(line["boxes"])) == (len(words), len(regions))


@pytest.mark.parametrize(
    "table",
    [
        "id,text\n007,a red circle\nb,a square\n",
        "\ufeffMy sentences\r\n\r\nID;Caption\r\n007;a red circle\r\n\r\nb;a square",
        "text\tid\na red circle\t007\na square\tb\n",
    ],
)
def test_a_table_keeps_its_ids(embed, tmp_path, table):
    (tmp_path / "in.csv").write_text(table)
    lines, arrays, _ = embed("--input", tmp_path / "in.csv", "--dtype", "float16")
    assert lines == [{"id": "007", "text": "a red circle"}, {"id": "b", "text": "a square"}]
    assert (arrays["mean"].shape, arrays["mean"].dtype) == ((2, 32), np.float16)


def test_images_alone(embed, corpus):
    db = DetectFeatLmdb(corpus / "img_db")
    lines, arrays, _ = embed("--img_db", corpus / "img_db", "--vectors", "mean", "regions")
    assert [line["id"] for line in lines] == list(db) and np.isfinite(arrays["mean"]).all()
    assert len(arrays["regions"]) == sum(map(db.count, db))


def test_memory_does_not_grow_with_the_input(versatile, tmp_path):
    runner, peaks = uniter.load(versatile).runner, []
    sentence = runner.sentence("a red circle above a blue square", None)
    for count in (600, 6000):
        tracemalloc.start()
        items = (({"id": n}, sentence) for n in range(count))
        write_vectors(runner, items, ["words"], tmp_path / str(count))
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 2 * peaks[0]


def test_refusals_leave_nothing(refused, versatile, corpus, tmp_path):
    flags = ["embed", "--checkpoint", versatile, "--output_dir", tmp_path / "out"]
    assert "one of" in refused(*flags)
    assert "--img_db" in refused(*flags, "--txt_db", corpus / "val_db", *ALL)
    (tmp_path / "in.csv").write_text("text,image\n" + "a circle,\n" * 300 + "a circle,absent.jpg\n")
    assert "302" in refused(*flags, "--input", tmp_path / "in.csv", "--vectors", "mean")
    assert [entry.name for entry in tmp_path.iterdir()] == ["in.csv"]
