"""The model against what the original UNITER code computes."""

from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file

from tests.support import assert_near
from uniter.config.files import load_config
from uniter.tasks.base import trained_parameters
from uniter.tasks.registry import make_task
from uniter.tasks.totals import MetricTotals
from uniter_model import ModelError, UniterConfig, UniterForPretraining
from uniter_model.kernels.transport import transport_plan
from uniter_model.padded import pack_batch


@pytest.fixture
def state(reference):
    return torch.load(reference / "model_step_0.pt")


@pytest.fixture
def model(reference, state):
    return UniterForPretraining.from_pretrained(
        reference / "model.json", state, img_dim=2048, img_label_dim=1601
    ).eval()


def read_case(reference, task):
    case = load_file(reference / f"{task}.safetensors")
    return case, {name[6:]: value for name, value in case.items() if name.startswith("batch.")}


def assert_total_and_gradients(model, total, case):
    assert_near(total, case["out.total"][0])
    total.backward()
    gradients = {name[5:]: value for name, value in case.items() if name.startswith("grad.")}
    assert len(gradients) == 2
    for name, expected in gradients.items():
        error = (model.get_parameter(name).grad - expected).abs().max()
        assert error <= 1e-4 * expected.abs().max()


def hidden_states(model, batch, **options):
    names = ("input_ids", "position_ids", "img_feat", "img_pos_feat", "attn_masks", "gather_index")
    return model.uniter(*(batch[name] for name in names), **options)


@pytest.mark.parametrize("task", ["mlm", "mrfr", "mrc", "mrckl"])
def test_loss_and_gradients(model, reference, task):
    case, batch = read_case(reference, task)
    loss = model(batch, task)
    assert_near(loss, case["out.loss"])
    assert_total_and_gradients(model, loss.mean(), case)


def test_hidden_states(model, reference):
    case, batch = read_case(reference, "mlm")
    real = batch["attn_masks"].bool()
    layers = hidden_states(model, batch)
    last = hidden_states(model, batch, output_all_encoded_layers=False)
    assert len(layers) == 2
    assert_near(layers[-1][real], case["out.hidden"][real])
    assert_near(last[real], case["out.hidden"][real])


def test_scores_give_the_loss(model, reference):
    case, batch = read_case(reference, "mlm")
    labels = batch["txt_labels"][batch["txt_labels"] != -1]
    scores = model(batch, "mlm", compute_loss=False)
    assert_near(
        torch.nn.functional.cross_entropy(scores, labels, reduction="none"), case["out.loss"]
    )


def test_names_and_ties_are_uniters(model, state):
    assert list(model.state_dict()) == list(state)
    assert model.cls.predictions.decoder.weight is model.uniter.embeddings.word_embeddings.weight
    assert model.feat_regress.weight is model.uniter.img_embeddings.img_linear.weight


def test_old_layer_norm_names_load(model, reference, state):
    old = {
        name.replace("LayerNorm.weight", "LayerNorm.gamma").replace(
            "LayerNorm.bias", "LayerNorm.beta"
        ): value
        for name, value in state.items()
    }
    loaded = UniterForPretraining.from_pretrained(reference / "model.json", old)
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_other_names_are_an_error_not_random_weights(reference, state):
    with pytest.raises(ModelError, match="encoder's weights"):
        UniterForPretraining.from_pretrained(
            reference / "model.json", {f"net.{name}": value for name, value in state.items()}
        )


def test_itm_scores_distances_and_gradients(model, reference):
    case, batch = read_case(reference, "itm")
    scores, no_distances = model(batch, "itm", compute_loss=False)
    loss, (matched, mismatched) = model(batch | {"ot_inputs": {}}, "itm")
    assert no_distances is None
    assert_near(
        [scores, loss, matched, mismatched],
        [case[f"out.{name}"] for name in ("scores", "loss", "ot_pos", "ot_neg")],
    )
    assert_total_and_gradients(
        model, loss.mean() + 0.1 * (matched.sum() - mismatched.sum()) / 4, case
    )


@pytest.mark.parametrize("name", ["mlm", "mrfr", "mrc", "mrckl", "itm"])
def test_the_trainers_objective_is_uniters(reference, state, name):
    case, padded = read_case(reference, name)
    config = UniterConfig.from_json_file(reference / "model.json")
    config = replace(config, hidden_dropout_prob=0, attention_probs_dropout_prob=0)
    model = UniterForPretraining.from_pretrained(config, state).train()
    task = make_task(name, load_config("pretrain-base"))
    batch, _ = pack_batch(padded | {"ot_inputs": {}})
    total = MetricTotals(task.loss(model, batch), task.counts(batch)).means()["loss"]
    assert_total_and_gradients(model, total, case)
    assert {p for p in model.parameters() if p.grad is not None} == set(
        trained_parameters(task, model)
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_transport_distance_survives_mixed_precision(model, reference, dtype):
    case, batch = read_case(reference, "itm")
    with torch.autocast("cpu", dtype):
        _, (matched, _) = model(batch | {"ot_inputs": {}}, "itm")
    assert matched.dtype == torch.float32
    assert_near(matched, case["out.ot_pos"], 0.05)


def test_padding_does_not_change_the_transport_distance():
    cost = torch.rand(1, 9, 12, generator=torch.Generator().manual_seed(0))
    is_word, is_region = torch.arange(9)[None] < 4, torch.arange(12)[None] < 5
    padded = transport_plan(cost, is_word, is_region)
    alone = transport_plan(cost[:, :4, :5], is_word[:, :4], is_region[:, :5])
    assert_near(padded[:, :4, :5], alone, 1e-6)
    assert float(padded.sum()) == pytest.approx(float(alone.sum())) == pytest.approx(1)
