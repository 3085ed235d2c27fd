import pytest
import torch

from tests.support import largest_difference
from uniter.config.files import load_config
from uniter.distributed.base import Engine
from uniter.training.pretrain import build_trainer
from uniter_model import UniterConfig, UniterForPretraining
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
