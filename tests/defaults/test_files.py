"""No file is lost, and nothing private leaves."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.interop.hub import environment_for, local_hub
from tests.prepare.support import write
from tests.support import launch, read_lines, write_json
from uniter.checkpoints.folder import checkpoints_of

pytestmark = pytest.mark.slow


def test_keep_checkpoints_holds_until_another_is_given(cli, make_config, tmp_path):
    command = [
        "pretrain",
        "--config",
        make_config(save_steps=1, val_datasets=[]),
        "--num_train_steps",
    ]
    cli(*command, 5, "--keep_checkpoints", -1)
    cli(*command, 6)
    assert len(checkpoints_of(tmp_path / "run")) == 6
    cli(*command, 7, "--keep_checkpoints", 2)
    assert len(checkpoints_of(tmp_path / "run")) == 2


@pytest.mark.parametrize("name", ["metrics.json", "report.html", "tokens.jsonl"])
def test_a_users_file_in_the_output_folder_is_kept(refused, on_val, trained, tmp_path, name):
    file = write(tmp_path / "out" / name, '{"mine": 1}')
    assert str(file) in refused("eval-mlm", "--checkpoint", trained, *on_val())
    assert os.listdir(file.parent) == [name] and file.read_text() == '{"mine": 1}'


def test_a_command_replaces_only_its_own_results(
    cli, refused, on_val, questions, finetuned, trained, tmp_path
):
    commands = {
        "eval-mlm": lambda name: ["eval-mlm", "--checkpoint", trained, *on_val(name)],
        "predict": lambda name: questions.predicting(finetuned, "val", tmp_path / name),
        "compare": lambda name: ["compare", trained, "--output_dir", tmp_path / name],
    }
    for name, command in commands.items():
        cli(*command(name))
        cli(*command(name))
        for other in commands.keys() - {name}:
            assert f"from `uniter {name}`" in refused(*commands[other](name))
        assert "training run" in refused(*command(trained))


def test_a_list_of_predictions_reaches_no_file_outside_its_folder(
    cli, questions, finetuned, tmp_path
):
    mine = write(tmp_path / "mine.txt", "mine")
    (tmp_path / "out").mkdir()
    write_json(tmp_path / "out/.predictions.json", {"../mine.txt": False})
    cli(*questions.predicting(finetuned, "val", tmp_path / "out"))
    assert mine.read_text() == "mine"


@pytest.fixture
def scoring(trained, tmp_path):
    texts = write(tmp_path / "texts.jsonl", '{"text": "the red circle"}\n')
    return ["score", "--checkpoint", trained, "--input", texts, "--output"]


def test_overwrite_replaces_one_file_but_no_input(cli, refused, scoring, trained, corpus, tmp_path):
    notes = write(tmp_path / "notes.jsonl", "mine")
    assert "--overwrite" in refused(*scoring, notes) and notes.read_text() == "mine"
    cli(*scoring, notes, "--overwrite")
    cli(*scoring, notes)
    assert "pll" in read_lines(notes)[0]

    (tmp_path / "soft").symlink_to(tmp_path / "texts.jsonl")
    (tmp_path / "hard").hardlink_to(tmp_path / "texts.jsonl")
    inputs = [tmp_path / name for name in ("texts.jsonl", "soft", "hard")]
    for file in (*inputs, trained / "metrics.jsonl", corpus / "val_db/id2len.json"):
        before = file.read_bytes()
        refused(*scoring, file, "--overwrite")
        assert file.read_bytes() == before


def test_output_goes_through_a_link_or_a_fifo(cli, scoring, tmp_path):
    (link := tmp_path / "link.jsonl").symlink_to(tmp_path / "real.jsonl")
    cli(*scoring, link)
    assert link.is_symlink() and "pll" in read_lines(tmp_path / "real.jsonl")[0]
    os.mkfifo(fifo := tmp_path / "fifo")
    with ThreadPoolExecutor() as pool:
        lines = pool.submit(read_lines, fifo)
        cli(*scoring, fifo)
        assert fifo.is_fifo() and lines.result() == read_lines(link)


def test_nothing_is_uploaded_to_a_public_repository_unasked(trained, tmp_path):
    flags = [
        "--checkpoint",
        trained,
        "--output_dir",
        tmp_path / "hf",
        "--push_to_hub",
        "user/model",
    ]
    with local_hub() as hub:
        hub.created, hub.is_private = {"name": "model"}, False
        command = ["-m", "uniter", "export", "--format=transformers", *flags]
        done = launch("python", 1, *command, env=environment_for(hub, tmp_path), check=False)
    assert done.returncode == 2 and "Pass --public" in done.stderr
    assert not hub.files and not (tmp_path / "hf").exists()
