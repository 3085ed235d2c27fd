import base64
import signal
import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import Image

from tests.prepare.support import SMALL
from tests.support import image_arrays
from uniter_data import DetectFeatLmdb, InputError, MlmDataset, TxtTokLmdb
from uniter_data.prepare.extractors import ExtractorSettings, detections, load_extractor

pytestmark = pytest.mark.slow


def npz_folder(folder, count):
    folder.mkdir()
    for number in range(count):
        np.savez(folder / f"{number:03}.npz", **image_arrays(3 + number % 4, seed=number))
    return folder


def contents(path):
    db = DetectFeatLmdb(path)
    return {key: db[key] for key in db}


def test_lxmert_boxes_are_right_for_an_image_that_is_not_square(cli, shared, tmp_path):
    source = shared / "data/formats/lxmert_obj36.tsv"
    cli("prepare-images", source, "--output_dir", tmp_path / "db")
    images = contents(tmp_path / "db")
    assert [features.shape for features, _ in images.values()] == [(36, 2048)] * 4
    fields = source.read_text().partition("\n")[0].split("\t")
    assert fields[1:3] == ["333", "500"]
    pixels = np.frombuffer(base64.b64decode(fields[8]), "<f4").reshape(36, 4)
    np.testing.assert_allclose(
        images[f"{fields[0]}.npz"][1][:, :4], pixels / [500, 333, 500, 333], atol=1e-3
    )


def test_bottom_up_rows_give_the_width_first(cli, tmp_path):
    def encoded(values):
        return base64.b64encode(np.array(values, "<f4").tobytes()).decode()

    row = ["9", "200", "100", "1", encoded([20, 20, 100, 70]), encoded([1, 2, 3])]
    (tmp_path / "f.tsv").write_text("\t".join(row) + "\r\n\r\n10\t200\t100\t1\t!!\t!!\r\n")
    printed = cli("prepare-images", tmp_path / "f.tsv", "--output_dir", tmp_path / "db")
    ((features, boxes),) = contents(tmp_path / "db").values()
    assert features.tolist() == [[1, 2, 3]] and "line 3" in printed
    np.testing.assert_allclose(boxes, [[0.1, 0.2, 0.5, 0.7, 0.4, 0.5]], atol=1e-3)


def test_all_kinds_of_photographs_work_and_meet_their_captions(cli, refused, tmp_path):
    folder = tmp_path / "photos"
    for name in ("cats", "dogs", ".cache"):
        (folder / name).mkdir(parents=True)
    pixels = np.full((60, 90, 3), 255, np.uint8)
    pixels[:30, :45] = (200, 30, 30)
    picture = Image.fromarray(pixels)
    picture.save(folder / "cats/1.png")
    picture.convert("CMYK").save(folder / "dogs/1.JPG", quality=98)
    picture.convert("L").save(folder / "grey.jpeg")
    is_red = pixels[..., 1:2] == 30
    Image.fromarray(np.dstack([pixels, np.full((60, 90), 255)]).astype("u1") * is_red).save(
        folder / "clear.png"
    )
    exif = Image.Exif()
    exif[0x0112] = 6
    picture.rotate(90, expand=True).save(folder / "turned.png", exif=exif)
    for name in ("._grey.jpeg", ".cache/x.jpg", "broken.jpg", "notes.txt"):
        (folder / name).write_text("not a picture")
    Image.new("1", (14000, 13000)).save(folder / "huge.png")

    printed = cli("prepare-images", folder, "--output_dir", tmp_path / "img", *SMALL)
    images = contents(tmp_path / "img")
    assert sorted(images) == ["cats/1.npz", "clear.npz", "dogs/1.npz", "grey.npz", "turned.npz"]
    assert "broken.jpg" in printed and "huge.png: it is over the limit" in printed
    assert "left out: 2" in printed
    features, boxes = images["cats/1.npz"]
    assert boxes[:3, :4].tolist() == [[0, 0, 1, 1], [0, 0, 0.5, 0.5], [0.5, 0, 1, 0.5]]
    for key in ("clear.npz", "turned.npz"):
        torch.testing.assert_close(images[key][0], features, atol=0.02, rtol=0)
    assert torch.cosine_similarity(images["dogs/1.npz"][0], features).min() > 0.95
    assert "broken.jpg" in refused(
        "prepare-images", folder, "--output_dir", tmp_path / "x", *SMALL, "--strict"
    )

    (tmp_path / "c.csv").write_text(
        "image,text\nphotos/dogs/1.JPG,a\nphotos/cats/1.png,b\ngrey.jpeg,c\n"
    )
    cli("prepare-text", tmp_path / "c.csv", "--output_dir", tmp_path / "txt")
    img_db = DetectFeatLmdb(tmp_path / "img")
    assert MlmDataset(TxtTokLmdb(tmp_path / "txt"), img_db).lens == [6, 6, 6]
    again = load_extractor(ExtractorSettings(**img_db.meta["extractor"]))
    ((arrays, _),) = again([again.pixels(picture)], [None])
    np.testing.assert_allclose(arrays["features"], features, atol=0.02)


