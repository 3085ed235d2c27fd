"""The model against what the original UNITER code computes."""

import pytest
import torch
from safetensors.torch import load_file

from tests.support import assert_near
from uniter_model import ModelError, UniterForPretraining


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


@pytest.mark.parametrize("task", ["mlm"])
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
