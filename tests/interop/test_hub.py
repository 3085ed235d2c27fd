import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pad_sequence

import uniter
from tests.interop.hub import environment_for, local_hub
from tests.support import assert_near, launch, logged
from uniter.cli.main import main
from uniter_data import DetectFeatLmdb

pytestmark = pytest.mark.slow

TEXTS = ["a red circle", "a blue square above a green circle .", "circle"]


@pytest.fixture(scope="module")
def exported(trained, tmp_path_factory):
    folder = tmp_path_factory.mktemp("exported") / "scenes"
    flags = ["--checkpoint", str(trained), "--output_dir", str(folder)]
    assert main(["export", "--format", "transformers", *flags]) == 0
    return folder


@torch.no_grad()
def test_transformers_alone_gives_our_states_and_logits(cli, versatile, corpus, tmp_path):
    exported = tmp_path / "scenes"
    cli("export", "--format=transformers", "--checkpoint", versatile, "--output_dir", exported)
    db = DetectFeatLmdb(corpus / "img_db")
    images = [db.regions(key, count) for key, count in zip(db, (3, 1, 2))]
    columns = {
        "region_features": [image.features for image in images],
        "region_boxes": [image.boxes for image in images],
        "region_mask": [np.ones(len(image)) for image in images],
    }
    regions = {n: pad_sequence(list(map(torch.tensor, c)), True) for n, c in columns.items()}
    torch.save((TEXTS, regions), tmp_path / "exchange")
    python = os.environ.get("UNITER_BARE_PYTHON", sys.executable)
    command = [python, Path(__file__).with_name("elsewhere.py"), exported, tmp_path / "exchange"]
    env = os.environ | {"HF_MODULES_CACHE": str(tmp_path / "modules")}
    subprocess.run(command, check=True, cwd=exported.parent, env=env, stdin=subprocess.DEVNULL)
    model = uniter.load(versatile, device="cpu")
    for (_, name), (is_word, states, pooled, logits) in torch.load(tmp_path / "exchange").items():
        for row, ours in enumerate(model.embed(TEXTS, images if name == "sighted" else None)):
            words, of_regions = states[row].tensor_split([is_word.size(1)])
            tokens = torch.tensor(ours.tokens)
            assert_near(words[is_word[row]], tokens, 1e-5)
            assert_near(of_regions[: len(ours.regions)], torch.tensor(ours.regions), 1e-5)
            assert_near(pooled[row], torch.tensor(ours.pooled), 1e-5)
            assert_near(logits[row, is_word[row]], model.network.word_head(tokens), 1e-5)


def test_the_card_tells_of_the_data_and_the_metrics(exported, trained):
    from huggingface_hub import ModelCard

    card = ModelCard.load(exported / "README.md")
    assert card.data.library_name == "transformers"
    assert "| scenes | mlm |" in card.text and "500 updates" in card.text
    assert f"{round(logged(trained, 'val')[-1]['loss'], 4)} |" in card.text
    assert str(trained.parents[1]) not in card.text


def test_the_folder_is_a_checkpoint_whose_code_never_runs(cli, trained, make_config, tmp_path):
    flags = ["--format", "transformers", "--checkpoint", trained, "--output_dir", tmp_path / "hf"]
    cli("export", *flags)
    cli("export", *flags, "--overwrite")
    (tmp_path / "hf/modeling_uniter.py").write_text("raise SystemExit('it ran')")
    ours, back = (
        uniter.load(path, tokenizer=tmp_path / "hf") for path in (trained, tmp_path / "hf")
    )
    torch.testing.assert_close(*(m.network.uniter.encoder.state_dict() for m in (ours, back)))
    assert back.score(TEXTS) == ours.score(TEXTS)
    assert back.runner.restored.description == ours.runner.restored.description
    assert "Loaded" in cli("pretrain", "--config", make_config(checkpoint=str(tmp_path / "hf")))


def test_pushing_and_loading_by_name(trained, tmp_path):
    script = (
        "import sys, uniter; from uniter.cli.main import main; assert not main(sys.argv[1:]);"
        "print(uniter.load('user/model').score('a red circle').pll)"
    )
    flags = [
        "--checkpoint",
        trained,
        "--output_dir",
        tmp_path / "hf",
        "--push_to_hub",
        "user/model",
    ]
    with local_hub() as hub:
        env = environment_for(hub, tmp_path)
        done = launch("python", 1, "-c", script, "export", "--format=transformers", *flags, env=env)
    assert hub.files == {file.name: file.read_bytes() for file in (tmp_path / "hf").iterdir()}
    assert hub.created.get("private") or hub.created["visibility"] == "private"
    assert "modeling_uniter.py" not in hub.asked
    expected = uniter.load(trained).score("a red circle").pll
    assert float(done.stdout.split()[-1]) == pytest.approx(expected, abs=1e-3)


def test_refusals(refused, trained, tmp_path):
    flags = ["export", "--checkpoint", trained, "--output_dir", tmp_path / "hf"]
    assert "--format transformers" in refused(*flags, "--push_to_hub", "a/b")
    assert "USER/MODEL" in refused(*flags, "--format=transformers", "--push_to_hub", "a/b/c d")
    assert not (tmp_path / "hf").exists()
