"""Cutting a dataset into batches under a token budget."""

import numpy as np

from uniter_data.errors import InputError

BUCKET_SIZE = 8192
SIZE_MULTIPLE = 8


def plan_epoch(
    sizes: np.ndarray,
    budget: int,
    seed: int,
    bucket_size: int = BUCKET_SIZE,
    size_multiple: int = SIZE_MULTIPLE,
    droplast: bool = False,
) -> list[np.ndarray]:
    """Shuffled batches of similar lengths that hold every index once. sizes: (N,) tokens."""
    if len(sizes) and sizes.max() > budget:
        raise InputError(
            f"Example {sizes.argmax()} takes {sizes.max()} tokens, more than the batch size of "
            f"{budget}. Batch sizes count tokens: raise it."
        )
    generator = np.random.default_rng(seed)
    order = generator.permutation(len(sizes))
    batches: list[np.ndarray] = []
    leftover = order[:0]
    for first in range(0, len(order), bucket_size):
        # A bucket's unfilled last batch joins the next bucket, so an epoch has only one.
        bucket = np.concatenate([leftover, order[first : first + bucket_size]])
        full, leftover = _fill(bucket, sizes, budget, size_multiple)
        batches += full
    if len(leftover) and not droplast:
        batches.append(leftover)
    return [batches[number] for number in generator.permutation(len(batches))]


def plan_batches(sizes: np.ndarray, size: int, seed: int, by_count: bool) -> list[np.ndarray]:
    """Shuffle into batches of `size` examples if `by_count`, else tokens. sizes: (N,) tokens."""
    if not by_count:
        return plan_epoch(sizes, size, seed)
    order = np.random.default_rng(seed).permutation(len(sizes))
    return np.split(order, range(size, len(sizes), size))


def plan_in_order(indices: np.ndarray, sizes: np.ndarray, budget: int) -> list[np.ndarray]:
    """Batches for evaluation, longest first. An example over the budget gets one to itself."""
    full, leftover = _fill(indices, sizes, budget, size_multiple=1)
    return [*full, leftover] if len(leftover) else full


def _fill(
    indices: np.ndarray, sizes: np.ndarray, budget: int, size_multiple: int
) -> tuple[list[np.ndarray], np.ndarray]:
    """Full batches, longest examples first, and what is left over."""
    indices = indices[np.argsort(-sizes[indices], kind="stable")]
    batches = []
    while len(indices):
        count = max(1, budget // max(1, int(sizes[indices[0]])))
        if count >= size_multiple:
            count -= count % size_multiple
        if count > len(indices):
            break
        batches.append(indices[:count])
        indices = indices[count:]
    return batches, indices
