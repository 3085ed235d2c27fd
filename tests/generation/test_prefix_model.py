import numpy as np
import pytest
import torch

from tests.support import assert_near, image_arrays
from uniter_data import NliBlocks, NliDataset, Regions, pack_rows, prefix_row
from uniter_model import UniterConfig, UniterForPretraining
from uniter_model.decoding import greedy_decode

pytestmark = pytest.mark.usefixtures("no_gradients")


@pytest.fixture
def no_gradients():
    with torch.no_grad():
        yield


def make_model(vocabulary=30, positions=128):
    torch.manual_seed(0)
    config = UniterConfig(
        vocabulary, 16, 3, 2, 32, max_position_embeddings=positions, initializer_range=0.4
    )
    return UniterForPretraining(config, img_dim=8).eval()


def regions(count, seed=0):
    return Regions(*image_arrays(count, seed=seed).values())


def logits(model, *rows):
    return model(pack_rows(rows), "mlm", compute_loss=False)


def test_a_target_token_sees_the_prefix_and_only_earlier_targets():
    model, source, target = make_model(), [5, 6, 7], [1, 8, 9, 10, 11, 2]
    expected = logits(model, prefix_row(source, target, regions(3)))
    for position in range(1, 5):
        changed = [*target[:position], 20, *target[position + 1 :]]
        found = logits(model, prefix_row(source, changed, regions(3)))
        assert torch.equal(found[:position], expected[:position])
        assert (found[position:] != expected[position:]).any(1).all()
    for row in (
        prefix_row([5, 6, 20], target, regions(3)),
        prefix_row(source, target, regions(3, 1)),
    ):
        assert (logits(model, row) != expected).any(1).all()


def test_the_prefix_attends_both_ways():
    batches = [pack_rows([prefix_row([5, last], [1, 8, 2])]) for last in (6, 7)]
    first, second = (
        make_model().uniter.encode(batch | {"outputs": torch.tensor([0])}) for batch in batches
    )
    assert not torch.equal(first, second)


def test_a_packed_example_has_the_loss_that_it_has_alone(shared, bert_vocabulary):
    dataset = NliDataset(shared / "data/formats/snli_dev.tsv", bert_vocabulary)
    blocks, model = NliBlocks(dataset, 200), make_model(28996)
    alone = [model(pack_rows([dataset.row(index, 0)]), "mlm") for index in blocks.examples(1)]
    assert len(alone) > 2
    assert_near(model(pack_rows(blocks.rows(np.array([1]), 0)), "mlm"), torch.cat(alone), 1e-5)


@pytest.mark.parametrize("positions", [128, 8])
def test_cached_decoding_equals_uncached(positions):
    model = make_model(positions=positions)
    prompts = [
        ([5, 6, 7, 8], regions(2)),
        ([], regions(5, 1)),
        ([9], None),
        ([4, 3], regions(1, 2)),
    ]

    def uncached(source, image, end):
        tokens = []
        while len(tokens) < 12 and len(source) + len(tokens) < positions and end not in tokens:
            row = prefix_row(source, [1, *tokens, 0], image)
            tokens.append(int(logits(model, row)[-1].argmax()))
        return [token for token in tokens if token != end]

    batch = pack_rows([prefix_row(source, [1], image) for source, image in prompts])
    for end in (0, uncached(*prompts[0], 0)[2]):
        assert greedy_decode(model, batch, end, 12) == [
            uncached(*prompt, end) for prompt in prompts
        ]
