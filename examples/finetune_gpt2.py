"""Fine-tune distilgpt2 on text pairs and NLI prompts, in a plain loop.

Usage: python examples/finetune_gpt2.py PAIRS.csv NLI.tsv
"""

import sys
from collections.abc import Iterable
from itertools import cycle, islice

import torch
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer

from uniter_data import NliBlocks, NliDataset, Seq2SeqDataset, seq2seq_collate


def pair_inputs(batch: tuple) -> dict:
    """Source then target; the mask hides the padding between them."""
    input_ids, input_mask, target_ids, target_mask = batch
    mask = torch.cat([input_mask, target_mask], dim=1)
    labels = [torch.full_like(input_ids, -100), target_ids.masked_fill(target_mask == 0, -100)]
    labels[1][:, 0] = -100  # the begin token is given, not predicted
    return {
        "input_ids": torch.cat([input_ids, target_ids], dim=1),
        "attention_mask": mask,
        "position_ids": mask.cumsum(1) - 1,
        "labels": torch.cat(labels, dim=1),
    }


def block_inputs(batch: dict) -> dict:
    return {key: value for key, value in batch.items() if key != "example_ids"}


def finetune(pairs_file: str, nli_file: str, steps: int = 200) -> dict[str, list[float]]:
    tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").train()
    pairs = Seq2SeqDataset(pairs_file, tokenizer, begin_token=True)
    blocks = NliBlocks(NliDataset(nli_file, tokenizer), block_size=128)
    sources: dict[str, Iterable[dict]] = {
        "pairs": map(pair_inputs, DataLoader(pairs, 4, shuffle=True, collate_fn=seq2seq_collate)),
        "nli": map(block_inputs, DataLoader(blocks, 1, shuffle=True)),
    }
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
    losses: dict[str, list[float]] = {name: [] for name in sources}
    for batches in islice(zip(*map(cycle, sources.values())), steps):
        for name, inputs in zip(sources, batches):
            loss = model(**inputs).loss
            loss.backward()
            losses[name].append(loss.item())
        optimizer.step()
        optimizer.zero_grad()
        print({name: round(values[-1], 3) for name, values in losses.items()})
    return losses


if __name__ == "__main__":
    finetune(*sys.argv[1:3])
