import pytest
import torch

from tests.support import logged, read_json

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")


@pytest.mark.parametrize(
    "options",
    [
        {"precision": "auto"},
        {"precision": "fp16"},
        {"compile": True},
        {"activation_checkpointing": True},
    ],
)
def test_all_tasks_learn_and_resume_on_a_gpu(cli, make_config, tmp_path, options):
    tasks = ["itm", "mlm", "mrfr", "mrckl"]
    for steps in (40, 120):
        config = make_config(
            tasks=tasks, num_train_steps=steps, valid_steps=20, n_workers=2, **options
        )
        assert torch.cuda.get_device_name() in cli("pretrain", "--config", config)
    for task in tasks[1:]:
        lines = logged(tmp_path / "run", "val", task=task)
        assert lines[-1]["loss"] < lines[0]["loss"]


def test_the_reference_figures_hold_on_a_gpu(cli, reference, flickr, tmp_path):
    model = [
        "--checkpoint",
        reference / "model_step_0.pt",
        "--model_config",
        reference / "model.json",
    ]
    cli(
        "eval-mlm",
        *model,
        "--txt_db",
        flickr / "txt_db",
        "--img_db",
        flickr / "img_db",
        "--output_dir",
        tmp_path,
    )
    expected = read_json(reference / "mlm_eval.json")["image"]["nll"]
    assert read_json(tmp_path / "metrics.json")["image"]["nll"] == pytest.approx(expected, abs=1e-4)
