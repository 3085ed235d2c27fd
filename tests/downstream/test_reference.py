"""UNITER's classes, and the tasks, against the original code's values."""

import csv

import numpy as np
import pytest
import torch

import uniter_data as data
import uniter_model as models
from tests.downstream.conftest import HEADS
from tests.support import assert_near, logged, read_json, write_json
from uniter.checkpoints.locate import read_checkpoint
from uniter.distributed.base import Engine
from uniter.training.finetune import load_finetuning_config
from uniter.training.pretrain import build_trainer
from uniter_data.datasets.downstream.retrieval import HardNegativeGroups

pytestmark = pytest.mark.slow

TYPES = "uniter.embeddings.token_type_embeddings.weight"
CLASSES = {
    "vqa": (models.UniterForVisualQuestionAnswering, {"num_answer": 3129}),
    "ve": (models.UniterForVisualEntailment, {}),
    "nlvr2_paired": (models.UniterForNlvr2Paired, {}),
    "nlvr2_paired_attn": (models.UniterForNlvr2PairedAttn, {}),
    "nlvr2_triplet": (models.UniterForNlvr2Triplet, {}),
    "itm": (models.UniterForImageTextRetrieval, {"margin": 0.2}),
    "re_mlp1": (models.UniterForReferringExpressionComprehension, {"mlp": 1}),
    "re_mlp2": (models.UniterForReferringExpressionComprehension, {"mlp": 2}),
    "vcr": (models.UniterForVisualCommonsenseReasoning, {}),
}


def model_of(original, head, kind=None, weights=None, **options):
    own_kind, own_options = CLASSES[head]
    weights = original.weights(head) if weights is None else weights
    arguments = {"img_dim": 2048, **own_options, **options}
    return (kind or own_kind).from_pretrained(original.model_config, weights, **arguments).eval()


def databases(original, head, img_db=None, kind=data.TxtTokLmdb):
    images = map(data.DetectFeatLmdb, original.img_db(head, img_db).split(";"))
    return kind(original.txt_db(head), -1), *images


def whole(dataset, collate):
    return collate([dataset[index] for index in range(len(dataset))])


def with_groups(dataset, groups):
    """The original's negatives in place of drawn ones."""
    keys = list(dataset.image_keys)
    numbered = [[(dataset.ids.index(id_), keys.index(key)) for id_, key in g] for g in groups]
    is_hard = isinstance(dataset, HardNegativeGroups)
    dataset.groups = lambda index, seed: numbered if is_hard else [numbered[index]]
    return dataset


def training_batch(original, head):
    match HEADS[head][0]:
        case "vqa":
            return whole(data.VqaDataset(3129, *databases(original, head)), data.vqa_collate)
        case "ve":
            return whole(data.VeDataset(*databases(original, head)), data.ve_collate)
        case "nlvr2" if "triplet" in head:
            dataset = data.Nlvr2TripletDataset(*databases(original, head))
            return whole(dataset, data.nlvr2_triplet_collate)
        case "nlvr2":
            dataset = data.Nlvr2PairedDataset(*databases(original, head))
            return whole(dataset, data.nlvr2_paired_collate)
        case "retrieval":
            groups = read_json(original.folder / "itm_pairs.json")["random"]
            dataset = with_groups(data.ItmRankDataset(*databases(original, head), 2), groups)
            return data.itm_rank_collate([dataset[index] for index in range(4)])
        case "referring":
            dataset = data.ReDataset(*databases(original, head, kind=data.ReTxtTokLmdb))
            return whole(dataset, data.re_collate)
    dataset = data.VcrDataset(*databases(original, head, kind=data.VcrTxtTokLmdb))
    return whole(dataset, data.vcr_collate)


def assert_gradients(model, values):
    found = {
        name.split(".", 2 * name.startswith("task_"))[-1]: p for name, p in model.named_parameters()
    }
    expected = {name[5:]: value for name, value in values.items() if name.startswith("grad.")}
    assert len(expected) == 2
    for name, gradient in expected.items():
        assert_near(found[name].grad / gradient.abs().max(), gradient / gradient.abs().max())


@pytest.mark.parametrize("head", HEADS)
def test_batches_scores_losses_and_gradients(original, head):
    values, batch = original.values(head), training_batch(original, head)
    for name in (name for name in values if name.startswith("batch.")):
        assert_near(torch.as_tensor(batch[name[6:]]), values[name])
    model = model_of(original, head)
    assert_near(model(batch, compute_loss=False), values["out.scores"])
    loss = model(batch).sum(1) if head in ("vqa", "ve") else model(batch)
    assert_near(loss, values["out.loss"])
    (loss.sum() if head.startswith("re_") else loss.mean()).backward()
    assert_gradients(model, values)
    if head.startswith("nlvr2"):
        untyped = model(batch | {"img_type_ids": None}, compute_loss=False)
        assert_near(untyped, values["out.scores_without_img_type"])
    if head.startswith("re_"):
        assert_near(
            model_of(original, head, loss="rank", hard_ratio=1)(batch), values["out.rank_loss"]
        )


