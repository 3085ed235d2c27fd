"""Classifiers in transformers and in ONNX Runtime."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import uniter
from tests.finetuning.album import write_table
from tests.interop.hub import environment_for, local_hub
from tests.model.test_modern_block import BLOCK
from tests.support import launch, long, read_json, read_lines, write_json
from uniter.checkpoints.hub import modeling_uniter
from uniter.checkpoints.hub.processing_uniter import UniterProcessor
from uniter_data import DetectFeatLmdb

pytestmark = pytest.mark.slow


def exporting(checkpoint, folder, form="transformers"):
    return ["export", "--format", form, "--checkpoint", checkpoint, "--output_dir", folder]


@pytest.mark.parametrize(
    "formats",
    [
        {"one": "onnx", "several": "transformers", "number": "transformers", "prompt": "onnx"},
        long({"several": "onnx", "number": "onnx", "blind": "onnx"}),
    ],
)
def test_without_our_packages_the_probabilities_are_predicts(cli, album, formats, tmp_path):
    arguments = []
    for kind, form in formats.items():
        cli(*exporting(album.model(kind), tmp_path / kind, form))
        first, *rows = album.rows(kind)
        rows += [["two", "36.jpg;37.jpg", *first[2:]], ["none", "", *first[2:]]]
        table = write_table(tmp_path / f"{kind}.csv", rows)
        cli(*album.from_table(kind, tmp_path / f"{kind}-ours", table))
        arguments += [tmp_path / kind, table]
        for file in filter(Path.is_file, (tmp_path / kind).rglob("*")):
            for folder in (album.folder, Path(uniter.__file__).parent, Path(torch.__file__).parent):
                assert os.fsencode(folder) not in file.read_bytes(), file
            assert file.name != "notes.txt"
    shutil.copyfile(album.photos / "1.jpg", tmp_path / "photo.jpg")
    python = os.environ.get("UNITER_BARE_PYTHON", sys.executable)
    command = [python, Path(__file__).with_name("elsewhere.py"), album.photos, *arguments]
    env = os.environ | {"HF_MODULES_CACHE": str(tmp_path / "modules"), "HF_HUB_OFFLINE": "1"}
    subprocess.run(command, check=True, cwd=tmp_path, env=env, stdin=subprocess.DEVNULL)
    for kind, form in formats.items():
        lines = read_lines(tmp_path / f"{kind}-ours/predictions.jsonl")
        found, config = (
            np.load(tmp_path / f"{kind}.npz"),
            read_json(tmp_path / kind / "config.json"),
        )
        assert set(found) == {"transformers", form}
        for logits in map(torch.tensor, found.values()):
            if kind == "number":
                assert logits[:, 0] == pytest.approx([line["label"] for line in lines], rel=1e-5)
                continue
            chances = logits.sigmoid() if kind == "several" else logits.softmax(1)
            for line, row in zip(lines, chances.tolist(), strict=True):
                named = dict(zip(config["id2label"].values(), row))
                assert named == pytest.approx(line["probabilities"], abs=1e-4)


def test_the_extractor_travels_or_its_loss_is_told(cli, album, tmp_path):
    checkpoint = shutil.copytree(album.model("one") / "checkpoints/step_12", tmp_path / "model")
    (checkpoint / "SHA256SUMS").unlink()
    photo, config = album.photos / "1.jpg", read_json(checkpoint / "config.json")
    expected = uniter.load(checkpoint).predict("a circle", photo).probabilities
    config["extractor"]["name"] = str(shutil.copytree(album.extractor, tmp_path / "mine"))
    write_json(checkpoint / "config.json", config)
    cli(*exporting(checkpoint, tmp_path / "first"))
    cli(*exporting(checkpoint, tmp_path / "first"), "--overwrite")
    shutil.rmtree(tmp_path / "mine")
    cli(*exporting(tmp_path / "first", tmp_path / "second"))
    shutil.rmtree(tmp_path / "first")
    assert uniter.load(tmp_path / "second").predict("a circle", photo).probabilities == expected
    assert "is gone" in cli(*exporting(checkpoint, tmp_path / "third"))
    with pytest.raises(ValueError, match="Pass regions="):
        UniterProcessor.from_pretrained(tmp_path / "third")(text="a", images=Image.open(photo))


@torch.no_grad()
def test_imported_features_are_given_as_regions(cli, questions, finetuned, tmp_path):
    cli(*exporting(finetuned, tmp_path / "hf"))
    processor = UniterProcessor.from_pretrained(tmp_path / "hf")
    model = modeling_uniter.UniterForSequenceClassification.from_pretrained(tmp_path / "hf")
    img_db = DetectFeatLmdb(questions.img_db)
    regions = img_db.regions(next(iter(img_db)))
    in_pixels = {"boxes": regions.boxes[:, :4] * np.float32(500), "image_w": 500, "image_h": 500}
    np.savez(tmp_path / "a.npz", features=regions.features, **in_pixels)
    expected = uniter.load(finetuned).predict("the on", tmp_path / "a.npz").probabilities
    inputs = processor(text="the on", regions=np.load(tmp_path / "a.npz"))
    output = model(**inputs, labels=torch.tensor([0]))
    assert output.logits.softmax(1)[0].tolist() == pytest.approx([*expected.values()], abs=1e-5)
    assert (-output.loss).exp().item() == pytest.approx(next(iter(expected.values())), abs=1e-5)
    faults = {
        "fractions": {"regions": {"features": regions.features, "boxes": in_pixels["boxes"]}},
        "features for each box": {"regions": {"features": [[0.0]], "boxes": [[0, 0, 1, 1]]}},
        "takes images": {},
        "Name the arguments": {"images": "photo.jpg"},
        "Pair them up": {"images": [None] * 3},
    }
    for message, images in faults.items():
        with pytest.raises(ValueError, match=message):
            processor(text=["a", "b"], **images)


def test_an_export_that_differs_is_not_written(refused, album, tmp_path, monkeypatch):
    monkeypatch.setattr(modeling_uniter, "_FIXED_EPS", 0.1)
    assert "differ from ours" in refused(*exporting(album.model("one"), tmp_path / "hf"), status=1)
    assert not list(tmp_path.iterdir())


def test_a_wrong_onnx_file_is_not_written(refused, album, tmp_path, monkeypatch):
    command = exporting(album.model("one"), tmp_path / "hf", "onnx")
    monkeypatch.setattr("uniter.checkpoints.hub.export.write_onnx", lambda *_: None)
    monkeypatch.setattr(
        "uniter.checkpoints.hub.export.in_onnx_runtime", lambda _: lambda x: torch.zeros(1, 3)
    )
    assert "ONNX Runtime" in refused(*command, status=1) and not list(tmp_path.iterdir())


@pytest.mark.long
def test_a_pretrained_model_gives_word_logits_in_onnx(cli, trained, tmp_path):
    from onnxruntime import InferenceSession

    cli(*exporting(trained, tmp_path / "hf", "onnx"))
    processor = UniterProcessor.from_pretrained(tmp_path / "hf")
    inputs = processor(text="a red [MASK]", return_tensors="np")
    (logits,) = InferenceSession(tmp_path / "hf/model.onnx").run(["logits"], dict(inputs))
    ((best, *_),) = uniter.load(trained).fill_mask("a red [MASK]")
    assert torch.tensor(logits[0, 3]).softmax(0)[best.id] == pytest.approx(best.probability, 1e-4)


@pytest.mark.long
def test_a_modern_block_that_answers_by_a_prompt_goes_to_onnx(cli, album, corpus, tmp_path):
    rows = [[n, f"{n}.jpg", "a circle", ("red", "green circle")[n % 2]] for n in range(20)]
    table = write_table(tmp_path / "t.csv", rows, ("id", "image", "question", "answer"))
    data = ["--img_db", album.img_db, "--tokenizer", corpus / "train_db/tokenizer"]
    cli("prepare-task", "vqa", table, *data, "--output_dir", tmp_path / "db")
    size = write_json(tmp_path / "size.json", read_json(corpus / "micro.json") | BLOCK)
    keys = ["--task=vqa", "--prompt={text} [MASK]", "--model_config", size, "--num_train_steps=2"]
    data = ["--train_txt_db", tmp_path / "db", "--train_img_db", album.img_db]
    cli("finetune", *keys, *data, "--output_dir", tmp_path / "run")
    assert "ONNX Runtime" in cli(*exporting(tmp_path / "run", tmp_path / "hf", "onnx"))


@pytest.mark.long
def test_the_bundled_extractor_comes_from_the_hub(album, tmp_path):
    script = f"""
import sys, uniter, transformers, PIL.Image
from uniter.cli.main import main
assert not main(sys.argv[1:])
photo, options = {str(album.photos / "1.jpg")!r}, dict(trust_remote_code=True)
print(uniter.load("user/model").predict("a circle", photo).probabilities["blue"])
processor = transformers.AutoProcessor.from_pretrained("user/model", **options)
model = transformers.AutoModelForSequenceClassification.from_pretrained("user/model", **options)
output = model(**processor(text="a circle", images=PIL.Image.open(photo)))
print(output.logits.softmax(1)[0, 0].item())
"""
    command = [*exporting(album.model("one"), tmp_path / "hf"), "--push_to_hub=user/model"]
    with local_hub() as hub:
        done = launch("python", 1, "-c", script, *command, env=environment_for(hub, tmp_path))
    expected = uniter.load(album.model("one")).predict("a circle", album.photos / "1.jpg")
    found = list(map(float, done.stdout.split()[-2:]))
    assert found == pytest.approx([expected.probabilities["blue"]] * 2, abs=1e-5)
