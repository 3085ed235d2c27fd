"""The original code's outputs for nine heads, with the databases and weights behind them."""

import pytest
import torch
from safetensors.torch import load_file

from tests.support import read_json

# Each head's task, text database, image databases, and the keys that choose it.
HEADS = {
    "vqa": ("vqa", "vqa_val", "coco_val2014", {}),
    "ve": ("ve", "ve_dev", None, {}),
    "nlvr2_paired": ("nlvr2", "nlvr2_dev", "nlvr2_dev", {"model": "paired"}),
    "nlvr2_paired_attn": ("nlvr2", "nlvr2_dev", "nlvr2_dev", {"model": "paired-attn"}),
    "nlvr2_triplet": ("nlvr2", "nlvr2_dev", "nlvr2_dev", {"model": "triplet"}),
    "itm": ("retrieval", "itm_val", "itm_flickr30k", {}),
    "re_mlp1": ("referring", "refcoco_val", "re_coco_gt", {"mlp": 1}),
    "re_mlp2": ("referring", "refcoco_val", "re_coco_gt", {"mlp": 2}),
    "vcr": ("vcr", "vcr_val", "vcr_gt_val;vcr_val", {}),
}


class Original:
    def __init__(self, shared, scratch):
        self.folder, self.scratch = shared / "finetuning/reference", scratch
        self.formats = shared / "finetuning/data/formats"
        self.model_config, self.pretrained = (
            self.folder / "model.json",
            self.folder / "pretrained.pt",
        )
        self.metrics = read_json(self.folder / "metrics.json")
        self._flickr = shared / "data/uniter_flickr30k/img_db"

    def values(self, head):
        return load_file(self.folder / f"{head}.safetensors")

    def weights(self, head):
        weights = torch.load(self.pretrained) | load_file(self.folder / f"heads/{head}.safetensors")
        if head == "vcr":
            name = "uniter.embeddings.word_embeddings.weight"
            weights[name] = torch.cat([weights[name], weights.pop("extra_word_rows")])
        return {n: w for n, w in weights.items() if head == "itm" or "itm_output" not in n}

    def checkpoint(self, head):
        if not (file := self.scratch / f"{head}.pt").exists():
            torch.save(self.weights(head), file)
        return file

    def txt_db(self, head):
        return self.folder / f"txt/{HEADS[head][1]}.db"

    def img_db(self, head, name=None):
        if not (names := name or HEADS[head][2]):
            return str(self._flickr)
        return ";".join(f"{self.folder}/img/{each}/" for each in names.split(";"))

    def predicting(self, head, output_dir, checkpoint=None, img_db=None, txt_db=None):
        command = [
            *("predict", "--checkpoint", checkpoint or self.checkpoint(head), "--n_workers", 0),
            *("--txt_db", txt_db or self.txt_db(head), "--img_db", self.img_db(head, img_db)),
            *("--output_dir", output_dir, "--task", HEADS[head][0]),
        ]
        if not checkpoint or checkpoint.is_file():
            command += ["--model_config", self.model_config]
        return command + ["--answers", self.formats / "ans2label.json"] * (head == "vqa")

    def config(self, head, run, **keys):
        """With UNITER's spelling of the keys, and so without a task."""
        plural = "s" * (HEADS[head][0] in ("vqa", "retrieval", "vcr"))
        txt_db, img_db = str(self.txt_db(head)), self.img_db(head)
        return {
            f"train_txt_db{plural}": [txt_db] if plural else txt_db,
            f"train_img_db{plural}": [img_db] if plural else img_db,
            "val_txt_db": txt_db,
            "val_img_db": img_db,
            "checkpoint": str(self.pretrained),
            "model_config": str(self.model_config),
            "output_dir": str(run),
            "n_workers": 0,
            **HEADS[head][3],
            **keys,
        }


@pytest.fixture(scope="session")
def original(shared, tmp_path_factory):
    return Original(shared, tmp_path_factory.mktemp("original"))
