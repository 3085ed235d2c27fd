"""The network as ordinary PyTorch: hooks, a plugin's changes, and low-rank adapters."""

import shutil
import sys
from collections import Counter

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import uniter
from tests.conftest import scenes_config
from tests.support import (
    ROOT,
    assert_near,
    final_weights,
    largest_difference,
    launch,
    logged,
    read_json,
    write_json,
)
from uniter import plugins
from uniter.cli.main import main
from uniter.config.files import load_config
from uniter.distributed.base import Engine
from uniter.tasks import registry
from uniter.tasks.pretraining.mlm import MlmTask
from uniter.training.pretrain import build_trainer
from uniter_data import Row, pack_rows

pytestmark = pytest.mark.slow

GATED = ROOT / "examples" / "gated_layers.py"
GATE = "uniter.encoder.layer.1.output.dense.gate.weight"
ADAPTING_TASK = """
from torch import nn
from uniter.tasks import register_task
from uniter.tasks.pretraining.mlm import MlmTask

@register_task("adapting")
class Adapting(MlmTask):
    def adapt_model(self, model):
        model.grow_embeddings(model.config.vocab_size + 3)
        model.extra = nn.Linear(32, 32)
        model.uniter.encoder.register_forward_hook(lambda _, __, out: out + model.extra(out))
"""


@pytest.fixture
def forget_plugins(monkeypatch):
    """Makes this process as ignorant of plugins as a new one is."""

    def forget():
        own = {n: t for n, t in registry._TASKS.items() if t.__module__.startswith("uniter.")}
        monkeypatch.setattr(registry, "_TASKS", own)
        monkeypatch.setattr(plugins, "_PLUGINS", [])
        registry.MODEL_CHANGES.clear()
        for name in [name for name in sys.modules if name.startswith("uniter_plugin_")]:
            del sys.modules[name]

    known = {name: m for name, m in sys.modules.items() if name.startswith("uniter_plugin_")}
    changes = dict(registry.MODEL_CHANGES)
    forget()
    yield forget
    forget()
    sys.modules.update(known)
    registry.MODEL_CHANGES.update(changes)


def count_calls(network):
    calls = Counter()
    for name, module in network.uniter.named_modules():
        if name and not isinstance(module, nn.ModuleList):
            calls[name] = 0
            module.register_forward_hook(lambda *_, name=name: calls.update([name]))
    return calls


def idle(calls):
    return {name for name, count in calls.items() if not count}


UNUSED_BY_MLM = {"pooler", "pooler.dense", "img_embeddings.mask_embedding"}


@pytest.mark.parametrize(
    "keys", [{}, {"static_shapes": True}, {"activation_checkpointing": True}, {"precision": "bf16"}]
)
def test_hooks_fire_on_every_module_in_training(make_config, keys):
    trainer = build_trainer(load_config(make_config(**keys)), Engine(), None)
    calls = count_calls(trainer.model)
    update, batches, _ = next(trainer.updates())
    trainer.train_step(update, batches, False)
    assert idle(calls) == UNUSED_BY_MLM and len(calls) > 40


def test_hooks_fire_on_every_module_in_prediction(trained, corpus):
    model = uniter.load(trained, img_db=corpus / "img_db")
    calls, image = count_calls(model.network), next(iter(model.runner.images.img_db))
    before = model.fill_mask("the [MASK] on", image)
    assert idle(calls) == UNUSED_BY_MLM
    last_key = model.network.uniter.encoder.layer[-1].attention.self.key
    last_key.register_forward_hook(lambda _, __, output: output * 0)
    assert model.fill_mask("the [MASK] on", image) != before


def resumes_exactly(cli, config, run):
    cli("pretrain", "--config", config)
    whole = final_weights(run)
    shutil.rmtree(run / "checkpoints/step_8")
    assert "Resuming" in cli("pretrain", "--config", config)
    assert largest_difference(final_weights(run), whole) == 0
    return whole


