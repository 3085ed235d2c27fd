"""Each task under the one trainer and the one loop."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import uniter_data as data
from tests.downstream.conftest import HEADS
from tests.support import (
    ROOT,
    final_weights,
    image_arrays,
    largest_difference,
    launch,
    logged,
    read_json,
    write_captions,
    write_images,
    write_json,
)
from uniter.config.files import load_config
from uniter.training.finetune import load_finetuning_config
from uniter.training.trainer import Trainer
from uniter_data.batching.plan import plan_batches
from uniter_data.storage.joined_images import JoinedImages
from uniter_data.storage.task_dbs import VcrTrueChoices
from uniter_model.downstream.ranking import group_cross_entropy, region_loss

pytestmark = pytest.mark.slow

VARIANTS = {
    "vqa": ("vqa", {"train_batch_size": 150, "lr_mul": 10}),
    "ve": ("ve", {"train_batch_size": 300}),
    "paired": ("nlvr2_paired", {"train_batch_size": 400, "use_img_type": False}),
    "paired-attn": ("nlvr2_paired_attn", {"train_batch_size": 400}),
    "triplet": ("nlvr2_triplet", {"train_batch_size": 300}),
    "random": ("itm", {"train_batch_size": 8, "negative_size": 2, "inf_minibatch_size": 4}),
    "hard": ("itm", {"train_batch_size": 2, "negative_size": 399, "hard_neg_size": 3}),
    "choice": ("itm", {"train_batch_size": 6, "negative_size": 2, "train_loss": "CLS"}),
    "cls": ("re_mlp1", {"train_batch_size": 5, "conf_th": -1, "num_bb": 100, "mask_dir": "x"}),
    "rank": ("re_mlp2", {"train_batch_size": 5, "train_loss": "rank", "decay": "linear"}),
    "vcr": ("vcr", {"train_batch_size": 700, "max_txt_len": 220, "checkpoint_from": "pretrain"}),
}


def command(original, variant, run, **more):
    head, keys = VARIANTS[variant]
    usual = {"num_train_steps": 6, "valid_steps": 6, "learning_rate": 1e-3, "fp16": True, "rank": 0}
    config = write_json(run.with_suffix(".json"), original.config(head, run, **usual | keys | more))
    return ["finetune", "--task", HEADS[head][0], "--config", config]


@pytest.mark.parametrize("variant", VARIANTS)
def test_an_interrupted_run_resumes_exactly(cli, original, variant, tmp_path, monkeypatch):
    cli(*command(original, variant, tmp_path / "whole"))
    step = Trainer.train_step
    with monkeypatch.context() as patched:
        patched.setattr(Trainer, "train_step", lambda t, u, b, stop: step(t, u, b, u.step == 3))
        assert "step_3" in cli(*command(original, variant, tmp_path / "broken"))
    assert "Resuming" in cli(*command(original, variant, tmp_path / "broken"))
    weights = final_weights(tmp_path / "whole")
    assert largest_difference(weights, final_weights(tmp_path / "broken")) == 0
    assert logged(tmp_path / "whole", "val") == logged(tmp_path / "broken", "val")
    name = "uniter.encoder.layer.0.output.dense.weight"
    assert (weights[name] - torch.load(original.pretrained)[name]).abs().max() > 1e-3
    assert weights.keys() >= original.weights(VARIANTS[variant][0]).keys()


@pytest.mark.parametrize("variant", VARIANTS)
def test_static_shapes_and_bf16(cli, original, variant, tmp_path):
    runs = {"plain": {}, "static": {"static_shapes": True}, "bf16": {"precision": "bf16"}}
    said = {
        n: cli(*command(original, variant, tmp_path / n, dropout=0, **k)) for n, k in runs.items()
    }
    plain, static, bf16 = (logged(tmp_path / name)[-1] for name in runs)
    for name in ("loss", "grad_norm"):
        assert static[name] == pytest.approx(plain[name], rel=1e-3)
    assert bf16["loss"] == pytest.approx(plain["loss"], rel=0.1)
    assert bf16["grad_norm"] == pytest.approx(plain["grad_norm"], rel=0.5)
    if variant != "hard":  # which chooses its rows on the device
        assert static["plain_batches"] == 0 and "encoder alone" not in said["static"]


@pytest.mark.long
def test_two_ranks_train_and_predict_as_one_does(cli, original, tmp_path):
    commands = {}
    for ranks in (1, 2):
        folder = tmp_path / str(ranks)
        folder.mkdir()
        trainings = (command(original, v, folder / v, batches_per_update=2) for v in VARIANTS)
        predictions = (
            [*original.predicting(h, folder / f"of_{h}"), "--batch_size=200"] for h in HEADS
        )
        commands[ranks] = [list(map(str, each)) for each in (*trainings, *predictions)]
    for each in commands[1]:
        cli(*each)
    launch(
        "torchrun",
        2,
        ROOT / "tests/downstream/each_rank.py",
        write_json(tmp_path / "2.json", commands[2]),
    )
    for variant in VARIANTS:
        assert largest_difference(*(final_weights(tmp_path / n / variant) for n in "12")) < 1e-4
    for head in HEADS:
        (one,), (two,) = (tmp_path.glob(f"{n}/of_{head}/predictions.*") for n in "12")
        if head == "itm":
            assert (np.load(one)["score_matrix"] == np.load(two)["score_matrix"]).all()
        else:
            assert one.read_bytes() == two.read_bytes()
        assert read_json(one.with_name("metrics.json")) == read_json(two.with_name("metrics.json"))


def test_vcrs_second_pretraining(cli, original, tmp_path):
    txt_db, folders = VcrTrueChoices(original.txt_db("vcr"), -1), []
    for source in map(data.DetectFeatLmdb, original.img_db("vcr").split(";")):
        arrays = {key: image_arrays(source.count(key), 2048, classes=5) for key in source}
        folders.append(write_images(tmp_path / source.img_dir.name, arrays, rule=source.rule))
    images = JoinedImages(list(map(data.DetectFeatLmdb, folders)), txt_db.image_index[0][0])
    (row,) = data.MlmDataset(txt_db, images, 1.0).rows(np.array([0]), 0)
    record = txt_db[txt_db.caption_ids[0]]
    true = record["input_ids_as"][record["qa_target"]], record["input_ids_rs"][record["qar_target"]]
    assert row.targets.tolist() == [*record["input_ids"], *true[0], *true[1]]
    lens = len(record["input_ids"]) + 2, len(true[0]) + 1, len(true[1]) + 1
    assert row.extras["token_types"].tolist() == np.repeat([0, 2, 3], lens).tolist()

    both = f"{folders[0]}/;{folders[1]}/"
    dataset = {
        "name": "vcr",
        "db": [str(txt_db.db_dir)],
        "img": [both],
        "tasks": ["mlm", "mrfr", "mrckl"],
    }
    values = {
        "train_datasets": [dataset | {"mix_ratio": [2, 1, 1]}],
        "val_datasets": [dataset],
        "checkpoint": str(original.pretrained),
        "model_config": str(original.model_config),
        "output_dir": str(tmp_path / "stage2"),
        **{"max_txt_len": 220, "num_train_steps": 12, "n_workers": 0, "conf_th": 0.2, "rank": 0},
    }
    cli("pretrain", "--config", write_json(tmp_path / "stage2.json", values))
    assert {line["task"] for line in logged(tmp_path / "stage2", "val")} == set(dataset["tasks"])
    cli("export", "--checkpoint", tmp_path / "stage2", "--output_dir", tmp_path / "out")
    assert read_json(tmp_path / "out/model.json")["vocab_size"] == 28996
    torch.save(stage2 := torch.load(tmp_path / "out/model.pt"), tmp_path / "bare.pt")
    keys = {
        "checkpoint_from": "vcr_pretrain",
        "learning_rate": 0,
        "train_img_dbs": [str(folders[1])],
    }
    cli(*command(original, "vcr", tmp_path / "run", checkpoint=str(tmp_path / "bare.pt"), **keys))
    for name, rows in (("word", 29077), ("token_type", 4)):
        key = f"uniter.embeddings.{name}_embeddings.weight"
        assert len(stage2[key]) == rows and torch.equal(
            final_weights(tmp_path / "run")[key], stage2[key]
        )


@pytest.mark.parametrize("size", ["base", "large"])
def test_the_shipped_recipes_load(original, size):
    recipes = {HEADS[head][0]: head for head in HEADS} | {"retrieval-hard": "itm"}
    for recipe, head in recipes.items():
        paths = {k: v for k, v in original.config(head, "run").items() if "_db" in k}
        config = load_finetuning_config(f"{recipe}-{size}", paths | {"test_txt_db": None})
        assert (config.task, config.model_config) == (HEADS[head][0], size)
        assert size in config.checkpoint and config.grad_norm == 2
    assert config.train_batch_size * config.batches_per_update == 8 * 16
    assert load_config(f"vcr-pretrain-{size}").train_datasets[0].mix_ratio == [2, 1, 1]


@pytest.fixture(scope="module")
def uneven(tmp_path_factory):
    folder, images = tmp_path_factory.mktemp("uneven"), [3, 0, 0, 1, 0, 2, 3, 0, 4]
    img_db = write_images(folder / "img", {f"{n}.npz": image_arrays(2) for n in images})
    txt_db = write_captions(folder / "txt", [([5 + n], f"{i}.npz") for n, i in enumerate(images)])
    return data.TxtTokLmdb(txt_db), data.DetectFeatLmdb(img_db)


@given(st.integers(0, 8), st.integers(1, 6), st.integers(0, 2**62))
def test_negatives_are_distinct_and_never_true(uneven, index, size, seed):
    dataset = data.ItmRankDataset(*uneven, size)
    ((true, *negatives),) = dataset.groups(index, seed)
    assert true == (index, dataset.image_of[index])
    assert len(set(negatives)) == len(negatives) == 2 * min(size, 4)
    for number, (caption, image) in enumerate(negatives):
        assert dataset.image_of[caption] != image
        assert caption == index if 2 * number < len(negatives) else image == true[1]


@given(st.integers(1, 50), st.integers(1, 60), st.integers(0, 2**62))
def test_batches_by_count_hold_each_example_once(examples, count, seed):
    *full, last = batches = plan_batches(np.ones(examples), count, seed, by_count=True)
    assert all(len(batch) == count for batch in full) and 0 < len(last) <= count
    assert sorted(np.concatenate(batches)) == list(range(examples))


@given(
    st.integers(1, 4), st.integers(0, 3), st.floats(0, 1, exclude_max=True), st.sampled_from([0, 1])
)
def test_the_ranking_loss_takes_one_real_wrong_region(count, target, draw, hard_ratio):
    scores, target = torch.tensor([[0.1, 0.2, 0.3, 0.4]], requires_grad=True), target % count
    padded = scores.masked_fill(torch.arange(4) >= count, -1e4)
    given = torch.tensor([target]), torch.tensor([count]), torch.tensor([[0.5, draw]], dtype=float)
    region_loss(padded, *given, "rank", 0.2, hard_ratio).sum().backward()
    signs = scores.grad[0].sign().tolist()
    assert signs == [0] * 4 if count == 1 else signs[target] == -1 and signs[:count].count(1) == 1


@given(st.lists(st.lists(st.floats(-300, 300), min_size=1, max_size=5), min_size=1, max_size=4))
def test_a_groups_cross_entropy_is_pytorchs(groups):
    sizes = torch.tensor([len(group) for group in groups])
    scores = torch.tensor([score for group in groups for score in group], requires_grad=True)
    found = group_cross_entropy(scores, (sizes.cumsum(0) - sizes).repeat_interleave(sizes))
    each = [-group.log_softmax(0)[0].expand(len(group)) for group in scores.split(sizes.tolist())]
    torch.testing.assert_close(found, expected := torch.cat(each))
    torch.testing.assert_close(*(torch.autograd.grad(x.sum(), scores) for x in (found, expected)))


@pytest.mark.parametrize("variant, negatives", [("random", 4), ("hard", 3)])
def test_retrievals_losses_where_all_scores_tie(cli, original, variant, negatives, tmp_path):
    weights = torch.load(original.pretrained)
    weights["itm_output.weight"].zero_()
    torch.save(weights, tied := tmp_path / "tied.pt")
    for loss, expected in (({}, 0.2), ({"train_loss": "cls"}, np.log(1 + negatives))):
        run, keys = tmp_path / str(len(loss)), {"num_train_steps": 1, "checkpoint": str(tied)}
        cli(*command(original, variant, run, **keys, **loss))
        kinds = 2 if variant == "hard" else 1
        assert logged(run)[0]["loss"] == pytest.approx(kinds * expected, rel=1e-5)