def trainer_of(original, head, tmp_path, checkpoint, **keys):
    values = original.config(head, tmp_path / "run", checkpoint=str(checkpoint), dropout=0, **keys)
    config = load_finetuning_config(None, values | {"task": HEADS[head][0]})
    return build_trainer(config, Engine(), read_checkpoint(checkpoint))


@pytest.mark.parametrize("name", [*HEADS, "itm_hard"])
def test_the_trainers_loss_and_gradients(original, name, tmp_path):
    head, pairs = name.removesuffix("_hard"), read_json(original.folder / "itm_pairs.json")
    keys = {"negative_size": 8, "hard_neg_size": 3} if name == "itm_hard" else {}
    trainer = trainer_of(original, head, tmp_path, original.checkpoint(head), **keys)
    (pair,), values = trainer.data.train, original.values(name)
    indices = np.arange({"itm": 4, "itm_hard": 1}.get(name, len(pair.dataset)))
    if head == "itm":
        with_groups(
            pair.dataset, [pairs["from_text"], pairs["from_image"]] if keys else pairs["random"]
        )
    batch = data.pack_rows(pair.dataset.rows(indices, 0))
    total = pair.task.loss(trainer.model, batch)["loss"] / pair.task.counts(batch)["loss"]
    assert_near(total, values["out.total"])
    total.backward()
    assert_gradients(trainer.model, values)


def test_hard_negatives_in_uniters_classes(original):
    values, pairs = original.values("itm_hard"), read_json(original.folder / "itm_pairs.json")
    model = model_of(original, "itm", models.UniterForImageTextRetrievalHardNeg, hard_size=3)
    kinds = data.ItmRankDatasetHardNegFromText, data.ItmRankDatasetHardNegFromImage
    for kind, name in zip(kinds, ("from_text", "from_image")):
        dataset = with_groups(kind(*databases(original, "itm"), 8), [pairs[name]])
        batch = data.itm_rank_hn_collate([dataset[0]])
        assert_near(model(batch, name[5], compute_loss=False), values[f"{name}.scores"])
        assert_near(loss := model(batch, name[5]), values[f"{name}.loss"])
        loss.mean().backward()
    assert_gradients(model, values)


@pytest.mark.parametrize("head", ["nlvr2_paired", "vcr"])
def test_embeddings_grow_as_uniters_do(original, head, tmp_path):
    model = model_of(original, head, weights=torch.load(original.pretrained))
    for _ in range(2):
        model.init_type_embedding()
        if head == "vcr":
            model.init_word_embedding(81)
    for grown in (model, trainer_of(original, head, tmp_path, original.pretrained).model):
        assert_near(grown.state_dict()[TYPES], original.values(head)["init.token_type_embeddings"])
        assert grown.config.vocab_size == 28996 + 81 * (head == "vcr")


@torch.no_grad()
def test_evaluation_datasets(original):
    def scores(head, batch):
        return model_of(original, head)(batch, compute_loss=False)

    for head, dataset, collate in (
        ("vqa", lambda *dbs: data.VqaEvalDataset(3129, *dbs), data.vqa_eval_collate),
        ("ve", data.VeEvalDataset, data.ve_eval_collate),
        ("nlvr2_paired", data.Nlvr2PairedEvalDataset, data.nlvr2_paired_eval_collate),
        ("nlvr2_triplet", data.Nlvr2TripletEvalDataset, data.nlvr2_triplet_eval_collate),
    ):
        batch = whole(dataset(*databases(original, head)), collate)
        assert batch["qids"] == list(read_json(original.txt_db(head) / "id2len.json"))
        assert_near(scores(head, batch), original.values(head)["out.scores"])
    for split in ("val", "test"):
        dataset = data.VcrEvalDataset(split, *databases(original, "vcr", kind=data.VcrTxtTokLmdb))
        batch = whole(dataset, data.vcr_eval_collate)
        assert batch["qa_targets"].shape == batch["qar_targets"].shape == (8, 1)
        assert_near(scores("vcr", batch).view(8, -1), original.values("vcr")[f"out.scores_{split}"])
    detected = databases(original, "re_mlp1", "re_coco_det", data.ReTxtTokLmdb)
    batch = whole(data.ReEvalDataset(*detected, use_gt_feat=False), data.re_eval_collate)
    assert_near(scores("re_mlp1", batch), original.values("re_mlp1")["out.scores_det"])
    assert [len(boxes) for boxes in batch["obj_boxes"]] == batch["num_bbs"]

    zero_shot = model_of(original, "itm", weights=torch.load(original.pretrained))
    every = data.ItmEvalDataset(*databases(original, "itm"), 5)
    for name, model in (("matrix", model_of(original, "itm")), ("matrix_zero_shot", zero_shot)):
        model.init_output()
        matrix = original.values("itm")[f"out.{name}"]
        found = [model(batch, compute_loss=False) for batch in data.itm_eval_collate([every[3]])]
        assert_near(torch.cat(found)[:, 0], matrix[3])
    quick = data.ItmValDataset(*databases(original, "itm"), 12)
    own = quick.all_img_ids.index(quick.txt_db.txt2img["9"])
    found = zero_shot(data.itm_val_collate([quick[9]]), compute_loss=False)
    assert_near(found[:, 0], matrix[9].roll(-own)[:12])