def test_a_change_trains_resumes_and_loads(
    cli, refused, make_config, trained, corpus, tmp_path, forget_plugins
):
    keys = {"checkpoint": str(trained), "num_train_steps": 8, "save_steps": 4}
    config = make_config(plugins=[str(GATED)], model_changes=["gated"], **keys)
    run = tmp_path / "run"
    weights = resumes_exactly(cli, config, run)
    assert weights[GATE].any()
    assert read_json(run / "checkpoints/step_8/config.json")["model_changes"] == ["gated"]

    data = ["--txt_db", corpus / "val_db", "--img_db", corpus / "img_db", "--n_workers", 0]
    (tmp_path / "in.txt").write_text("text\nthe on\n")
    commands = [
        ["eval-mlm", *data, "--output_dir", tmp_path / "eval"],
        ["fill-mask", "the [MASK]"],
        ["score", "--input", tmp_path / "in.txt", "--output", tmp_path / "out.jsonl"],
        ["embed", "--input", tmp_path / "in.txt", "--output_dir", tmp_path / "vectors"],
    ]
    others = [
        ["generate", "--text", "the"],
        ["predict", *data, "--output_dir", tmp_path / "p"],
        ["eval-retrieval", *data, "--output_dir", tmp_path / "r"],
        ["export", "--output_dir", tmp_path / "export"],
    ]
    for command in commands + others:
        forget_plugins()
        assert "'gated'" in (message := refused(*command, "--checkpoint", run))
        assert "--plugins" in message
        command += ["--checkpoint", run, "--plugins", GATED]
        assert "--plugins" not in (refused if command in others else cli)(*command)
    assert "cannot repeat" in refused(*others[-1])
    assert torch.equal(uniter.load(run, plugins=GATED).network.get_parameter(GATE), weights[GATE])

    # A run that starts from it keeps the change, and does not make it twice.
    keys |= {"checkpoint": str(run), "learning_rate": 0, "plugins": [str(GATED)]}
    for name, changes in (("kept", []), ("again", ["gated"])):
        cli("pretrain", "--config", make_config(name, model_changes=changes, **keys))
        assert largest_difference(final_weights(tmp_path / name), weights) == 0


def test_an_unknown_change_names_the_flag(refused, make_config):
    assert "--plugins" in refused("pretrain", "--config", make_config(model_changes="absent"))


def test_what_adapt_model_changes_is_kept(cli, refused, make_config, tmp_path, forget_plugins):
    (plugin := tmp_path / "adapting.py").write_text(ADAPTING_TASK)
    keys = {"tasks": ["adapting"], "plugins": [str(plugin)], "num_train_steps": 8, "save_steps": 4}
    weights = resumes_exactly(cli, make_config(**keys), tmp_path / "run")
    network = uniter.load(tmp_path / "run", plugins=plugin).network
    assert network.config.vocab_size == 203
    assert largest_difference(network.state_dict(), weights) == 0
    assert not torch.equal(weights["extra.weight"], load_step(tmp_path / "run", 4)["extra.weight"])
    forget_plugins()
    assert "--plugins" in refused("fill-mask", "[MASK]", "--checkpoint", tmp_path / "run")


def load_step(run, step):
    return load_file(run / f"checkpoints/step_{step}/model.safetensors")


@pytest.mark.parametrize("heads", [("mlm",), "cls", ("uniter.poler",)])
def test_a_wrong_head_is_refused(refused, make_config, heads, forget_plugins):
    registry.register_task("headless")(type("Headless", (MlmTask,), {"heads": heads}))
    assert '("cls",)' in refused("pretrain", "--config", make_config(tasks=["headless"]))


