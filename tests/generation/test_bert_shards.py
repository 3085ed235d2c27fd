import tracemalloc

import numpy as np
import pytest
import torch
from transformers import BertConfig, BertForPreTraining

from tests.support import read_json
from uniter.checkpoints.locate import read_checkpoint
from uniter.config.files import load_config
from uniter.distributed.base import Engine
from uniter.tasks.base import trained_parameters
from uniter.tasks.totals import MetricTotals
from uniter.training.pretrain import build_trainer
from uniter_data import BertShardDataset, FixedBatches, InputError, pack_rows


def write_shards(folder, spans=((0, 2), (2, 10), (10, 11)), rows=3):
    folder.mkdir()
    for number, (start, end) in enumerate(spans):
        generator, shape = np.random.default_rng(start), (rows + number % 3, 12)
        real = np.arange(12) < generator.integers(4, 13, (shape[0], 1))
        is_masked = real & (generator.random(shape) < 0.3)
        arrays = {
            "input_ids": generator.integers(5, 99, shape) * real,
            "token_type_ids": (np.arange(12) > 2) * real,
            "attention_mask": real.astype(int),
            "masked_lm_labels": np.where(is_masked, generator.integers(5, 99, shape), -1),
            "next_sentence_label": generator.integers(2, size=shape[0]),
        }
        for name, array in arrays.items():
            np.save(folder / f"{name}_{start}_{end}.npy", array)
    return folder


def test_the_loss_is_that_of_bert_for_pretraining(make_config, corpus, tmp_path):
    torch.manual_seed(0)
    bert = BertForPreTraining(
        BertConfig(**read_json(corpus / "micro.json"), initializer_range=0.3)
    ).eval()
    bert.save_pretrained(tmp_path / "bert")
    dataset = {"db": str(write_shards(tmp_path / "shards")), "tasks": "bert"}
    config = load_config(make_config(train_datasets=[dataset]))
    trainer = build_trainer(config, Engine(), read_checkpoint(tmp_path / "bert"))
    (pair,) = trainer.data.train
    batch, padded = (
        pack_rows(pair.dataset.rows(np.arange(12), 0)),
        FixedBatches(pair.dataset, 12)[0],
    )
    labels = padded.pop("masked_lm_labels")
    expected = bert(**padded, labels=labels.masked_fill(labels == -1, -100)).loss
    found = MetricTotals(
        pair.task.loss(trainer.model.eval(), batch), pair.task.counts(batch)
    ).means()["loss"]
    assert found.item() == pytest.approx(expected.item(), abs=1e-4)
    assert not set(trainer.model.itm_output.parameters()) & set(
        trained_parameters(pair.task, trainer.model)
    )


def test_shards_are_ordered_by_number_and_rows_fitted(tmp_path):
    folder = write_shards(tmp_path / "shards")
    dataset, second = BertShardDataset(folder), np.load(folder / "input_ids_2_10.npy")
    assert len(dataset) == 12 and dataset[3]["input_ids"].tolist() == second[0].tolist()
    assert [len(batch["input_ids"]) for batch in FixedBatches(dataset, 5)] == [5, 5]
    assert BertShardDataset(folder, 4)[3]["input_ids"].tolist() == second[0, :4].tolist()
    assert BertShardDataset(folder, 14)[3]["masked_lm_labels"][12:].tolist() == [-1, -1]


def test_opening_shards_does_not_read_them(tmp_path):
    folder = write_shards(tmp_path / "shards", [(n, n + 1) for n in range(20)], rows=5000)
    tracemalloc.start()
    assert len(BertShardDataset(folder)[99_999]["input_ids"]) == 12
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < (folder / "input_ids_0_1.npy").stat().st_size


def test_gaps_missing_files_and_unequal_arrays(tmp_path):
    with pytest.raises(
        InputError, match=r"a gap between input_ids_0_2\.npy and input_ids_5_9\.npy"
    ):
        BertShardDataset(write_shards(tmp_path / "gap", [(0, 2), (5, 9)]))
    folder = write_shards(tmp_path / "shards")
    np.save(folder / "next_sentence_label_2_10.npy", np.zeros(2))
    with pytest.raises(InputError, match=r"next_sentence_label_2_10\.npy has the shape \(2,\)"):
        BertShardDataset(folder)
    (folder / "attention_mask_0_2.npy").unlink()
    with pytest.raises(InputError, match="lacks attention_mask_0_2"):
        BertShardDataset(folder)
