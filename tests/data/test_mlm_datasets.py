from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch.utils.data import DataLoader

from tests.support import PLAIN_VOCABULARY, assert_near, image_arrays, write_captions, write_images
from uniter_data import (
    BlindMlmDataset,
    BlindMlmEvalDataset,
    ConcatDatasetWithLens,
    DetectFeatLmdb,
    DetectFeatTxtTokDataset,
    MlmDataset,
    MlmEvalDataset,
    TokenBucketSampler,
    TxtTokLmdb,
    get_ids_and_lens,
    mlm_blind_collate,
    mlm_blind_eval_collate,
    mlm_collate,
    mlm_eval_collate,
    pack_rows,
)
from uniter_model import UniterConfig, UniterForPretraining

KINDS = [
    (MlmDataset, mlm_collate, 2),
    (BlindMlmDataset, mlm_blind_collate, 1),
    (MlmEvalDataset, mlm_eval_collate, 2),
    (BlindMlmEvalDataset, mlm_blind_eval_collate, 1),
]


@pytest.fixture
def dbs(flickr):
    return TxtTokLmdb(flickr / "txt_db"), DetectFeatLmdb(flickr / "img_db")


@pytest.fixture
def small_dbs(tmp_path):
    """A one-token caption and a longer one, with a pad id that is not 0."""
    captions = [([9], "a"), (range(10, 20), "b")]
    write_captions(tmp_path / "txt", captions, replace(PLAIN_VOCABULARY, pad=1))
    write_images(tmp_path / "img", {"a": image_arrays(5), "b": image_arrays(2)})
    return TxtTokLmdb(tmp_path / "txt"), DetectFeatLmdb(tmp_path / "img")


def test_the_evaluation_batch_is_uniters(dbs, reference):
    dataset = MlmEvalDataset(*dbs)
    batch = mlm_eval_collate([dataset[dataset.ids.index(id_)] for id_ in ("0", "7", "23", "41")])
    assert batch.pop("img_feat").shape == (28, 47, 2048)
    torch.testing.assert_close(
        batch, load_file(reference / "mlm_eval_batch.safetensors"), rtol=0, atol=0
    )


def test_the_training_batch_is_uniters_but_for_the_random_mask(dbs, reference):
    dataset, expected = MlmDataset(*dbs), load_file(reference / "mlm.safetensors")
    batch = mlm_collate([dataset[index] for index in (0, 7, 23, 41)])
    expected = {name[6:]: value for name, value in expected.items() if name.startswith("batch.")}
    for each in (batch, expected):
        labels = each.pop("txt_labels")
        each["input_ids"] = torch.where(labels == -1, each["input_ids"], labels)
    torch.testing.assert_close(batch, expected, rtol=0, atol=0)


@pytest.mark.parametrize(("kind", "collate", "db_count"), KINDS)
def test_a_one_token_caption_works(small_dbs, kind, collate, db_count):
    dataset = kind(*small_dbs[:db_count])
    (batch,) = DataLoader(dataset, 2, collate_fn=collate)
    assert batch["input_ids"][0, [0, 2, 3]].tolist() == [2, 3, 1]
    assert [label for label in batch["txt_labels"][0].tolist() if label != -1] == [9]
    assert collate([dataset[0]])["input_ids"].shape == (1, 3)


@pytest.mark.parametrize(("kind", "collate", "db_count"), KINDS)
def test_padded_and_packed_batches_give_the_same_losses(small_dbs, kind, collate, db_count):
    dataset = kind(*small_dbs[:db_count])
    model = UniterForPretraining(UniterConfig(99, 16, 2, 2, 16, initializer_range=0.5), 8).eval()
    padded = model(collate([dataset[0, 7], dataset[1, 7]]), "mlm")
    packed = model(pack_rows(dataset.rows(np.array([0, 1]), 7)), "mlm")
    assert_near(padded.sort().values, packed.sort().values)


def test_evaluation_copies_share_float16_features(dbs):
    batch = pack_rows(MlmEvalDataset(*dbs).rows(np.array([0]), 0))
    regions = dbs[1].name2nbb["flickr30k_001000092795.npz"]
    assert batch["region_features"].shape == (regions, 2048)
    assert batch["region_features"].dtype == torch.float16
    assert len(batch["token_source"]) == 7 * (21 + regions)


def test_a_seed_fixes_the_mask_and_a_plain_index_does_not(dbs):
    dataset = BlindMlmDataset(dbs[0])
    assert torch.equal(dataset[0, 5][0], dataset[0, 5][0])
    assert len({tuple(dataset[0][2].tolist()) for _ in range(10)}) > 1


def test_lens_ids_and_joined_datasets(dbs):
    lens, ids = get_ids_and_lens(dbs[0])
    dataset = MlmDataset(*dbs)
    assert (lens[:2], ids[:2]) == ([19, 11], ["0", "1"])
    assert dataset.lens == [len(dataset[n][3]) - 2 for n in range(50)]
    joined = ConcatDatasetWithLens([dataset, dataset])
    sampler = TokenBucketSampler(joined.lens, 8192, 600)
    batches = list(DataLoader(joined, batch_sampler=sampler, collate_fn=mlm_collate))
    assert sum(len(batch["input_ids"]) for batch in batches) == 100
    assert all(batch["attn_masks"].numel() <= 600 for batch in batches)


def test_a_users_subclass_works_as_in_uniter(dbs):
    class LastTwo(DetectFeatTxtTokDataset):
        def __init__(self, *dbs):
            super().__init__(*dbs)
            self.ids, self.lens = self.ids[-2:], self.lens[-2:]

        def __getitem__(self, index):
            record = super().__getitem__(index)
            return record["input_ids"], *self._get_img_feat(record["img_fname"])

    items = list(LastTwo(*dbs))
    ids, features, boxes, count = items[1]
    assert (len(items), ids) == (2, dbs[0]["49"]["input_ids"])
    assert (features.shape, boxes.shape) == ((count, 2048), (count, 7))
    assert torch.equal(boxes[:, 6], boxes[:, 4] * boxes[:, 5])


def test_a_batch_of_empty_captions_has_no_loss(tmp_path):
    dataset = BlindMlmDataset(TxtTokLmdb(write_captions(tmp_path / "txt", [([], "a")])))
    model = UniterForPretraining(UniterConfig(99, 16, 2, 2, 16), 8)
    loss = model(pack_rows(dataset.rows(np.array([0]), 0)), "mlm").sum()
    loss.backward()
    assert loss == 0 and not model.word_head.bias.grad.any()