@pytest.fixture(scope="module")
def adapted(trained, corpus, tmp_path_factory):
    run = tmp_path_factory.mktemp("adapted") / "run"
    keys = {"checkpoint": str(trained), "lora_rank": 1, "num_train_steps": 8, "save_steps": 4}
    config = write_json(
        run.with_suffix(".json"), scenes_config(corpus, run, ["mlm", "itm"], **keys)
    )
    assert main(["pretrain", "--config", str(config)]) == 0
    return run


def test_adapters_resume_exactly_and_leave_the_encoder_alone(cli, adapted, trained):
    weights, start = (
        resumes_exactly(cli, adapted.with_suffix(".json"), adapted),
        final_weights(trained),
    )
    moved = {name for name in start if not torch.equal(start[name], weights[name])}
    assert {"cls.predictions.bias", "itm_output.weight", "uniter.pooler.dense.weight"} <= moved
    assert not [name for name in moved if "embeddings" in name or "encoder" in name]
    ups = [weight for name, weight in weights.items() if "lora_B" in name]
    assert len(ups) == 12 and all(up.any() for up in ups)


def test_an_export_has_the_adapters_merged(cli, adapted, tmp_path):
    from uniter.checkpoints.locate import read_checkpoint

    cli("export", "--checkpoint", adapted, "--output_dir", tmp_path / "export")
    assert not [name for name in torch.load(tmp_path / "export/model.pt") if "lora" in name]
    config = load_config(adapted.with_suffix(".json"))
    training = build_trainer(config, Engine(), read_checkpoint(adapted), resumes=True).model.eval()
    batch = pack_rows([Row(np.arange(5, 15))])
    expected = training.uniter.encode(batch)
    assert_near(uniter.load(tmp_path / "export").network.uniter.encode(batch), expected, 1e-5)
    unadapted = uniter.load(config.checkpoint).network.uniter.encode(batch)
    assert (unadapted - expected).abs().max() > 1e-3


def test_adapters_on_a_text_model_train_its_new_region_layers(cli, make_config, tmp_path):
    cli("pretrain", "--config", make_config("blind", tasks=["blind_mlm"], num_train_steps=2))
    keys = {"checkpoint": str(tmp_path / "blind"), "num_train_steps": 8, "save_steps": 4}
    weights = resumes_exactly(cli, make_config(lora_rank=2, **keys), tmp_path / "run")
    name = "uniter.img_embeddings.img_linear.weight"
    assert not torch.equal(weights[name], load_step(tmp_path / "run", 4)[name])
    assert logged(tmp_path / "run")


def test_the_manual_shows_the_example_whole():
    assert GATED.read_text() in (ROOT / "docs/model.md").read_text()


def test_a_changes_new_weights_train_beside_adapters(
    cli, make_config, trained, tmp_path, forget_plugins
):
    keys = {"checkpoint": str(trained), "num_train_steps": 8, "save_steps": 4, "lora_rank": 2}
    config = make_config(plugins=[str(GATED)], model_changes="gated", **keys)
    weights = resumes_exactly(cli, config, tmp_path / "run")
    loaded = uniter.load(tmp_path / "run", plugins=GATED).network
    assert weights[GATE].any() and torch.equal(loaded.get_parameter(GATE), weights[GATE])


def test_two_ranks_train_a_changed_network_as_one_does(
    cli, make_config, trained, tmp_path, forget_plugins
):
    (plugin := tmp_path / "adapting.py").write_text(ADAPTING_TASK)
    keys = {"checkpoint": str(trained), "num_train_steps": 4, "lora_rank": 2, "val_datasets": []}
    keys |= {
        "tasks": ["adapting"],
        "plugins": [str(plugin)],
        "batches_per_update": 2,
        "static_shapes": True,
    }
    cli("pretrain", "--config", make_config("one", **keys))
    launch("torchrun", 2, ROOT / "scripts/pretrain.py", "--config", make_config("two", **keys))
    assert (
        largest_difference(final_weights(tmp_path / "one"), final_weights(tmp_path / "two")) < 1e-5
    )
