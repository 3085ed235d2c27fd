"""SigLIP as it is downloaded, on the questions, foils and search that our recipe is given."""

from collections.abc import Sequence
from statistics import fmean

import torch
import torch.nn.functional as F
from toolz import partition_all
from torch import Tensor
from transformers import AutoTokenizer, SiglipTextModel

from benchmarks.transfer.data import DEV, GALLERY, IMAGES, SIGLIP, colours, json_lines
from uniter_data import DetectFeatLmdb, TxtTokLmdb

SIGLIPS_PROMPTS = ("a {label} {object}.", "a photo of a {label} {object}.")
_SIGLIPS_TOKENS = 64  # it was trained on texts that were padded to this length


class Siglip:
    """The download as it is. An image's vector is its first region, which its own head pooled."""

    def __init__(self) -> None:
        self._img_db = DetectFeatLmdb(IMAGES)
        self._tokenizer = AutoTokenizer.from_pretrained(SIGLIP)
        self._model = SiglipTextModel.from_pretrained(SIGLIP).eval()

    @torch.no_grad()
    def cosines(self, texts: Sequence[str], images: Sequence[str]) -> Tensor:
        """(texts, images)"""
        shape = {"padding": "max_length", "max_length": _SIGLIPS_TOKENS, "truncation": True}
        batches = (
            self._tokenizer(list(batch), return_tensors="pt", **shape).input_ids
            for batch in partition_all(32, texts)
        )
        of_texts = torch.cat([self._model(ids).pooler_output for ids in batches])
        of_images = torch.stack([self._img_db[name][0][0] for name in images])
        return F.normalize(of_texts) @ F.normalize(of_images.float()).T


def siglip() -> None:
    model, labels, questions = Siglip(), colours(), TxtTokLmdb(DEV.questions, -1)
    rows = [questions[id_] for id_ in questions.caption_ids]
    nouns = sorted({row["object"] for row in rows})
    for prompt in SIGLIPS_PROMPTS:
        texts = [prompt.format(label=label, object=noun) for noun in nouns for label in labels]
        cosines = model.cosines(texts, [row["img_fname"] for row in rows])
        chosen = cosines.unflatten(0, (len(nouns), -1)).argmax(1)  # (nouns, rows)
        right = (
            labels[chosen[nouns.index(row["object"]), number]] == row["label"]
            for number, row in enumerate(rows)
        )
        print(f"SigLIP, colours, as {prompt!r}: {fmean(right):.1%}", flush=True)

    pairs = json_lines(DEV.foils)
    true, false = (
        model.cosines([pair[key] for pair in pairs], [pair["image"] for pair in pairs]).diagonal()
        for key in ("caption", "foil")
    )
    print(f"SigLIP, foils: {(true > false).float().mean():.1%}", flush=True)

    captions = TxtTokLmdb(DEV.captions, -1)
    gallery = list(captions.img2txts)[:GALLERY]
    own = [(n, captions[id_]["raw"]) for n, x in enumerate(gallery) for id_ in captions.img2txts[x]]
    found = model.cosines([text for _, text in own], gallery).argmax(1).tolist()
    print(f"SigLIP, retrieval: {fmean(n == each for (n, _), each in zip(own, found)):.1%}")
