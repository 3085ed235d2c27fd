import subprocess

import numpy as np
import pytest

from tests.support import (
    final_weights,
    largest_difference,
    logged,
    opened,
    read_json,
    write_captions,
)
from uniter.checkpoints.folder import checkpoints_of
from uniter.config.files import load_config
from uniter.demo.scenes import COLOURS
from uniter.training.data import RunData
from uniter_data import TxtTokLmdb


@pytest.fixture
def colours(tmp_path):
    (tmp_path / "colours.txt").write_text("\n".join(COLOURS))
    return str(tmp_path / "colours.txt")


def targets_of(task_dataset):
    vocabulary = task_dataset.dataset.txt_db.vocabulary
    rows = task_dataset.dataset.rows(np.arange(len(task_dataset.dataset)), 0)
    return [vocabulary.token(id_) for row in rows for id_ in row.targets.tolist()]


def test_options_outrank_keys_and_validation_keeps_uniters_masks(make_config, corpus, colours):
    own = {"mask_words": None, "mlm_prob": 0.6, "masking": "Span", "mrm_prob": 1}
    plain = {"db": str(corpus / "train_db"), "img": str(corpus / "img_db")}
    datasets = [
        plain | {"name": "a", "tasks": ["mlm", "blind_mlm"]},
        plain | {"name": "b", "tasks": ["mlm", "mrfr"], "options": own},
    ]
    data = RunData(load_config(make_config(train_datasets=datasets, mask_words=colours)))
    assert set(targets_of(data.train[0])) == set(targets_of(data.train[1])) == set(COLOURS)
    assert len(targets_of(data.train[2])) / (600 * 9) == pytest.approx(0.6, abs=0.02)
    assert data.train[3].dataset.rows(np.array([0]), 0)[0].region_mask.all()
    assert targets_of(data.val[0]) == targets_of(RunData(load_config(make_config("usual"))).val[0])


def test_a_database_of_ids_alone(make_config, bert_vocabulary, tmp_path):
    ids = bert_vocabulary.encoder(["unicyclist"])[0]
    db = write_captions(tmp_path / "ids", [(ids * 3, "a.npz")] * 20, bert_vocabulary)
    assert "raw" not in TxtTokLmdb(db)["0"] and len(ids) > 2
    datasets = [{"db": str(db), "tasks": "blind_mlm"}]
    data = RunData(
        load_config(make_config(train_datasets=datasets, val_datasets=[], masking="word"))
    )
    for row in data.train[0].dataset.rows(np.arange(20), 0):
        assert row.targets.tolist() in (ids, ids * 2, ids * 3)


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"masking": "phrase"}, "'token', 'word' or 'span'"),
        ({"mask_words": "absent.txt"}, "a file of words, or content"),
        ({"mask_words_share": 0.5}, "needs mask_words"),
        ({"mask_replace_prob": 1}, "add up to more than 1"),
        ({"options": {"mlm_prob": 2}}, "mlm_prob is 2"),
        ({"mask_words": __file__.replace("test_masking_keys", "each_rank")}, "No word of"),
    ],
)
def test_bad_keys_are_refused(keys, cause, refused, make_config, corpus, tmp_path):
    dataset = {"db": str(corpus / "train_db"), "tasks": "blind_mlm"}
    if "options" in keys:
        keys = {"train_datasets": [dataset | keys]}
    assert cause in refused("pretrain", "--config", make_config(**keys))
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_a_scheme_resumes_exactly_at_a_static_shape(
    cli, refused, make_config, signal_at, colours, tmp_path
):
    keys = {"masking": "span", "mask_words": colours, "mask_words_share": 0.6}
    keys |= {"static_shapes": True, "num_train_steps": 10}
    assert "holds 22.2% of the words" in cli("pretrain", "--config", make_config("whole", **keys))
    assert [line["plain_batches"] for line in logged(tmp_path / "whole")] == [0, 0]
    signal_at(5)
    cli("pretrain", "--config", config := make_config("cut", **keys))
    (other := tmp_path / "other.txt").write_text("red\nblue")
    assert "mask_words was a list of 10" in refused(
        "pretrain", "--config", config, "--mask_words", other
    )
    other.write_text(", ".join(reversed(COLOURS)).upper())
    cli("pretrain", "--config", config, "--mask_words", other, "--n_workers", 1)
    assert largest_difference(*(final_weights(tmp_path / run) for run in ("whole", "cut"))) == 0


@pytest.mark.slow
def test_check_shows_the_masks(cli, make_config, colours, browser, tmp_path):
    config = make_config(mask_words=colours, val_datasets=[])
    cli("check", "--config", config, "--report", tmp_path / "page.html")
    marks = opened(browser, tmp_path / "page.html", 390).locator(".masked mark").all()
    assert len(marks) >= 24 and {mark.get_attribute("title") for mark in marks} <= set(COLOURS)
    assert sum(mark.inner_text() == "[MASK]" for mark in marks) > len(marks) / 2


@pytest.mark.slow
def test_keep_every_keeps_weights_alone(cli, make_config, corpus, signal_at, tmp_path):
    config = make_config(keep_checkpoints=1, save_steps=4, num_train_steps=20, val_datasets=[])
    signal_at(8)
    cli("pretrain", "--config", config, "--keep_every", 6)
    cli("pretrain", "--config", config)  # which remembers the flag
    *kept, last = checkpoints_of(tmp_path / "run")
    assert [read_json(folder / "state.json")["step"] for folder in (*kept, last)] == [6, 12, 18, 20]
    assert [folder.name for folder in (*kept, last) if any(folder.glob("optim*"))] == ["step_20"]
    subprocess.run(["sha256sum", "--check", "--quiet", "SHA256SUMS"], cwd=kept[0], check=True)
    cli("fill-mask", "--checkpoint", kept[0], "the [MASK] star")
