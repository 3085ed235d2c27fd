import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from tests.conftest import scenes_config
from tests.support import (
    PRETRAIN,
    assert_near,
    final_weights,
    largest_difference,
    launch,
    logged,
    read_json,
    write_json,
)
from uniter.cli.main import main
from uniter.evaluation.candidates import best_candidates, reranked
from uniter_model.contrast import Pairs, contrastive_loss, row_means


def plain_loss(texts, images, ids, scale):
    total = 0
    for own in range(len(ids)):
        rivals = [own, *(n for n in range(len(ids)) if ids[n] != ids[own])]
        for queries, keys in ((texts, images), (images, texts)):
            total = total - (scale * keys[rivals] @ queries[own]).log_softmax(0)[0] / 2
    return total


@given(st.lists(st.integers(1, 4), min_size=1, max_size=3), st.integers(0, 99))
def test_the_batches_gradients_add_up_to_that_of_one_batch(sizes, seed):
    generator = torch.Generator().manual_seed(seed)
    texts, images = F.normalize(torch.randn(2, sum(sizes), 5, generator=generator), dim=2)
    ids = torch.randint(5, (sum(sizes),), generator=generator)
    inputs = [each.clone().requires_grad_() for each in (texts, images, torch.tensor([3.0]))]
    expected = plain_loss(*inputs[:2], ids, inputs[2])
    found, batch_of = 0, torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes))
    for batch in range(len(sizes)):
        own = Pairs(*(each[batch_of == batch] for each in (*inputs[:2], ids)))
        others = Pairs(*(each[batch_of != batch] for each in (texts, images, ids)))
        found = found + contrastive_loss(own, others, inputs[2])[0]
    assert_near(found, expected)
    assert_near(torch.autograd.grad(found, inputs), torch.autograd.grad(expected, inputs))


@given(st.lists(st.integers(0, 4), min_size=1, max_size=5), st.integers(0, 3))
def test_a_rows_mean_leaves_out_other_rows_and_fillers(lens, fillers):
    hidden = torch.arange(2.0 * (sum(lens) + fillers)).view(-1, 2)
    expected = [row.mean(0).nan_to_num() for row in hidden[: sum(lens)].split(lens)]
    assert_near(row_means(hidden, torch.tensor(lens)), torch.stack(expected))


@pytest.mark.slow
def test_ranks_and_accumulation_share_their_negatives(horovod, cli, make_config, tmp_path):
    keys = {"tasks": ["itc"], "num_train_steps": 4, "log_steps": 1, "learning_rate": 1e-3}
    cli("pretrain", "--config", make_config("one", batches_per_update=3, **keys))
    launch("horovodrun", 2, PRETRAIN, "--config", make_config("two", batches_per_update=3, **keys))
    assert (
        largest_difference(final_weights(tmp_path / "one"), final_weights(tmp_path / "two")) < 1e-4
    )
    # At first every pair is as likely as any other, so the loss tells how many there are.
    first = logged(tmp_path / "two")[0]
    assert first["examples"] > 60 and np.exp(first["loss"]) > 0.9 * first["examples"]


def test_a_static_shape_keeps_the_other_batches(cli, make_config, tmp_path):
    keys = {"tasks": ["itc"], "num_train_steps": 4, "dropout": 0, "gradient_accumulation_steps": 2}
    cli("pretrain", "--config", make_config("plain", **keys))
    cli("pretrain", "--config", make_config("static", static_shapes=True, **keys))
    plain, static = logged(tmp_path / "plain")[-1], logged(tmp_path / "static")[-1]
    assert static["plain_batches"] == 0 and static["loss"] == pytest.approx(plain["loss"], abs=1e-4)


def test_candidates_come_first_in_the_order_of_their_scores():
    cosines = np.array([[0.9, 0.8, -0.5, 0.1]], np.float32)
    is_chosen = best_candidates(cosines, 2, axis=1)
    ranking = reranked(cosines, np.array([[-9, -7, -np.inf, 5]]), is_chosen)
    assert np.argsort(-ranking[0]).tolist() == [1, 0, 3, 2]


@pytest.fixture(scope="module")
def contrasted(corpus, trained, tmp_path_factory):
    run = tmp_path_factory.mktemp("contrasted") / "run"
    keys = {"checkpoint": str(trained), "num_train_steps": 150, "dropout": 0, "log_steps": 50}
    values = scenes_config(corpus, run, ["itc", "itm"], itm_ot_lambda=0, **keys)
    values["train_datasets"][0]["mix_ratio"] = [4, 1]
    assert main(["pretrain", "--config", str(write_json(run.with_suffix(".json"), values))]) == 0
    return run


@pytest.mark.slow
def test_retrieval_finds_candidates_by_their_vectors(
    cli, refused, contrasted, trained, corpus, tmp_path
):
    data = ["--txt_db", corpus / "val_db", "--img_db", corpus / "img_db", "--output_dir", tmp_path]

    def recalls(*flags):
        cli("eval-retrieval", "--checkpoint", contrasted, *data, *flags)
        metrics = read_json(tmp_path / "metrics.json")
        return [metrics[name] for name in ("image_retrieval", "text_retrieval")]

    by_vectors, all_pairs = recalls("--rerank", 0), recalls("--rerank", -1)
    assert by_vectors[0]["r1"] > 0.5 and by_vectors != all_pairs  # chance is 1 in 40
    assert recalls("--rerank", 80) == all_pairs
    for found, expected in zip(recalls("--rerank", 5), by_vectors):
        assert (found["r5"], found["r10"]) == (expected["r5"], expected["r10"])
    recalls()
    assert read_json(tmp_path / "metrics.json")["rerank"] == 32
    assert "itc" in refused("eval-retrieval", "--checkpoint", trained, *data, "--rerank", 5)


def test_the_recipes_read_the_readmes_folders(cli, corpus, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data").mkdir()
    for name, own in (("txt", "train_db"), ("txt_val", "val_db"), ("img", "img_db")):
        (tmp_path / "data" / name).symlink_to(corpus / own)
    short = "--num_train_steps", 8, "--warmup_steps", 2, "--train_batch_size", 448
    cli("pretrain", "--config", "pretrain-siglip", *short)
    run = tmp_path / "runs/pretrain-siglip"
    assert {line["task"] for line in logged(run)} == {"mlm", "itc"}
    assert "Starting from runs/pretrain-siglip" in cli(
        "pretrain", "--config=caption-siglip", *short
    )
    cli("pretrain", "--config=pretrain-siglip-base", "--checkpoint", run, *short)
    assert len(logged(tmp_path / "runs/pretrain-siglip-base", "val")) == 3
