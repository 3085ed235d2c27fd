"""The real img2dataset fetches Flickr8k from a server of our own, which lacks a few links."""

import os
import subprocess
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

import numpy as np
import pytest

from tests.conftest import scenes_config, skip_or_fail
from tests.prepare.support import write
from tests.support import ROOT, logged, write_json

pytestmark = pytest.mark.slow

PROGRAM = ROOT / "build/img2dataset/bin/img2dataset"
DEAD = (0, 7, 13)


@pytest.fixture(scope="module")
def table(shared, tmp_path_factory):
    """The table of URLs, and its living rows: number → photograph and caption."""
    if not PROGRAM.exists():
        skip_or_fail("img2dataset is not installed: `make img2dataset` installs it")
    folder = shared / "data/flickr8k"
    lines = (folder / "Flickr8k.token.txt").read_text().splitlines()
    captions = dict(line.split("\t") for line in lines)
    photographs = sorted((folder / "images").glob("*.jpg"))[:24]
    rows = {n: (path, captions[f"{path.name}#0"].strip()) for n, path in enumerate(photographs)}
    handler = partial(SimpleHTTPRequestHandler, directory=folder / "images")
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        Thread(target=server.serve_forever, daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        text = "caption\turl\n" + "".join(
            f"{caption}\t{address}/{'gone-' * (n in DEAD)}{path.name}\n"
            for n, (path, caption) in rows.items()
        )
        file = write(tmp_path_factory.mktemp("urls") / "urls.tsv", text)
        yield file, {number: row for number, row in rows.items() if number not in DEAD}
        server.shutdown()


@pytest.mark.parametrize("form", ["files", "webdataset", "parquet"])
def test_each_output_gives_the_tables_pairs_and_trains(cli, preparing, table, tmp_path, form):
    (urls, rows), output = table, tmp_path / "fetched"
    flags = {
        "input_format": "tsv",
        "caption_col": "caption",
        "output_format": form,
        "output_folder": output,
        "number_sample_per_shard": 10,
        "resize_mode": "no",
        "skip_reencode": True,
        "thread_count": 4,
    }
    subprocess.run(
        [PROGRAM, f"--url_list={urls}", *(f"--{name}={value}" for name, value in flags.items())],
        env=os.environ | {"NO_ALBUMENTATIONS_UPDATE": "1", "no_proxy": "127.0.0.1"},
        check=True,
        capture_output=True,
        timeout=200,
    )
    for path, _ in rows.values():
        write(tmp_path / "originals" / path.name, path.read_bytes())
    originals = preparing.images(tmp_path / "originals")
    images = preparing.images(output)
    assert len(images) == len(rows)
    expected = [(f"{number:06}.npz", caption) for number, (_, caption) in rows.items()]
    for inputs in ([urls, "--first_row", 0], sorted(output.iterdir()), [output]):
        assert sorted(preparing.text(*inputs)) == expected
    assert f"metadata files: {3 if form == 'parquet' else 6}" in preparing.printed
    assert ("failed downloads: 3" in preparing.printed) == (form == "parquet")
    for (key, _), (path, _) in zip(expected, rows.values()):
        original = originals[f"{path.stem}.npz"]["features"]
        np.testing.assert_allclose(images[key]["features"], original, atol=0.05)

    data = [{"db": str(preparing.txt_db), "img": str(preparing.img_db), "tasks": "mlm"}]
    config = scenes_config(
        tmp_path, tmp_path / "run", model_config="tiny", train_datasets=data, val_datasets=[]
    )
    cli("pretrain", "--config", write_json(tmp_path / "c.json", config | {"num_train_steps": 15}))
    losses = [line["loss"] for line in logged(tmp_path / "run")]
    assert losses[-1] < losses[0] - 1
