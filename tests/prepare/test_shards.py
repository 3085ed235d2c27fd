"""Photographs that come with their captions: in folders, tar shards and Parquet."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from tests.prepare.support import (
    CAPTIONS,
    CASES,
    GOATS,
    KITE,
    SMALL,
    TRAM,
    advice,
    jpeg,
    paired,
    write,
    write_tar,
)
from uniter_data import DetectFeatLmdbWriter
from uniter_data.readers.decoding import read_photograph
from uniter_data.readers.records import Broken

pytestmark = pytest.mark.slow


def samples(names, first_seed=0):
    return {
        f"{name}.{suffix}": content
        for number, name in enumerate(names, first_seed)
        for suffix, content in (("jpg", jpeg(number)), ("txt", CAPTIONS[number]))
    }


def assert_same_features(first, second):
    for one, other in zip(first, second, strict=True):
        np.testing.assert_allclose(one["features"], other["features"], atol=0.02)


def test_a_webdataset_shard_gives_images_and_captions(preparing):
    assert len(preparing.images(CASES / "binary_b/00000.tar")) == 3
    assert "Read 9: 3 used + 6 left out (other files: 6)" in preparing.printed
    assert preparing.text(CASES / "binary_b/00000.tar") == paired(f"{n:09}" for n in range(3))


def test_every_container_gives_each_caption_its_own_photograph(preparing, tmp_path):
    members = samples("abcd")
    for name, content in members.items():
        write(tmp_path / "folder" / name, content)
    by_suffix = dict(sorted(members.items(), key=lambda item: item[0][-3:]))
    write_tar(tmp_path / "apart.tar.gz", {f"./{name}": data for name, data in by_suffix.items()})
    rows = [
        {"image": {"bytes": members[f"{name}.jpg"], "path": path}, "text": [text]}
        for name, path, text in zip("abcd", ["a.jpg", None, "c.jpg", None], CAPTIONS)
    ]
    table = pa.Table.from_pylist(rows + rows[:1])
    pq.write_table(table, tmp_path / "hub.parquet")
    write(tmp_path / "saved/state.json", "{}")
    with pa.ipc.new_stream(str(tmp_path / "saved/data-00000.arrow"), table.schema) as writer:
        writer.write_table(table)
    found = []
    for name in ("folder", "apart.tar.gz", "hub.parquet", "saved"):
        images = preparing.images(tmp_path / name)
        keys = {text: key for key, text in preparing.text(tmp_path / name)}
        assert len(images) == 4
        found.append([images[keys[text]] for text in CAPTIONS])
        assert_same_features(found[0], found[-1])
    with pytest.raises(AssertionError):
        assert_same_features(found[0], found[0][::-1])


def test_shards_that_repeat_their_names(preparing, tmp_path):
    train, val = (write_tar(tmp_path / f"{n}.tar", samples("01", n)) for n in (0, 2))
    assert "--key_by_content" in preparing.images_refused(train, val)
    assert "--key_by_content" in preparing.text_refused(train, val)
    preparing.images(train)
    assert "is another photograph than" in preparing.text_refused(val)
    assert len(preparing.images(train, val, "--key_by_content")) == 4
    assert len(dict(preparing.text(train, val, "--key_by_content"))) == 4


@pytest.mark.parametrize("kind", ["tar", "parquet"])
def test_sharding_and_resuming(cli, preparing, tmp_path, monkeypatch, kind):
    for first, names in ((0, "ab"), (2, "cd")):
        path = write_tar(tmp_path / f"in/{first}.{kind}", samples(names, first))
        if kind == "parquet":
            pq.write_table(pa.table({"key": [*names], "jpg": [jpeg(first), jpeg(first + 1)]}), path)
    whole = preparing.images(tmp_path / "in")
    for shard in "123":
        part = ["--shard", f"{shard}/3", "--output_dir", tmp_path / shard]
        assert "other shards" in cli("prepare-images", tmp_path / "in", *SMALL, *part)
    merged = preparing.images(*(tmp_path / shard for shard in "123"))
    assert_same_features(whole.values(), [merged[key] for key in whole])

    add = DetectFeatLmdbWriter.add

    def interrupted(self, *args):
        if len(self) == 3:
            raise KeyboardInterrupt
        add(self, *args)

    with monkeypatch.context() as patch, pytest.raises(AssertionError):
        patch.setattr(DetectFeatLmdbWriter, "add", interrupted)
        preparing.images(tmp_path / "in")
    assert_same_features(whole.values(), preparing.images(tmp_path / "in").values())
    assert "which had done 3 images" in preparing.printed


@pytest.mark.parametrize("keep", [600, 2560, 4096, 4200])
def test_a_shard_that_is_cut_short_is_refused(preparing, tmp_path, keep):
    shard = write_tar(tmp_path / "0.tar", {"a.jpg": jpeg(0).ljust(2048)[:2048]} | samples("bc"))
    assert "cut short" in preparing.text_refused(write(shard, shard.read_bytes()[:keep]))


def test_what_lies_beside_photographs_is_accounted_for(preparing, tmp_path):
    members = {
        "a.jpg": jpeg(0),
        "a.txt": f"\ufeff{KITE}\r\n{GOATS}\r\n",
        "b.v2.JPG": jpeg(1),
        "b.v2.JPG.txt": TRAM,
        "b.v2.json": json.dumps({"licence": "CC0"}),
        "bare.jpg": jpeg(2),
        "lost.txt": "no photograph",
        ".DS_Store": "",
        "notes.pdf": "",
    }
    for name, content in members.items():
        write(tmp_path / "in" / name, content)
    flags = advice(preparing.text_refused(tmp_path / "in"), "--caption_lines")
    found = preparing.text(tmp_path / "in", *flags, "--keep_columns", "licence")
    assert found == paired(["a", "a", "b.v2"]) and preparing.records()[2]["licence"] == "CC0"
    assert "(hidden files: 1, other files: 1, broken: 2)" in preparing.printed
    assert preparing.text(tmp_path / "in", "--caption_lines", "one")[0][1] == f"{KITE}\n{GOATS}"


def test_photographs_are_known_by_their_content(preparing, tmp_path):
    folder = CASES / "no_suffix_a/photos"
    write(tmp_path / "more/e.jpe", jpeg(0))
    write(tmp_path / "more/index", "a list")
    images = preparing.images(folder, tmp_path / "more")
    assert list(images) == ["0_111.npz", "3_222.npz", "5_333.npz", "e.npz"]
    assert "4 used + 1 left out (other files: 1)" in preparing.printed


@pytest.mark.parametrize(
    ("name", "scale", "dtype"),
    [("a.pgm", 257, "u2"), ("a.tif", 257, "i4"), ("a.tif", 1, "i4"), ("a.tif", 1 / 255, "f4")],
)
def test_deep_greys_give_the_same_picture(tmp_path, name, scale, dtype):
    grey = np.arange(80, 220).reshape(10, 14)
    Image.fromarray((grey * scale).astype(dtype)).save(tmp_path / name)
    np.testing.assert_array_equal(np.asarray(read_photograph(tmp_path / name, 10))[..., 0], grey)
    Image.fromarray((grey * -1e6).astype("f4")).save(tmp_path / "odd.tif")
    assert isinstance(read_photograph(tmp_path / "odd.tif", 10), Broken)
