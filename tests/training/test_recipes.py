"""`extends`, and whose size a model takes."""

from dataclasses import fields

import pytest

from tests.conftest import scenes_config
from tests.support import ROOT, read_json, write_json
from uniter.config.files import read_config_values
from uniter.config.finetuning import FinetuningConfig
from uniter.config.task_keys import TaskKeys
from uniter_data import InputError


def test_a_file_extends_a_file_that_extends_a_recipe(tmp_path):
    (tmp_path / "inner").mkdir()
    write_json(tmp_path / "base.json", {"extends": "vqa-large", "seed": 1, "num_train_epochs": 2})
    own = write_json(tmp_path / "inner/own.json", {"extends": "../base.json", "seed": 2})
    values = read_config_values(own)
    assert [values[key] for key in ("seed", "model_config", "lr_mul")] == [2, "large", 10]
    assert values.keys() & {"extends", "num_train_steps", "num_train_epochs"} == {
        "num_train_epochs"
    }


@pytest.mark.parametrize(("name", "cause"), [("a.json", "itself"), ("b.json", "b.json"), (3, "3")])
def test_a_wrong_extends_is_named(tmp_path, name, cause):
    with pytest.raises(InputError, match=cause):
        read_config_values(write_json(tmp_path / "a.json", {"extends": name}))


def test_every_recipe_resolves_to_known_keys():
    known = {key.name for schema in (FinetuningConfig, TaskKeys) for key in fields(schema)}
    recipes = [file.stem for file in ROOT.glob("config/*.json") if "uniter-" not in file.name]
    resolved = [read_config_values(name) for name in recipes]
    assert all(values.keys() <= known for values in resolved)
    assert len({values["output_dir"] for values in resolved}) == len(recipes) > 20


def test_only_a_recipes_size_yields_to_a_checkpoint(cli, refused, trained, corpus, tmp_path):
    values = scenes_config(corpus, tmp_path / "run", num_train_steps=2, checkpoint=str(trained))
    del values["model_config"]
    command = [
        "pretrain",
        "--config",
        write_json(tmp_path / "a.json", values | {"extends": "pretrain-tiny"}),
    ]
    assert "tiny-deep, yields to the checkpoint's size: 2 layers of 32" in cli(*command)
    assert read_json(tmp_path / "run/checkpoints/step_2/config.json")["hidden_size"] == 32
    assert "Resuming" in cli(*command, "--num_train_steps", 3)
    other = "--output_dir", tmp_path / "other"
    assert "attention heads" in refused(*command, *other, "--model_config", "tiny-deep")
    write_json(tmp_path / "a.json", values | {"extends": "pretrain-tiny", "model_config": "tiny"})
    assert "does not fit" in refused(*command, *other)
