"""Which tokens and regions to hide."""

from collections.abc import Sequence

import numpy as np
import torch

from uniter_data.batching.gather import concat_ranges, starts
from uniter_data.randomness import fresh_seed, uniform

MLM_PROB = 0.15
EVAL_COPIES = 7
IGNORED = -1
_CHOICE, _FALLBACK, _ACTION, _REPLACEMENT = range(4)


def choose_positions(
    lens: np.ndarray, keys: np.ndarray, probability: float, seed: int
) -> tuple[np.ndarray, np.ndarray]:
    """Choose each position with `probability`, and one at random in a run that got none.

    lens: (B,) run lengths. keys: (B,) a number for each run, which with `seed` fixes its draw.
    Returns two bool (Σlens,): all the chosen, and those among them that are such a fallback.
    """
    run = np.repeat(np.arange(len(lens)), lens)
    chosen = uniform(seed, _CHOICE, keys[run], concat_ranges(0, lens)) < probability
    bare = (np.bincount(run[chosen], minlength=len(lens)) == 0) & (lens > 0)
    offsets = (uniform(seed, _FALLBACK, keys[bare]) * lens[bare]).astype(np.int64)
    fallback = np.zeros_like(chosen)
    fallback[starts(lens)[bare] + offsets] = True
    return chosen | fallback, fallback


def mask_tokens(
    tokens: np.ndarray,
    lens: np.ndarray,
    keys: np.ndarray,
    vocab_range: Sequence[int],
    mask: int,
    probability: float,
    seed: int,
) -> tuple[np.ndarray, np.ndarray]:
    """BERT's 80/10/10 masking of captions laid end to end.

    tokens: (Σlens,). lens, keys: (B,). Returns the new tokens and the labels, both (Σlens,).
    """
    chosen, fallback = choose_positions(lens, keys, probability, seed)
    where = np.repeat(keys, lens)[chosen], concat_ranges(0, lens)[chosen]
    action = np.where(fallback[chosen], 0, uniform(seed, _ACTION, *where))
    low, high = vocab_range
    random_ids = low + (uniform(seed, _REPLACEMENT, *where) * (high - low)).astype(np.int64)
    masked = tokens.copy()
    masked[chosen] = np.where(
        action < 0.8, mask, np.where(action < 0.9, random_ids, tokens[chosen])
    )
    return masked, np.where(chosen, tokens, IGNORED)


def random_word(
    tokens: Sequence[int],
    vocab_range: Sequence[int],
    mask: int,
    *,
    probability: float = MLM_PROB,
    seed: int | None = None,
) -> tuple[list[int], list[int]]:
    """One caption's masked tokens and its labels, which are -1 where nothing was chosen."""
    masked, labels = mask_tokens(
        np.asarray(tokens, np.int64),
        np.array([len(tokens)]),
        np.array([0]),
        vocab_range,
        mask,
        probability,
        fresh_seed() if seed is None else seed,
    )
    return masked.tolist(), labels.tolist()


def eval_gather_inds(len_: int, num_samples: int = EVAL_COPIES) -> torch.Tensor:
    """(len_,): for each position, the copy that masks it."""
    return torch.from_numpy(np.arange(len_) % num_samples)


def eval_mask(len_: int, num_samples: int = EVAL_COPIES) -> torch.Tensor:
    """Bool (k, len_) with k = min(len_, num_samples), in which each column is true once."""
    return eval_gather_inds(len_, num_samples) == torch.arange(min(len_, num_samples))[:, None]
