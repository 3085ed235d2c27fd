import shutil

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from transformers import AutoTokenizer

from tests.support import final_weights, logged, read_json, write_json
from uniter.config.files import load_config
from uniter.distributed.base import Engine
from uniter.tasks.base import trained_parameters
from uniter.training.pretrain import build_trainer
from uniter.training.schedule import learning_rate
from uniter_data import pack_rows

pytestmark = pytest.mark.slow


def test_a_run_writes_its_logs_and_checkpoints(cli, make_config, tmp_path):
    printed = cli("pretrain", "--config", make_config(valid_steps=10), "--num-train-steps", 23)
    run = tmp_path / "run"
    train = logged(run)
    assert [line["step"] for line in train] == [5, 10, 15, 20, 23]
    assert [line["step"] for line in logged(run, "val")] == [10, 20, 23]
    assert (train[0]["dataset"], train[0]["task"]) == ("scenes", "mlm")
    assert 22 * 32 - 8 <= train[-1]["examples"] <= 23 * 32
    assert train[0]["tokens_per_s"] > 0 and train[0]["mfu"] > 0 and 0 <= train[0]["data_wait"] < 1
    assert "tokens/s" in printed and "left" in printed and "float32" in printed
    board = EventAccumulator(str(run / "tensorboard")).Reload().Scalars("train/scenes/mlm/loss")
    assert [event.value for event in board] == pytest.approx([line["loss"] for line in train])
    assert read_json(run / "run.json")["config"]["warmup_steps"] == 1
    assert AutoTokenizer.from_pretrained(run / "checkpoints/step_23").tokenize("red") == ["red"]


def test_a_moved_checkpoint_needs_no_other_file(cli, trained, corpus, tmp_path):
    moved = shutil.copytree(trained / "checkpoints/step_500", tmp_path / "moved")
    databases = ["--txt_db", corpus / "val_db", "--img_db", corpus / "img_db"]
    cli("eval-mlm", "--checkpoint", moved, *databases, "--output_dir", tmp_path / "out")
    metrics = read_json(tmp_path / "out/metrics.json")
    assert metrics["image"]["perplexity"] < metrics["blind"]["perplexity"] / 2


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_mixed_precision_learns(cli, make_config, tmp_path, precision):
    printed = cli("pretrain", "--config", make_config(precision=precision, num_train_steps=40))
    lines = logged(tmp_path / "run")
    assert f"in {precision}" in printed
    assert lines[-1]["loss"] < 0.75 * lines[0]["loss"]
    assert ("loss_scale" in lines[0]) == (precision == "fp16")
    assert {weight.dtype for weight in final_weights(tmp_path / "run").values()} == {torch.float32}


def test_blind_training_on_several_databases_needs_no_images(cli, make_config, corpus, tmp_path):
    dbs = [str(corpus / "train_db"), str(corpus / "val_db")]
    config = make_config(train_datasets=[{"db": dbs, "tasks": ["blind_mlm"]}], val_datasets=[])
    assert "680 examples" in cli("pretrain", "--config", config)
    lines = logged(tmp_path / "run")
    assert lines[-1]["loss"] < lines[0]["loss"]


def test_accumulation_gives_the_gradient_of_one_mean(make_config):
    config = load_config(make_config(gradient_accumulation_steps=3, dropout=0, grad_norm=-1))
    trainer = build_trainer(config, Engine(), None)
    update, batches, _ = next(trainer.updates())
    rows = [
        row for r in update.requests for row in update.task_dataset.dataset.rows(r.indices, r.seed)
    ]
    loss = trainer.model(pack_rows(rows), "mlm").mean()
    gradients = torch.autograd.grad(
        loss, trained_parameters(update.task_dataset.task, trainer.model)
    )
    trainer.train_step(update, batches, stop=False)
    trainer.meter.read_back()
    assert len({len(batch["targets"]) for batch in batches}) > 1
    assert trainer.meter.norm_figures("scenes/mlm")["grad_norm"] == pytest.approx(
        float(torch.nn.utils.get_total_norm(gradients)), rel=1e-5
    )
    assert trainer.meter.window["scenes/mlm"].means()["loss"] == pytest.approx(
        loss.item(), rel=1e-5
    )


def test_gradients_are_clipped_and_only_matrices_decay(make_config):
    config = load_config(
        make_config(grad_norm=1e-12, weight_decay=0.5, learning_rate=0.1, warmup_steps=1)
    )
    trainer = build_trainer(config, Engine(), None)
    layer = trainer.model.uniter.encoder.layer[0].output
    matrix, gain = layer.dense.weight.detach().clone(), layer.LayerNorm.weight.detach().clone()
    trainer.train_step(*next(trainer.updates())[:2], stop=False)
    torch.testing.assert_close(layer.dense.weight, matrix * 0.95, atol=1e-6, rtol=0)
    torch.testing.assert_close(layer.LayerNorm.weight, gain, atol=1e-6, rtol=0)


def test_the_schedule_warms_up_from_update_one_then_decays():
    rates = [learning_rate(step, 1.0, warmup=2, total=6) for step in range(1, 7)]
    assert rates == [0.5, 1.0, 0.75, 0.5, 0.25, 1e-8]


def test_validation_is_fixed(cli, make_config, tmp_path):
    for name, size in (("a", 14), ("b", 5000)):
        config = make_config(
            name, learning_rate=0, num_train_steps=2, valid_steps=1, val_batch_size=size
        )
        cli("pretrain", "--config", config)
    losses = [line["loss"] for name in "ab" for line in logged(tmp_path / name, "val")]
    assert losses == pytest.approx([losses[0]] * 4, rel=1e-6)


def test_a_config_may_be_typed_loosely(corpus, tmp_path):
    dataset = {"db": str(corpus / "train_db"), "tasks": "Blind_MLM"}
    values = {"output_dir": "x", "model_config": "tiny", "train_datasets": dataset}
    values |= {"optim": "AdamW", "num_train_steps": 2e3, "learning_rate": "1e-4", "rank": 0}
    path = write_json(tmp_path / "c.json", values)
    path.write_text("\ufeff" + path.read_text().replace(", ", ",\r\n"))
    config = load_config(path)
    assert (config.optim, config.num_train_steps, config.learning_rate) == ("adamw", 2000, 1e-4)
    assert config.train_datasets[0].tasks == ["blind_mlm"]
    assert (config.gradient_accumulation_steps, config.save_steps) == (1, 5000)
