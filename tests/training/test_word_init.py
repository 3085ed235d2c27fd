import pytest
import torch

from tests.support import largest_difference, logged
from uniter.config.files import load_config
from uniter.distributed.base import Engine
from uniter.training.pretrain import build_trainer
from uniter_model import UniterConfig, UniterForPretraining
from uniter_model.region_init import start_regions_beside_words
from uniter_model.word_init import start_words_from_counts


@torch.no_grad()
def test_words_in_the_same_company_lie_close_and_the_bias_is_their_frequency_as_targets():
    torch.manual_seed(0)
    model = UniterForPretraining(UniterConfig(99, 32, 1, 2, 8))
    kinds = torch.tensor([10, 20, 30, 40]) + torch.randint(5, (400, 4))
    text = torch.cat([torch.full((400, 1), 2), kinds, torch.full((400, 1), 3)], 1).flatten()
    start_words_from_counts(model.uniter, model.word_head, text)
    ids = kinds.unique()
    vectors = model.uniter.embeddings.word_embeddings.weight[ids]
    nearest = torch.cdist(vectors, vectors).argsort(1)[:, :5]
    assert (ids[nearest] // 10 == ids[:, None] // 10).all()
    targets = text[text != 2]
    shares = targets.bincount(minlength=99) / len(targets)
    torch.testing.assert_close(model.word_head.bias.softmax(0), shares, atol=1e-5, rtol=1e-3)


@pytest.mark.parametrize("text", [[2, 3], [2, 7, 3], [5] * 9, list(range(99))])
def test_the_least_of_texts_gives_finite_weights(text):
    model = UniterForPretraining(UniterConfig(99, 32, 1, 2, 8))
    start_words_from_counts(model.uniter, model.word_head, torch.tensor(text))
    assert all(parameter.isfinite().all() for parameter in model.parameters())


def test_only_training_captions_are_counted(make_config):
    def weights(**keys):
        return build_trainer(load_config(make_config(**keys)), Engine(), None).model.state_dict()

    counted = weights(word_init=True)
    assert largest_difference(counted, weights(word_init=True, val_datasets=[])) == 0
    assert largest_difference(counted, weights()) > 1


def test_it_needs_a_database_of_captions(refused, make_config, corpus, tmp_path):
    (tmp_path / "pairs.csv").write_text("X,y\nthe,on\n")
    data = [{"db": str(tmp_path / "pairs.csv"), "tasks": "seq2seq"}]
    keys = {"tokenizer": str(corpus / "train_db/tokenizer"), "val_datasets": []}
    config = make_config(word_init=True, train_datasets=data, **keys)
    assert "word_init" in refused("pretrain", "--config", config)


@torch.no_grad()
def test_a_word_starts_close_to_the_images_that_it_describes():
    torch.manual_seed(0)
    model, looks = UniterForPretraining(UniterConfig(99, 64, 1, 2, 8), 40), torch.randn(12, 40)
    shown = torch.randint(12, (300, 2))
    images = 5 + looks[shown].sum(1) + torch.randn(300, 40)
    image_of = torch.arange(300).repeat_interleave(2)
    start_regions_beside_words(model.uniter, images, 10 + shown.flatten(), image_of)
    words = model.uniter.embeddings.word_embeddings.weight[10:22]
    unseen = model.uniter.img_embeddings.img_linear(5 + looks + looks.mean(0))
    assert (unseen @ words.T).argmax(1).tolist() == list(range(12))


def test_with_region_init_itc_knows_the_backdrops_before_any_update(cli, make_config, tmp_path):
    keys = {"tasks": ["itc"], "word_init": True, "learning_rate": 0, "num_train_steps": 1}
    for name, is_on in (("with", True), ("without", False)):
        cli("pretrain", "--config", make_config(name, region_init=is_on, **keys))
    found, chance = (logged(tmp_path / name, "val")[0]["accuracy"] for name in ("with", "without"))
    assert found > 2 * chance


def test_region_init_reads_only_training_images_and_leaves_a_blind_run_alone(make_config):
    def weights(**keys):
        return build_trainer(load_config(make_config(**keys)), Engine(), None).model.state_dict()

    counted = weights(region_init=True)
    assert largest_difference(counted, weights(region_init=True, val_datasets=[])) == 0
    assert largest_difference(counted, weights()) > 0.1
    blind = [weights(tasks=["blind_mlm"], region_init=is_on) for is_on in (True, False)]
    assert largest_difference(*blind) == 0


@pytest.mark.parametrize("images", [torch.ones(1, 4), torch.ones(3, 4), torch.eye(2, 200)])
def test_the_least_of_images_gives_finite_weights(images):
    model = UniterForPretraining(UniterConfig(99, 32, 1, 2, 8), images.size(1))
    words, image_of = torch.tensor([5, 6, 6]), torch.tensor([0, 0, len(images) - 1])
    start_regions_beside_words(model.uniter, images, words, image_of)
    assert all(parameter.isfinite().all() for parameter in model.parameters())
