"""Made-up inputs with known answers."""

import io
import re
import shlex
import tarfile
from pathlib import Path

import numpy as np
from PIL import Image

from tests.support import PLAIN_VOCABULARY
from uniter_data import TxtTokLmdb
from uniter_data.prepare.captions import CaptionFiles
from uniter_data.prepare.entries import InputFiles
from uniter_data.readers.options import ReadOptions

CASES = Path(__file__).parent / "cases"
SMALL = ["--grid", 2, "--image_size", 56]
KITE, GOATS, TRAM, APPLES = CAPTIONS = [
    "a red kite above a beach",
    "two goats on a stone wall",
    "a tram in the rain",
    "a bowl of green apples",
]
BOXES = np.array(
    [[0, 0, 0.5, 0.5, 0.5, 0.5], [0.25, 0.25, 1, 1, 0.75, 0.75], [0.1, 0.1, 0.2, 0.2, 0.1, 0.1]]
)
PIXEL_BOXES = BOXES[:, :4] * [640, 240, 640, 240]


def features_of(number):
    return np.arange(24, dtype=np.float32).reshape(3, 8) / 4 + number


def assert_images(images, numbers):
    assert sorted(images) == [f"{number}.npz" for number in numbers]
    for number in numbers:
        np.testing.assert_array_equal(images[f"{number}.npz"]["features"], features_of(number))
        np.testing.assert_allclose(images[f"{number}.npz"]["norm_bb"], BOXES, atol=1e-3)


def paired(stems, captions=CAPTIONS):
    return [(f"{stem}.npz", text) for stem, text in zip(stems, captions)]


def advice(message, flag):
    """The words with which a message says to pass `flag`."""
    return shlex.split(re.search(rf"{flag} ('[^']*'|[\w,]*\w)", message)[0])


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def write_features(folder, stems):
    for number, stem in enumerate(stems):
        (folder / str(stem)).parent.mkdir(parents=True, exist_ok=True)
        np.savez(folder / f"{stem}.npz", features=features_of(number), norm_bb=BOXES)
    return folder


def jpeg(seed):
    pixels = np.random.default_rng(seed).integers(256, size=(4, 6, 3), dtype=np.uint8)
    buffer = io.BytesIO()
    Image.fromarray(pixels).resize((96, 64)).save(buffer, "JPEG")
    return buffer.getvalue()


def read_captions(path, columns=None, **options):
    """What `prepare-text` reads: entries, and all that is none."""
    files = InputFiles([path], ReadOptions(columns=columns or {}, **options))
    return CaptionFiles(files).open(PLAIN_VOCABULARY).events()


def captions_table(path, pairs):
    return write(path, "image,caption\n" + "".join(f"{image},{text}\n" for image, text in pairs))


def records_of(folder):
    db = TxtTokLmdb(folder, -1)
    return {id_: db[id_] for id_ in db.caption_ids}


def write_tar(path, members):
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, "w:gz" if path.suffix == ".gz" else "w") as archive:
        for name, content in members.items():
            content = content if isinstance(content, bytes) else content.encode()
            info = tarfile.TarInfo(name)
            info.size = len(content)
            archive.addfile(info, io.BytesIO(content))
    return path
