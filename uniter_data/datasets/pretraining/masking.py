"""Which tokens and regions to hide."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from uniter_data.batching.gather import concat_ranges, starts
from uniter_data.randomness import fresh_seed, uniform
from uniter_data.words import WordList, Words

MLM_PROB = 0.15
EVAL_COPIES = 7
IGNORED = -1
_CHOICE, _FALLBACK, _ACTION, _REPLACEMENT, _SPAN_START, _SPAN_PLACE = range(6)
_SPAN_END_PROB = 0.2  # SpanBERT's
_WEIGHT_STEPS = 2**20


@dataclass(frozen=True)
class MaskingScheme:
    """How tokens are chosen and hidden, at whatever rate. The defaults are UNITER's."""

    unit: str = "token"  # or "word" or "span", which need `words`
    words: Words | None = None
    listed: WordList | None = None  # which needs `words` too
    listed_share: float = 1.0  # of the masks, in captions that have a listed word
    mask_replace_prob: float = 0.8
    random_replace_prob: float = 0.1

    @property
    def digest(self) -> bytes:
        """Tells schemes apart. It is empty for UNITER's."""
        if self == UNITERS_SCHEME:
            return b""
        shares = self.listed_share, self.mask_replace_prob, self.random_replace_prob
        listed = self.listed.digest if self.listed else b""
        return f"{self.unit}{list(map(float, shares))}".encode() + listed


UNITERS_SCHEME = MaskingScheme()


def choose_positions(
    lens: np.ndarray, keys: np.ndarray, probability: float | np.ndarray, seed: int
) -> tuple[np.ndarray, np.ndarray]:
    """Choose each position with `probability`, and one at random in a run that got none.

    lens: (B,) run lengths. keys: (B,) a number for each run, which with `seed` fixes its draw.
    probability: a number, or (Σlens,).
    Returns two bool (Σlens,): all the chosen, and those among them that are such a fallback.
    """
    run = np.repeat(np.arange(len(lens)), lens)
    chosen = uniform(seed, _CHOICE, keys[run], concat_ranges(0, lens)) < probability
    bare = (np.bincount(run[chosen], minlength=len(lens)) == 0) & (lens > 0)
    draws, firsts = uniform(seed, _FALLBACK, keys[bare]), starts(lens)[bare]
    fallback = np.zeros_like(chosen)
    if isinstance(probability, np.ndarray):
        # In whole numbers, so that no rounding makes a run's draw depend on its neighbours.
        edges = np.append(0, np.ceil(probability * _WEIGHT_STEPS).astype(np.int64).cumsum())
        low, high = edges[firsts], edges[firsts + lens[bare]]
        drawn = low + (draws * (high - low)).astype(np.int64)
        fallback[edges.searchsorted(drawn, side="right") - 1] = True
    else:
        fallback[firsts + (draws * lens[bare]).astype(np.int64)] = True
    return chosen | fallback, fallback


def mask_tokens(
    tokens: np.ndarray,
    lens: np.ndarray,
    keys: np.ndarray,
    vocab_range: Sequence[int],
    mask: int,
    probability: float,
    seed: int,
    scheme: MaskingScheme = UNITERS_SCHEME,
) -> tuple[np.ndarray, np.ndarray]:
    """Mask captions that are laid end to end.

    tokens: (Σlens,). lens, keys: (B,). Returns the new tokens and the labels, both (Σlens,).
    """
    if scheme.words is None:
        is_chosen, fallback = choose_positions(lens, keys, probability, seed)
        chosen = leaders = np.flatnonzero(is_chosen)
    else:
        firsts, widths = _choose_units(tokens, lens, keys, probability, seed, scheme)
        chosen, leaders = concat_ranges(firsts, widths), np.repeat(firsts, widths)
    caption = lens.cumsum().searchsorted(chosen, side="right")
    key, first = keys[caption], starts(lens)[caption]
    # A word's pieces share one fate, or a piece that is kept would give the others away.
    action = uniform(seed, _ACTION, key, leaders - first)
    if scheme == UNITERS_SCHEME:
        action[fallback[chosen]] = 0  # UNITER always gives its fallback the mask token
    is_masked = action < scheme.mask_replace_prob
    is_replaced = action < scheme.mask_replace_prob + scheme.random_replace_prob
    (low, high), draws = vocab_range, uniform(seed, _REPLACEMENT, key, chosen - first)
    random_ids = low + (draws * (high - low)).astype(np.int64)
    masked, labels = tokens.copy(), np.full_like(tokens, IGNORED)
    labels[chosen] = tokens[chosen]
    masked[chosen] = np.where(is_masked, mask, np.where(is_replaced, random_ids, tokens[chosen]))
    return masked, labels


