import numpy as np
import torch

from tests.support import ROOT, launch, read_json
from uniter.checkpoints.restore import restore_model
from uniter.evaluation.retrieval import recalls
from uniter_data import DetectFeatLmdb, ItmDataset, TxtTokLmdb, itm_collate


def test_recall_counts_any_own_caption_and_no_ties():
    scores = np.array([[0.9, 0.1, 0.5, 0.2], [0.3, 0.8, 0.5, 0.7]])
    found = recalls(scores, np.array([0, 0, 1, 1]))
    assert found["image_retrieval"] == {"r1": 0.5, "r5": 1, "r10": 1}
    assert found["text_retrieval"] == {"r1": 0.5, "r5": 1, "r10": 1}


@torch.no_grad()
def test_one_and_two_ranks_agree_with_a_loop_over_pairs(cli, reference, flickr, tmp_path):
    model = restore_model(reference / "model_step_0.pt", str(reference / "model.json")).model
    dataset = ItmDataset(TxtTokLmdb(flickr / "txt_db"), DetectFeatLmdb(flickr / "img_db"), 0)
    scores = np.zeros((7, 35))
    for image, caption in np.ndindex(7, 35):
        ids, (_, features, boxes, _, target) = dataset[caption][0], dataset[5 * image]
        item = ids, features, boxes, torch.ones(len(ids) + len(features)), target
        scores[image, caption] = model(itm_collate([item]), "itm", False)[0].log_softmax(1)[0, 1]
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
        assert read_json(tmp_path / name / "metrics.json") == recalls(scores, np.arange(35) // 5)


def test_an_untrained_matching_head_is_refused(refused, trained, corpus, tmp_path):
    databases = ["--txt_db", corpus / "val_db", "--img_db", corpus / "img_db"]
    assert "task itm" in refused(
        "eval-retrieval", "--checkpoint", trained, *databases, "--output_dir", tmp_path
    )