def test_a_convolutional_backbone_pools_its_map():
    extractor = load_extractor(ExtractorSettings("microsoft/resnet-50", 2, 128))
    pixels = np.random.default_rng(0).integers(256, size=(128, 128, 3), dtype=np.uint8)
    ((arrays, count),) = extractor([pixels], [None])
    feature_map = extractor.feature_maps([pixels])[1][0]
    assert (count, arrays["features"].shape) == (5, (5, 2048))
    np.testing.assert_allclose(arrays["features"][2], feature_map[:2, 2:].mean((0, 1)), atol=1e-4)


def test_detections_are_sorted_with_the_background_first():
    classes = np.array([[0.1, 0.1, 0.8], [0.2, 0.7, 0.1]])
    arrays, _ = detections(np.eye(2), classes, np.array([[0.5, 0.5, 1, 1], [0.5, 0.25, 0.5, 0.25]]))
    assert arrays["conf"].tolist() == [[0.7], [0.1]]
    assert arrays["soft_labels"][0].tolist() == [0.1, 0.2, 0.7]
    assert arrays["norm_bb"][0].tolist() == [0.25, 0.125, 0.75, 0.375, 0.5, 0.25]


def test_shards_merge_into_the_whole(cli, refused, tmp_path):
    folder = npz_folder(tmp_path / "npz", 10)
    cli("prepare-images", folder, "--output_dir", tmp_path / "whole")
    shards = [tmp_path / f"shard{index}" for index in (1, 2, 3)]
    for index, shard in enumerate(shards, 1):
        cli("prepare-images", folder, "--output_dir", shard, "--shard", f"{index}/3")
    assert "Shard 0/3" in refused("prepare-images", *shards[:2], "--output_dir", tmp_path / "all")
    cli("prepare-images", *shards, "--output_dir", tmp_path / "all")
    torch.testing.assert_close(contents(tmp_path / "all"), contents(tmp_path / "whole"))
    assert len(contents(tmp_path / "all")) == 10


KILLED_AT_THE_300TH = """
import os, sys
from uniter.cli.main import main
from uniter_data import DetectFeatLmdbWriter as Writer
add = Writer.add
Writer.add = lambda self, *args: os.kill(os.getpid(), 9) if len(self) == 300 else add(self, *args)
main(sys.argv[1:])
"""


def test_a_killed_import_opens_as_nothing_and_then_continues(cli, tmp_path):
    args = ["prepare-images", npz_folder(tmp_path / "npz", 320), "--output_dir"]
    killed = subprocess.run([sys.executable, "-c", KILLED_AT_THE_300TH, *args, tmp_path / "db"])
    assert killed.returncode == -signal.SIGKILL
    for path in (tmp_path / "db", tmp_path / ".db.partial"):
        with pytest.raises(InputError):
            DetectFeatLmdb(path)
    assert "Continued an interrupted run" in cli(*args, tmp_path / "db")
    cli(*args, tmp_path / "unbroken")
    torch.testing.assert_close(contents(tmp_path / "db"), contents(tmp_path / "unbroken"))
    assert sorted(entry.name for entry in tmp_path.iterdir()) == ["db", "npz", "unbroken"]


@pytest.mark.parametrize(
    ("name", "arrays", "expected"),
    [
        ("z.npz", {"features": np.full((3, 8), 7e4)}, "up to 65504"),
        ("z.npz", {"features": np.ones((3, 9))}, "separate databases"),
        ("000.NPZ", {}, "both have the key '000.npz'"),
    ],
)
def test_errors_leave_nothing_behind(refused, tmp_path, name, arrays, expected):
    folder = npz_folder(tmp_path / "npz", 260)
    with (folder / name).open("wb") as file:
        np.savez(file, **image_arrays(3) | arrays)
    message = refused("prepare-images", folder, "--output_dir", tmp_path / "db")
    assert expected in message and name in message
    assert list(tmp_path.iterdir()) == [folder]