def _choose_units(
    tokens: np.ndarray,
    lens: np.ndarray,
    keys: np.ndarray,
    probability: float,
    seed: int,
    scheme: MaskingScheme,
) -> tuple[np.ndarray, np.ndarray]:
    """Choose words or tokens, but no special one. Returns each one's first token and its width."""
    assert scheme.words is not None
    firsts = scheme.words.firsts(tokens, lens)
    widths = np.append(firsts[1:], len(tokens)) - firsts
    is_listed = np.zeros(len(firsts), bool)
    if scheme.listed is not None:
        is_listed = scheme.listed.finds(tokens, lens, firsts)
    if scheme.unit == "token":
        is_listed = np.repeat(is_listed, widths)
        firsts, widths = np.arange(len(tokens)), np.ones_like(tokens)
    if (is_special := scheme.words.is_special(tokens[firsts])).any():
        firsts, widths, is_listed = (each[~is_special] for each in (firsts, widths, is_listed))
    counts = firsts.searchsorted(lens.cumsum()) - firsts.searchsorted(starts(lens))
    caption = np.repeat(np.arange(len(lens)), counts)

    rates: float | np.ndarray = probability
    if scheme.listed is not None:
        kinds = 2 * caption + is_listed
        sizes = np.bincount(kinds, widths, 2 * len(lens))
        rates = _rates(sizes[::2], sizes[1::2], probability, scheme.listed_share)[kinds]
    chosen, _ = choose_positions(counts, keys, rates, seed)
    if scheme.unit != "span":
        places = np.flatnonzero(chosen)
    elif scheme.listed is None:
        places = _in_spans(counts, caption[chosen], keys, seed)
    else:  # listed words and the others form spans apart, which keeps the share of each
        order = np.concatenate([np.flatnonzero(~is_listed), np.flatnonzero(is_listed)])
        runs = (caption + len(lens) * is_listed)[order]
        counts, keys = np.bincount(runs, minlength=2 * len(lens)), np.append(2 * keys, 2 * keys + 1)
        places = order[_in_spans(counts, runs[chosen[order]], keys, seed)]
    return firsts[places], widths[places]


def _rates(others: np.ndarray, listed: np.ndarray, probability: float, share: float) -> np.ndarray:
    """The rates (2B,) of each caption's other and listed tokens, from their counts, both (B,).

    A caption with too few listed tokens to hold their share gets fewer masks.
    """
    masks = max(probability, 1e-9) * (others + listed)  # a fallback needs some weight
    masks = np.where((listed > 0) & (share * masks > listed), listed / max(share, 1e-9), masks)
    on_others = np.minimum(np.where(listed > 0, 1 - share, 1) * masks, others)
    counts = np.stack([others, listed], 1)
    return (np.stack([on_others, masks - on_others], 1) / counts.clip(1)).ravel()


def _in_spans(words: np.ndarray, owner: np.ndarray, keys: np.ndarray, seed: int) -> np.ndarray:
    """Place N masks in spans, among runs of words that are laid end to end. Returns (N,).

    words, keys: (B,), each run's length and key. owner: (N,), each mask's run, ascending.
    """
    masks = np.bincount(owner, minlength=len(keys))
    number = concat_ranges(0, masks)
    begins = (number == 0) | (uniform(seed, _SPAN_START, keys[owner], number) < _SPAN_END_PROB)
    owner = owner[begins]
    # Each span goes into one of the gaps around the words that stay.
    draws = uniform(seed, _SPAN_PLACE, keys[owner], number[begins])
    gaps = starts(words)[owner] + (draws * (words - masks + 1)[owner]).astype(np.int64)
    return np.sort(gaps)[begins.cumsum() - 1] + number


def random_word(
    tokens: Sequence[int],
    vocab_range: Sequence[int],
    mask: int,
    *,
    probability: float = MLM_PROB,
    seed: int | None = None,
    scheme: MaskingScheme = UNITERS_SCHEME,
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
        scheme,
    )
    return masked.tolist(), labels.tolist()


def eval_gather_inds(len_: int, num_samples: int = EVAL_COPIES) -> torch.Tensor:
    """(len_,): for each position, the copy that masks it."""
    return torch.from_numpy(np.arange(len_) % num_samples)


def eval_mask(len_: int, num_samples: int = EVAL_COPIES) -> torch.Tensor:
    """Bool (k, len_) with k = min(len_, num_samples), in which each column is true once."""
    return eval_gather_inds(len_, num_samples) == torch.arange(min(len_, num_samples))[:, None]
