"""Helpers that several test files share."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from uniter.checkpoints.folder import checkpoints_of
from uniter_data import DetectFeatLmdbWriter, TxtTokLmdbWriter, Vocabulary

ROOT = Path(__file__).parent.parent
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
BIN = Path(sysconfig.get_path("scripts"))
PRETRAIN = ROOT / "scripts" / "pretrain.py"
PLAIN_VOCABULARY = Vocabulary("plain", cls=2, sep=3, mask=4, unk=1, pad=0, v_range=(5, 99), size=99)


def write_json(path, content):
    path.write_text(json.dumps(content))
    return path


def read_json(path):
    return json.loads(path.read_text())


def read_lines(path):
    return [json.loads(line) for line in path.read_text().split("\n") if line]


def logged(run, split="train", **labels):
    labels["split"] = split
    return [line for line in read_lines(run / "metrics.jsonl") if labels.items() <= line.items()]


def final_weights(run):
    return load_file(checkpoints_of(run)[-1] / "model.safetensors")


def largest_difference(first, second):
    assert first.keys() == second.keys()
    return max(float((first[name] - second[name]).abs().max()) for name in first)


def writable_copy(source, target):
    shutil.copytree(source, target, copy_function=shutil.copyfile)
    for folder in [target, *filter(Path.is_dir, target.rglob("*"))]:
        folder.chmod(0o755)
    return target


def truncate(file, keep=0.5):
    os.truncate(file, int(file.stat().st_size * keep))


def image_arrays(rows, width=8, seed=0, classes=None):
    generator = np.random.default_rng(seed)
    arrays = {
        "features": generator.normal(size=(rows, width)).astype(np.float16),
        "norm_bb": generator.random((rows, 6)).astype(np.float16),
    }
    if classes:
        arrays["soft_labels"] = generator.dirichlet(np.ones(classes), rows).astype(np.float16)
    return arrays


def write_images(folder, images, **options):
    with DetectFeatLmdbWriter(folder, **options) as writer:
        for key, arrays in images.items():
            writer.add(key, arrays)
    return folder


def write_captions(folder, captions, vocabulary=PLAIN_VOCABULARY):
    """`captions`: pairs of token ids and an image key."""
    with TxtTokLmdbWriter(folder, vocabulary) as writer:
        for number, (ids, key) in enumerate(captions):
            writer.add(str(number), list(ids), key)
    return folder


def launcher(kind, ranks):
    """The command that goes before a script."""
    return {
        "python": [sys.executable],
        "horovodrun": [BIN / "horovodrun", "--gloo", "-np", ranks, sys.executable],
        "torchrun": [BIN / "torchrun", "--standalone", "--nproc-per-node", ranks],
    }[kind]


def launch(kind, ranks, *args, check=True, env=None):
    """On the CPU, unless `env` says otherwise. A value of None unsets its variable."""
    env = {**os.environ, "CUDA_VISIBLE_DEVICES": "", **(env or {})}
    done = subprocess.run(
        list(map(str, [*launcher(kind, ranks), *args])),
        capture_output=True,
        text=True,
        timeout=120,
        env={name: value for name, value in env.items() if value is not None},
    )
    assert not check or done.returncode == 0, done.stdout + done.stderr
    return done


def assert_near(found, expected, tolerance=1e-4):
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance)


def opened(browser, report, width):
    page, fetched = browser.new_page(viewport={"width": width, "height": 800}), []
    page.on("request", lambda request: fetched.append(request.url))
    page.goto(report.as_uri())
    assert [url for url in fetched if not url.startswith("data:")] == [report.as_uri()]
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
    assert page.locator("script").count() == 0
    return page


def long(*values):
    """A case for `make test-long`, because a case like it runs in `make test`."""
    return pytest.param(*values, marks=pytest.mark.long)