def assert_metrics(found, expected):
    assert {name: found[name] for name in expected} == pytest.approx(expected, rel=1e-4, abs=1e-4)


def rows_of(file):
    with file.open(newline="") as text:
        return list(csv.reader(text))


@pytest.mark.parametrize("head", [head for head in HEADS if not head.startswith(("re_", "itm"))])
def test_metrics_and_submissions(cli, original, head, tmp_path):
    cli(*original.predicting(head, tmp_path))
    assert_metrics(read_json(tmp_path / "metrics.json"), original.metrics[head])
    (found,), (expected,) = (
        tmp_path.glob("predictions.*"),
        original.folder.glob(f"predictions/{head}.*"),
    )
    if head == "vcr":
        found, expected = np.array(rows_of(found)), np.array(rows_of(expected))
        assert (found[0] == expected[0]).all() and (found[:, 0] == expected[:, 0]).all()
        assert_near(found[1:, 1:].astype(float), expected[1:, 1:].astype(float))
    else:
        read = read_json if expected.suffix == ".json" else rows_of
        assert read(found) == read(expected)
    assert "most confident mistakes" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize("head", ["re_mlp1", "re_mlp2"])
@pytest.mark.parametrize("boxes", ["gt", "det"])
def test_referring_metrics_and_boxes(cli, original, head, boxes, tmp_path):
    cli(*original.predicting(head, tmp_path, img_db=f"re_coco_{boxes}"))
    expected = original.metrics[head][f"acc_{boxes}"]
    assert read_json(tmp_path / "metrics.json")["acc"] == pytest.approx(expected)
    lines = read_json(original.folder / f"predictions/{head}_{boxes}.json")
    assert_near(read_json(tmp_path / "predictions.json"), lines)


@pytest.mark.parametrize("suffix", ["", "_zero_shot"])
def test_the_retrieval_matrix_and_recalls(cli, original, suffix, tmp_path):
    checkpoint = original.pretrained if suffix else original.checkpoint("itm")
    cli(*original.predicting("itm", tmp_path, checkpoint), "--batch_size", 300)
    expected, stored = original.metrics[f"itm{suffix}"], np.load(tmp_path / "predictions.npz")
    assert_near(stored["score_matrix"], original.values("itm")[f"out.matrix{suffix}"].numpy())
    for ids, side_file in (("txt_ids", "id2len.json"), ("img_ids", "img2txts.json")):
        assert stored[ids].tolist() == list(read_json(original.txt_db("itm") / side_file))
    assert read_json(tmp_path / "scores.json") == pytest.approx(expected["full"])
    assert read_json(tmp_path / "metrics.json")["conditions"]["chance"]["img_r5"] == pytest.approx(
        5 / 14
    )
    for name, keys in (("full", {"full_val": True}), ("quick_12", {"inf_minibatch_size": 12})):
        found = validated(cli, original, "itm", tmp_path / name, checkpoint, **keys)
        assert_metrics(found, expected[name])


def validated(cli, original, head, run, checkpoint, **keys):
    keys |= {"checkpoint": str(checkpoint), "learning_rate": 0, "num_train_steps": 1}
    config = write_json(run.with_suffix(".json"), original.config(head, run, **keys))
    cli("finetune", "--task", HEADS[head][0], "--config", config)
    return logged(run, "val")[0]


@pytest.mark.parametrize("head", [head for head in HEADS if head != "itm"])
def test_validation_and_the_way_back_to_uniter(cli, original, head, tmp_path):
    found = validated(cli, original, head, tmp_path / "run", original.checkpoint(head))
    expected = original.metrics[head]
    assert_metrics(found, {"acc": expected["acc_gt"]} if "acc_gt" in expected else expected)
    for _ in range(2):
        cli(
            "export",
            "--checkpoint",
            tmp_path / "run",
            "--output_dir",
            tmp_path / "out",
            "--overwrite",
        )
    exported, weights = torch.load(tmp_path / "out/ckpt/model_step_0.pt"), original.weights(head)
    assert_near(exported, {name: weight.float() for name, weight in weights.items()}, 0)
    sizes = read_json(tmp_path / "out/log/model.json")
    assert (sizes["vocab_size"], sizes["type_vocab_size"]) == (28996, 2)
    assert HEADS[head][3].items() <= read_json(tmp_path / "out/log/hps.json").items()
    cli(*original.predicting(head, tmp_path / "again", tmp_path / "out"))
    assert read_json(tmp_path / "again/metrics.json")["acc"] == pytest.approx(found["acc"])


def test_an_exported_ranking_head_is_where_uniter_reads_it(cli, original, tmp_path):
    source = "--checkpoint", original.checkpoint("itm"), "--model_config", original.model_config
    cli("export", *source, "--output_dir", tmp_path / "out")
    exported, weights = torch.load(tmp_path / "out/model.pt"), original.weights("itm")
    for kind in ("weight", "bias"):
        assert torch.equal(exported[f"itm_output.{kind}"][1:], weights[f"rank_output.{kind}"])
