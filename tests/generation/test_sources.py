import json

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader
from transformers import AutoTokenizer

from tests.support import image_arrays, write_images, write_json
from uniter_data import (
    CaptionDataset,
    DetectFeatLmdb,
    FixedSizeCollator,
    InputError,
    NliBlocks,
    NliDataset,
    RegionCaptionDataset,
    Seq2SeqDataset,
    TxtTokLmdb,
    caption_collate,
    nli_collate,
    nli_label,
    pad_collate,
    region_caption_collate,
    seq2seq_collate,
)

END = 50256


@pytest.fixture(scope="module")
def gpt2():
    return AutoTokenizer.from_pretrained("distilbert/distilgpt2")


@pytest.fixture
def file(tmp_path):
    def write(text):
        (tmp_path / "in.txt").write_text(text)
        return tmp_path / "in.txt"

    return write


def test_pairs_take_masks_from_lengths_and_keep_their_last_token(gpt2, file):
    path = file("Pairs\r\nx;Y\r\na b c;c b\r\n\r\nd;e f g\r\n")
    for begin in (None, True):
        (batch,) = DataLoader(
            Seq2SeqDataset(path, gpt2, begin_token=begin), 2, collate_fn=seq2seq_collate
        )
        input_ids, input_mask, target_ids, target_mask = (part.tolist() for part in batch)
        start = [END] * bool(begin)
        assert input_ids[1] == [*gpt2.encode("d"), END, END, END] and input_mask[1] == [1, 1, 0, 0]
        assert target_ids[1] == [*start, *gpt2.encode("e f g"), END]
        assert target_mask[0] == [1] * (len(start) + 3) + [0]


def test_nli_prompts_and_labels(gpt2, file, shared):
    rows = [
        {"premise": "P.", "hypothesis": "H.", "label": label} for label in (2, -1, "Neutral", "-")
    ]
    path = file("\n".join(map(json.dumps, rows)))
    training, validation = NliDataset(path, gpt2), NliDataset(path, gpt2, training=False)
    assert (
        gpt2.decode(training[0][0])
        == "mnli hypothesis: H. premise: P. target: contradiction<|endoftext|>"
    )
    assert gpt2.decode(validation[0][0]) == "mnli hypothesis: H. premise: P. target:"
    assert nli_collate(list(validation))["label"].tolist() == [2, 1] and training.unlabelled == 2
    assert list(map(nli_label, [" entailment", "neutral", "contradiction", "neutral x", ""])) == [
        0,
        1,
        2,
        -1,
        -1,
    ]
    formats = shared / "data/formats"
    assert [len(NliDataset(formats / name, gpt2)) for name in ("snli_train.tsv", "mnli.jsonl")] == [
        1666,
        5,
    ]


def test_blocks_hold_every_prompt_whole(gpt2, shared):
    dataset = NliDataset(shared / "data/formats/snli_dev.tsv", gpt2)
    (batch,) = DataLoader(NliBlocks(dataset, 128), 1000)
    assert batch["input_ids"].size(1) == 128
    for index, (ids, label) in enumerate(dataset):
        own = batch["example_ids"] == index
        assert torch.equal(batch["input_ids"][own], ids)
        answer = batch["labels"][own]
        assert nli_label(gpt2.decode(answer[answer != -100][:-1])) == label


def test_region_targets(shared, bert_vocabulary, tmp_path):
    images = DetectFeatLmdb(
        write_images(tmp_path / "img", {f"vg_{n:012}.npz": image_arrays(4) for n in range(1, 6)})
    )
    dataset = RegionCaptionDataset(
        shared / "data/formats/vg_region_descriptions.json", images, bert_vocabulary
    )
    assert len(dataset) == 1278
    np.testing.assert_allclose(
        dataset[0][2][-1, :4], [421 / 800, 57 / 600, 503 / 800, 196 / 600], atol=1e-3
    )

    box = {"x": 0, "y": 0, "width": 5, "height": 5}
    regions = [box | {"phrase": "first " + "dog " * 60}, box | {"phrase": "cat"}]
    path = write_json(tmp_path / "r.json", [{"id": 1, "width": 9, "height": 9, "regions": regions}])
    batch = region_caption_collate(
        list(RegionCaptionDataset(path, images, bert_vocabulary, "[unused1]"))
    )
    assert batch["text_lengths"].tolist() == [40, 3]
    assert list(map(bert_vocabulary.token, batch["text_tokens"][0, [0, 1, 39]].tolist())) == [
        "[unused1]",
        "first",
        "[SEP]",
    ]
    assert batch["need_predict"][1].tolist() == [0, 1, 1] + [0] * 37

    regions[1]["x"] = 7
    write_json(path, [{"id": 1, "width": 9, "height": 9, "regions": regions}])
    with pytest.raises(InputError, match=r"r\.json, image 1, region 2: its box .* is outside"):
        RegionCaptionDataset(path, images, bert_vocabulary)


def test_captions_collate(flickr):
    dataset = CaptionDataset(TxtTokLmdb(flickr / "txt_db"), DetectFeatLmdb(flickr / "img_db"))
    batch = next(iter(DataLoader(dataset, 2, collate_fn=caption_collate)))
    assert batch["need_predict"].sum(1).tolist() == [20, 12] and batch["img_feat"].size(2) == 2048


@pytest.mark.parametrize(
    ("task", "text", "expected"),
    [
        ("seq2seq", "X,z\na,b\n", "has no target column"),
        ("seq2seq", "X,y\na,b\nc,\n", "line 3: its target is empty"),
        (
            "nli",
            "sentence1\tsentence2\tgold_label\na\tb\tmaybe\n",
            "line 2: the label 'maybe' is unknown",
        ),
    ],
)
def test_bad_rows_stop_a_run(refused, make_config, corpus, file, task, text, expected):
    datasets = [{"db": str(file(text)), "tasks": task}]
    message = refused("pretrain", "--config", make_config(train_datasets=datasets))
    assert "in.txt" in message and expected in message


def test_tensors_of_any_rank_are_padded():
    items = [{"a": torch.ones(1, 2, 1), "n": 1}, {"a": torch.ones(2, 1, 1), "n": 2}]
    batch = pad_collate(items, {"a": -1})
    assert batch["a"][..., 0].tolist() == [[[1, 1], [-1, -1]], [[1, -1], [1, -1]]]
    assert batch["n"].tolist() == [1, 2]


def test_fillers_count_in_no_loss():
    items = [{"logits": torch.tensor([1.0, n]), "labels": torch.tensor(1)} for n in range(3)]
    short, filled = pad_collate(items), FixedSizeCollator(5, {"logits": 9})(items)
    losses = [
        torch.nn.functional.cross_entropy(b["logits"], b["labels"], ignore_index=-1)
        for b in (short, filled)
    ]
    assert losses[0] == losses[1]
    assert filled["is_real"].tolist() == [True] * 3 + [False] * 2 and filled["logits"][4, 0] == 9
