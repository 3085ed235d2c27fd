import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.support import read_json
from uniter_data import (
    InputError,
    TokenBucketSampler,
    expand_tensors,
    get_gather_index,
    pad_tensors,
    stack_pad_tensors,
)

LENS = st.lists(st.integers(1, 60), min_size=1, max_size=300)


@given(st.lists(st.tuples(st.integers(1, 9), st.integers(0, 9)), min_size=1, max_size=6))
def test_gather_index_is_as_specified(sizes):
    txt_lens, num_bbs = zip(*sizes)
    max_len, out_size = max(txt_lens), max(map(sum, sizes))
    index = get_gather_index(txt_lens, num_bbs, len(sizes), max_len, out_size)
    for row, (text, regions) in zip(index.tolist(), sizes):
        assert row == [
            *range(text),
            *range(max_len, max_len + regions),
            *range(text + regions, out_size),
        ]


def test_padding_helpers():
    padded = pad_tensors([torch.ones(1, 2), torch.ones(2, 2)], pad=-1)
    assert padded.tolist() == [[[1, 1], [-1, -1]], [[1, 1], [1, 1]]]
    copies = expand_tensors([torch.tensor([1]), torch.tensor([2, 3])], [2, 1])
    assert stack_pad_tensors(copies).tolist() == [[1, 0], [1, 0], [2, 3]]


@given(LENS, st.integers(1, 100), st.integers(62, 900), st.integers(0, 99))
def test_an_epoch_holds_each_example_once_within_the_budget(lens, bucket, budget, seed):
    sampler = TokenBucketSampler(lens, bucket, budget, seed=seed)
    batches = list(sampler)
    assert len(batches) == len(sampler)
    assert sorted(index for batch in batches for index in batch) == list(range(len(lens)))
    assert all(len(batch) * (max(lens[i] for i in batch) + 2) <= budget for batch in batches)
    assert sum(len(batch) > 8 and len(batch) % 8 != 0 for batch in batches) <= 1


@given(LENS, st.integers(2, 4), st.booleans())
def test_ranks_share_an_epoch_out_evenly(lens, ranks, droplast):
    lens = lens * 2 * ranks
    shares = [
        list(TokenBucketSampler(lens, 50, 400, droplast, rank=rank, world_size=ranks))
        for rank in range(ranks)
    ]
    seen = [index for share in shares for batch in share for index in batch]
    assert len({len(share) for share in shares}) == 1
    assert len(seen) == len(set(seen))
    assert droplast or len(seen) == len(lens)


def test_batches_fill_the_budget_on_flickr30k(flickr):
    regions = np.array(list(read_json(flickr / "img_db/nbb_th0.2_max100_min10.json").values()))
    text = list(read_json(flickr / "txt_db/id2len.json").values())
    lens = regions + np.resize(text, len(regions))
    batches = list(TokenBucketSampler(lens.tolist(), 8192, 10240, seed=0))
    assert (lens + 2).sum() / (len(batches) * 10240) > 0.9


def test_the_order_follows_the_seed_and_epoch():
    seeded, unseeded = (TokenBucketSampler([5] * 99, 50, 70, seed=seed) for seed in (1, None))
    first = list(seeded)
    assert list(seeded) == first
    seeded.set_epoch(1)
    assert list(seeded) != first
    assert list(unseeded) != list(unseeded)


def test_several_ranks_need_a_rank_or_a_launcher():
    with pytest.raises(InputError, match="Pass rank"):
        TokenBucketSampler([5], 8, 64, world_size=2)


def test_a_budget_below_one_example_is_refused():
    with pytest.raises(InputError, match="Example 1 takes 52 tokens"):
        list(TokenBucketSampler([5, 50], 8, 40))
