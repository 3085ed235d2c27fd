import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from tests.support import assert_near
from uniter.checkpoints.restore import restore_model
from uniter_data import (
    DetectFeatLmdb,
    ItmDataset,
    MrcDataset,
    MrfrDataset,
    TxtTokLmdb,
    itm_collate,
    itm_ot_collate,
    mrc_collate,
    mrfr_collate,
    pack_rows,
)

INDICES = [0, 7, 23, 41]
KINDS = {
    "mrfr": (lambda *dbs: MrfrDataset(0.15, *dbs), mrfr_collate),
    "mrc": (lambda *dbs: MrcDataset(0.15, *dbs), mrc_collate),
    "mrckl": (lambda *dbs: MrcDataset(0.15, *dbs), mrc_collate),
    "itm": (ItmDataset, itm_ot_collate),
}


@pytest.fixture
def dbs(flickr):
    return TxtTokLmdb(flickr / "txt_db"), DetectFeatLmdb(flickr / "img_db")


def reference_batch(reference, task):
    case = load_file(reference / f"{task}.safetensors")
    return {name[6:]: value for name, value in case.items() if name.startswith("batch.")}


@pytest.mark.parametrize("task", ["mrfr", "mrc", "mrckl"])
def test_given_uniters_mask_the_collator_gives_uniters_batch(dbs, reference, task):
    (make, collate), expected = KINDS[task], reference_batch(reference, task)
    items = [make(*dbs)[index] for index in INDICES]
    items = [
        (*item[:-2], mask[: len(item[-2])], target[: len(item[-1])])
        for item, mask, target in zip(items, expected["img_masks"], expected["img_mask_tgt"])
    ]
    torch.testing.assert_close(collate(items), expected, rtol=0, atol=0)


def test_the_itm_batch_has_uniters_keys_shapes_and_types(dbs, reference):
    items = [ItmDataset(*dbs, neg_sample_p=0)[index] for index in INDICES]
    found, expected = (
        {name: (value.shape, value.dtype) for name, value in batch.items()}
        for batch in (itm_collate(items), reference_batch(reference, "itm"))
    )
    assert found == expected
    ot_inputs = itm_ot_collate(items)["ot_inputs"]
    text, regions = len(items[1][0]), len(items[1][1])
    assert ot_inputs["ot_scatter"][1].tolist() == [*range(text), *range(21, 21 + 58 - text)]
    assert ot_inputs["scatter_max"] == ot_inputs["ot_scatter"].max()
    assert ((~ot_inputs["txt_pad"][1]).sum(), (~ot_inputs["img_pad"][1]).sum()) == (text, regions)


@pytest.mark.parametrize("task", KINDS)
def test_padded_and_packed_batches_agree(dbs, reference, task):
    make, collate = KINDS[task]
    dataset = make(*dbs)
    model = restore_model(reference / "model_step_0.pt", str(reference / "model.json")).model
    padded = model(collate([dataset[index, 3] for index in INDICES]), task)
    assert_near(model(pack_rows(dataset.rows(np.array(INDICES), 3)), task), padded)


def test_regions_are_masked_at_the_rate_and_at_least_once(dbs):
    masks = [
        row.region_mask
        for seed in range(20)
        for row in MrfrDataset(0.15, *dbs).rows(np.arange(50), seed)
    ]
    assert np.concatenate(masks).mean() == pytest.approx(0.15, abs=0.01)
    assert {int(MrfrDataset(0, *dbs)[index][4].sum()) for index in range(50)} == {1}


def test_a_negative_never_has_its_own_image_and_lens_follow_the_draw(dbs):
    dataset, targets = ItmDataset(*dbs, neg_sample_p=0.3), []
    for _ in range(20):
        dataset.new_epoch()
        for index in range(50):
            _, features, _, attn_masks, target = dataset[index]
            own = dbs[1][dbs[0][str(index)]["img_fname"]][0]
            assert torch.equal(features, own) == bool(target)
            assert dataset.lens[index] == len(attn_masks) - 2
            targets.append(int(target))
    assert np.mean(targets) == pytest.approx(0.7, abs=0.06)
    assert targets[:50] != targets[50:100]
