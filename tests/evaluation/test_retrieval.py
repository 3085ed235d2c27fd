import numpy as np
import pytest
import torch

from tests.support import ROOT, launch, read_json
from uniter.checkpoints.restore import restore_model
from uniter_data import DetectFeatLmdb, ItmDataset, TxtTokLmdb, itm_collate

pytestmark = pytest.mark.slow


def recalls(scores, image_of):
    """Of `scores` (images, captions), by sorting each row and each column."""
    images = np.argsort(-scores, 0) == image_of
    captions = image_of[np.argsort(-scores, 1)] == np.arange(len(scores))[:, None]
    return {
        name: {f"r{k}": pytest.approx(hits[:k].any(0).mean()) for k in (1, 5, 10)}
        for name, hits in (("image_retrieval", images), ("text_retrieval", captions.T))
    }


@torch.no_grad()
def test_one_and_two_ranks_agree_with_a_loop_over_pairs(cli, reference, flickr, tmp_path):
    model = restore_model(reference / "model_step_0.pt", str(reference / "model.json")).model
    dataset = ItmDataset(TxtTokLmdb(flickr / "txt_db"), DetectFeatLmdb(flickr / "img_db"), 0)
    scores = np.zeros((7, 35))
    for image, caption in np.ndindex(7, 35):
        ids, (_, features, boxes, _, target) = dataset[caption][0], dataset[5 * image]
        item = ids, features, boxes, torch.ones(len(ids) + len(features)), target
        scores[image, caption] = model(itm_collate([item]), "itm", False)[0][0, 1]
    args = [
        "--checkpoint",
        reference / "model_step_0.pt",
        "--model_config",
        reference / "model.json",
    ]
    args += ["--txt_db", flickr / "txt_db", "--img_db", flickr / "img_db", "--max_images", 7]
    assert "7 of 10 images" in cli("eval-retrieval", *args, "--output_dir", tmp_path / "one")
    launch(
        "torchrun", 2, ROOT / "scripts/eval_retrieval.py", *args, "--output_dir", tmp_path / "two"
    )
    for name in ("one", "two"):
        found = read_json(tmp_path / name / "metrics.json")
        assert found == found | recalls(scores, np.arange(35) // 5)


def test_an_untrained_matching_head_is_refused(refused, trained, corpus, tmp_path):
    databases = ["--txt_db", corpus / "val_db", "--img_db", corpus / "img_db"]
    assert "task itm" in refused(
        "eval-retrieval", "--checkpoint", trained, *databases, "--output_dir", tmp_path
    )
