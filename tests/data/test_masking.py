import random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from uniter_data import eval_gather_inds, eval_mask, random_word
from uniter_data.datasets.pretraining.masking import mask_tokens

RANGE, MASK = (106, 28996), 103


def test_rates_are_15_then_80_10_10():
    lens, tokens = np.full(4000, 100), np.full(400_000, 50)
    masked, labels = mask_tokens(tokens, lens, np.arange(4000), RANGE, MASK, 0.15, seed=1)
    chosen = masked[labels != -1]
    replaced = chosen[(chosen != MASK) & (chosen != 50)]
    assert len(chosen) / len(tokens) == pytest.approx(0.15, abs=0.002)
    assert (chosen == MASK).mean() == pytest.approx(0.8, abs=0.006)
    assert (chosen == 50).mean() == pytest.approx(0.1, abs=0.005)
    assert RANGE[0] <= replaced.min() < 200 and 28900 < replaced.max() < RANGE[1]


def test_no_position_is_favoured_in_short_captions():
    random.seed(0)
    hits = np.array([random_word([7] * 5, RANGE, MASK)[1] for _ in range(4000)]) != -1
    np.testing.assert_allclose(hits.mean(0), 0.15 + 0.85**5 / 5, atol=0.025)


@given(st.lists(st.integers(106, 999), min_size=1, max_size=40), st.integers(0, 2**62))
def test_labels_restore_the_caption(tokens, seed):
    given_tokens = list(tokens)
    masked, labels = random_word(given_tokens, RANGE, MASK, seed=seed)
    assert given_tokens == tokens
    assert any(label != -1 for label in labels)
    assert [m if label == -1 else label for m, label in zip(masked, labels)] == tokens


@given(st.lists(st.integers(0, 12), min_size=1, max_size=8), st.integers(0, 2**62))
def test_a_captions_mask_does_not_depend_on_its_batch(lens, seed):
    def masked(lens, keys):
        tokens = np.full(sum(lens), 200)
        return mask_tokens(tokens, np.array(lens), np.array(keys), RANGE, MASK, 0.3, seed)[0]

    alone = [masked([length], [key]) for key, length in enumerate(lens)]
    np.testing.assert_array_equal(masked(lens, range(len(lens))), np.concatenate(alone))


@given(st.integers(1, 70), st.integers(1, 9))
def test_the_circular_mask_hides_each_token_once(length, copies):
    mask, rows = eval_mask(length, copies), eval_gather_inds(length, copies)
    k = min(length, copies)
    assert [row.nonzero()[:, 0].tolist() for row in mask] == [
        list(range(first, length, k)) for first in range(k)
    ]
    assert mask[rows, range(length)].all()
