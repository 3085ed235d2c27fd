"""Pre-norm, rotary positions, a gated feed-forward and windows, held against transformers."""

import numpy as np
import pytest
import torch
from transformers import AutoModel, AutoModelForMaskedLM, ModernBertConfig, ModernBertForMaskedLM

import uniter
from tests.support import assert_near, logged, read_json, write_json
from uniter.checkpoints.restore import restore_model
from uniter_data import Regions, Row, pack_rows
from uniter_model import ModelError, UniterConfig, UniterForPretraining
from uniter_model.decoding import _Continuations
from uniter_model.kernels.packed_attention import PackedRows

BLOCK = {
    "pre_norm": True,
    "gated_feed_forward": True,
    "rotary_base": 10000,
    "attention_window": 4,
    "global_attention_every": 2,
    "window_rotary_base": 100,
}


def modern(**keys):
    torch.manual_seed(0)
    config = UniterConfig(50, 16, 3, 2, 24, initializer_range=0.3, **(BLOCK | keys))
    return UniterForPretraining(config, img_dim=3).eval()


def regions(count, seed=0):
    random = np.random.default_rng(seed)
    return Regions(random.normal(size=(count, 3)), random.random((count, 6)))


@torch.no_grad()
def assert_equals_transformers(checkpoint, lengths, tolerance, dtype=torch.float32):
    theirs = AutoModelForMaskedLM.from_pretrained(checkpoint).to(dtype).eval()
    ours = restore_model(checkpoint).model.to(dtype)
    rows = [np.random.default_rng(n).integers(5, theirs.config.vocab_size - 99, n) for n in lengths]
    states = ours.uniter.encode(pack_rows(list(map(Row, rows)))).split(lengths)
    for ids, hidden in zip(rows, states):
        expected = theirs.model(torch.tensor(ids)[None]).last_hidden_state[0]
        torch.testing.assert_close(hidden, expected, atol=tolerance, rtol=tolerance)
        logits = theirs.decoder(theirs.head(expected))
        torch.testing.assert_close(ours.word_head(expected), logits, atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("has_biases", [False, True])
def test_a_small_modernbert_gives_transformers_states(tmp_path, has_biases):
    torch.manual_seed(0)
    biases = dict.fromkeys(["attention_bias", "mlp_bias", "norm_bias"], has_biases)
    sizes = {"hidden_size": 32, "intermediate_size": 24, "num_attention_heads": 2}
    ids = {f"{name}_token_id": 1 for name in ("pad", "bos", "eos", "cls", "sep")}
    config = ModernBertConfig(
        vocab_size=200, num_hidden_layers=4, local_attention=8, **sizes, **biases, **ids
    )
    model = ModernBertForMaskedLM(config)
    for parameter in model.parameters():
        parameter.data += 0.2 * torch.randn_like(parameter)
    model.save_pretrained(tmp_path)
    assert_equals_transformers(tmp_path, [3, 30, 11], 2e-5)


@pytest.mark.long
def test_modernbert_base_gives_transformers_states_beyond_its_window():
    assert_equals_transformers("answerdotai/ModernBERT-base", [12], 1e-4)
    # At this length, float32's rounding alone sets transformers' own two kernels 2e-4 apart.
    assert_equals_transformers("answerdotai/ModernBERT-base", [300], 1e-4, torch.float64)


@torch.no_grad()
def test_a_window_hides_far_words_but_no_region():
    model = modern(global_attention_every=None).uniter
    del model.encoder.layer[1:]

    def states(ids, seed):
        return model.encode(pack_rows([Row(ids, regions(9, seed))]))

    ids = np.arange(20)
    other_word = (states(ids, 0) - states(np.where(ids == 10, 40, ids), 0)).abs().amax(1) > 0
    assert other_word.nonzero()[:, 0].tolist() == [*range(8, 13), *range(20, 29)]
    assert (states(ids, 0) - states(ids, 1)).abs().amax(1).all()


@torch.no_grad()
def test_regions_have_no_order():
    model, image = modern().uniter, regions(9)
    turned = Regions(image.features[::-1], image.boxes[::-1])
    one, other = (model.encode(pack_rows([Row(np.arange(12), each)])) for each in (image, turned))
    assert_near(one[:12], other[:12], 1e-5)


def test_packed_rows_give_what_the_grid_gives():
    model = modern().uniter
    batch = pack_rows([Row(np.arange(n), regions(count)) for n, count in ((14, 2), (3, 9), (9, 1))])
    hidden, layout = model.embed(batch)
    rows = PackedRows.of(batch["row_lens"], 16, len(hidden), None, False)
    rows = rows._replace(positions=layout.positions)
    results = [model.encoder(hidden, each, each) for each in (layout, rows)]
    assert_near(*results, 1e-5)
    weights = list(model.encoder.parameters())
    assert_near(*(torch.autograd.grad(y[:, 0].sum(), weights) for y in results), 1e-4)


@torch.no_grad()
def test_cached_decoding_keeps_positions_and_windows():
    model, ids = modern(), np.arange(1, 13)

    def prefix(length):
        batch = pack_rows([Row(ids[:length], outputs=np.array([length - 1]))])
        return batch | {
            "attention_order": (torch.arange(length) - 2).clamp(min=0),
            "token_types": (torch.arange(length) > 2).long(),
        }

    texts = _Continuations(model, prefix(4))
    for token in ids[4:]:
        texts.append(torch.tensor([token]))
    assert_near(texts.logits, model(prefix(12), "mlm", compute_loss=False), 1e-5)


@pytest.mark.parametrize(
    "keys", [{"pre_norm": "yes"}, {"rotary_base": 0}, {"global_attention_every": 3}]
)
def test_wrong_keys_are_named(keys):
    with pytest.raises(ModelError, match=next(iter(keys))):
        UniterConfig(**keys)


@pytest.mark.parametrize("static_shapes", [False, True])
def test_it_trains_from_scratch_and_exports(
    cli, refused, make_config, corpus, tmp_path, static_shapes
):
    size = write_json(tmp_path / "size.json", read_json(corpus / "micro.json") | BLOCK)
    cli("pretrain", "--config", make_config(model_config=str(size), static_shapes=static_shapes))
    first, *_, last = logged(run := tmp_path / "run")
    assert last["loss"] < first["loss"] - 1
    export = ["export", "--checkpoint", run, "--output_dir", tmp_path / "export"]
    assert "--format transformers" in refused(*export)
    cli(*export, "--format", "transformers")
    ours = uniter.load(run).network
    theirs = AutoModel.from_pretrained(tmp_path / "export", trust_remote_code=True)
    ids, features, boxes = torch.arange(5, 25), torch.randn(4, ours.img_dim), torch.rand(4, 6)
    found = theirs(ids[None], region_features=features[None], region_boxes=boxes[None])
    batch = pack_rows([Row(ids.numpy(), Regions(features.numpy(), boxes.numpy()))])
    assert_near(found.last_hidden_state[0], ours.uniter.encode(batch), 1e-4)
