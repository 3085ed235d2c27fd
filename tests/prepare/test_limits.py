"""Input past a stated limit is refused, by a message that names the limit."""

import base64
import json

import numpy as np
import pytest

from tests.support import image_arrays, write_json
from uniter_data import DetectFeatLmdb, InputError
from uniter_data.readers import json_streams
from uniter_data.readers.lines import TextFile


@pytest.mark.parametrize("array", ["features", "norm_bb", "conf", "soft_labels"])
@pytest.mark.parametrize("value", [np.nan, -np.inf])
def test_a_feature_file_with_a_nan_is_named_and_skipped(cli, refused, tmp_path, array, value):
    for name in "abc":
        arrays = image_arrays(3, classes=4) | {"conf": np.ones((3, 1))}
        arrays[array][1, 0] = value if name == "b" else 0
        np.savez(tmp_path / f"{name}.npz", **arrays)
    command = ["prepare-images", *tmp_path.glob("*.npz"), "--output_dir", tmp_path / "db"]
    assert "b.npz" in refused(*command, "--strict")
    printed = cli(*command)
    assert "b.npz: its" in printed and "2 used + 1 left out" in printed
    assert list(DetectFeatLmdb(tmp_path / "db")) == ["a.npz", "c.npz"]


def test_too_many_regions(refused, trained, tmp_path):
    np.savez(file := tmp_path / "a.npz", **image_arrays(10_001))
    assert "limit of 10,000" in refused("prepare-images", file, "--output_dir", tmp_path / "db")
    asking = ["fill-mask", "--checkpoint", trained, "[MASK]", "--image", file]
    assert "limit of 10,000" in refused(*asking)


@pytest.mark.parametrize(
    ("key", "limit"),
    [("num_hidden_layers", "1,000"), ("hidden_size", "20,000,000,000"), ("vocab_size", "20,000,")],
)
def test_too_large_a_model(refused, make_config, corpus, tmp_path, key, limit):
    sizes = json.loads((corpus / "micro.json").read_text()) | {key: 10**9}
    config = make_config(model_config=str(write_json(tmp_path / "model.json", sizes)))
    assert f"limit of {limit}" in refused("pretrain", "--config", config)


def test_too_long_a_key(refused, corpus, tmp_path):
    long, box = "é" * 300, base64.b64encode(np.ones(4, "f4").tobytes()).decode()
    tokenizer = ["--tokenizer", corpus / "val_db/tokenizer"]
    for command, content in (
        (["prepare-text", *tokenizer], f"image,caption\na,the sun\n{long},the sun\n"),
        (["prepare-task", "classify", *tokenizer], f"id,text,label\n1,sun,a\n{long},sun,b\n"),
        (["prepare-images"], "".join(f"{k}\t9\t9\t1\t{box}\t{box}\n" for k in ("a", "b", long))),
    ):
        (tmp_path / "input").write_text(content, encoding="utf-8")
        message = refused(*command, tmp_path / "input", "--output_dir", tmp_path / "db")
        assert "line 3" in message and message.endswith("the limit is 1 to 511. Rename it.")


@pytest.mark.parametrize("before", [0, 70_000])
def test_the_limit_on_a_json_string_is_exact(tmp_path, monkeypatch, before):
    monkeypatch.setattr(json_streams, "MAX_STRING_CHARACTERS", 200_000)

    def lengths(length):
        file = TextFile(write_json(tmp_path / "a.json", ["x" * before, "x" * length]))
        return list(map(len, json_streams.json_items(file, "item")))

    assert lengths(200_000) == [before, 200_000]
    with pytest.raises(InputError, match="limit of 200,000 characters"):
        lengths(200_001)
