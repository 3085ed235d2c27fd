"""`--append`, the one write in place."""

import json
import multiprocessing
import os
import pickle
import shutil
import signal
import sys
from itertools import count

import lmdb
import numpy as np
import pytest

from tests.prepare.support import (
    SMALL,
    captions_table,
    features_of,
    jpeg,
    records_of,
    write,
    write_features,
)
from tests.support import final_weights, largest_difference, read_json, writable_copy
from uniter.cli.main import main
from uniter_data import BlindMlmDataset, DetectFeatLmdb, MlmDataset, TxtTokLmdb, pack_rows

pytestmark = pytest.mark.slow

PAIRS = [(f"photos/{n // 2}.jpg", f"Kite number {n % 7}") for n in range(40)]


def images_of(folder):
    """As we read it, and as UNITER does."""
    db = DetectFeatLmdb(folder)
    with lmdb.open(str(db.store.folder), readonly=True, lock=False) as env, env.begin() as txn:
        listed = json.loads(txn.get(b"__keys__"))
    assert sorted(listed) == sorted(db) and set(listed) <= set(
        read_json(folder / db.rule.count_file)
    )
    return {key: db.get_dump(key)["features"].tolist() for key in listed}


def text_of(folder):
    db = TxtTokLmdb(folder, -1)
    return list(records_of(folder).items()), db.txt2img, db.img2txts


def test_appending_captions_gives_the_database_of_all_at_once(cli, tmp_path):
    whole = captions_table(tmp_path / "whole.csv", [*PAIRS, PAIRS[0]])
    flags = ["--tokenizer", "bert-base-uncased", "--keep_columns", "image"]
    cli("prepare-text", whole, *flags, "--output_dir", tmp_path / "at_once")
    output = ["--output_dir", tmp_path / "db"]
    cli("prepare-text", captions_table(tmp_path / "a.csv", PAIRS[:15]), *flags, *output)
    cli("prepare-text", captions_table(tmp_path / "b.csv", PAIRS[15:30]), *output, "--append")
    assert "Added 11 captions" in cli("prepare-text", whole, *output, "--append")
    stored = (tmp_path / "db/data.mdb").read_bytes()
    assert "in the database already: 41" in cli("prepare-text", whole, *flags, *output, "--append")
    assert (tmp_path / "db/data.mdb").read_bytes() == stored
    assert text_of(tmp_path / "db") == text_of(tmp_path / "at_once")
    for name in ("id2len.json", "txt2img.json", "img2txts.json", "meta.json"):
        assert (tmp_path / "db" / name).read_text() == (tmp_path / "at_once" / name).read_text()
    assert "warning" not in cli("check", "--txt_db", tmp_path / "db")
    cli("prepare-text", whole, *output, "--overwrite")


def test_appending_captions_refuses_other_settings_and_other_files(cli, refused, tmp_path):
    command = [
        "prepare-text",
        captions_table(tmp_path / "a.csv", PAIRS),
        "--output_dir",
        tmp_path / "db",
    ]
    assert "leave out --append" in refused(*command, "--append")
    cli(*command)
    before = text_of(tmp_path / "db")
    for flags in (
        ["--tokenizer", "bert-base-uncased"],
        ["--keep_columns", "image"],
        ["--val_fraction", 0.5],
        ["--overwrite"],
    ):
        assert flags[0] in refused(*command, "--append", *flags)
    captions_table(tmp_path / "a.csv", [("new.jpg", "Goats"), ("others/3.jpg", "Goats")])
    assert "both have the key '3.npz'" in refused(*command, "--append")
    assert text_of(tmp_path / "db") == before


@pytest.mark.parametrize("records_settings", [True, False])
def test_held_out_images_stay_held_out(cli, refused, tmp_path, records_settings):
    table, db, val = (
        captions_table(tmp_path / "a.csv", PAIRS[::2]),
        tmp_path / "db",
        tmp_path / "db_val",
    )
    cli("prepare-text", table, "--output_dir", db, "--val_fraction", 0.3)
    held = set(TxtTokLmdb(val).img2txts)
    if not records_settings:
        meta = read_json(db / "meta.json")
        write(db / "meta.json", json.dumps({k: v for k, v in meta.items() if k != "prepared_with"}))
    captions_table(table, [*PAIRS, *((f"new{n}.jpg", "Goats") for n in range(200))])
    cli("prepare-text", table, "--output_dir", db, "--append")
    trained, now_held = (TxtTokLmdb(folder).img2txts for folder in (db, val))
    assert held <= now_held.keys() and now_held.keys().isdisjoint(trained)
    assert len(TxtTokLmdb(db)) + len(TxtTokLmdb(val)) == 240
    assert (40 < len(now_held) - len(held) < 80) == records_settings
    assert "Append to that" in refused("prepare-text", table, "--output_dir", val, "--append")


def test_appending_to_uniters_own_databases(cli, flickr, tmp_path):
    txt_db, img_db = (
        writable_copy(flickr / name, tmp_path / name) for name in ("txt_db", "img_db")
    )
    arrays = DetectFeatLmdb(img_db).get_dump("flickr30k_001000092795.npz")
    (tmp_path / "new").mkdir()
    np.savez(tmp_path / "new/kite.npz", **arrays)
    cli("prepare-images", tmp_path / "new", "--output_dir", img_db, "--append")
    known = TxtTokLmdb(txt_db)["0"]["raw"]
    table = captions_table(tmp_path / "a.csv", [("1000092795.jpg", known), ("kite.jpg", "A kite")])
    cli("prepare-text", table, "--img_db", img_db, "--output_dir", txt_db, "--append")
    assert list(records_of(txt_db).items())[:-1] == list(records_of(flickr / "txt_db").items())
    assert records_of(txt_db)["50"]["img_fname"] == "kite.npz"
    assert read_json(txt_db / "meta.json") == read_json(flickr / "txt_db/meta.json")
    cli("check", "--txt_db", txt_db, "--img_db", img_db)


def test_appending_photographs_uses_the_recorded_extractor(cli, refused, tmp_path):
    photos, output = tmp_path / "photos", ["--output_dir", tmp_path / "db"]
    for number in range(3):
        write(photos / f"a/{number}.jpg", jpeg(number))
    cli("prepare-images", photos, *SMALL, *output)
    write(photos / "a/3.jpg", jpeg(3))
    assert "1 used + 3 left out (in the database already: 3)" in cli(
        "prepare-images", photos, *output, "--append"
    )
    cli("prepare-images", photos, *SMALL, "--output_dir", tmp_path / "at_once")
    found, expected = images_of(tmp_path / "db"), images_of(tmp_path / "at_once")
    assert list(found) == list(expected)
    np.testing.assert_allclose(list(found.values()), list(expected.values()), atol=0.02)
    write(photos / "b/3.jpg", jpeg(4))
    assert "Added 1 images" in cli("prepare-images", photos, *SMALL, *output, "--append")

    write(photos / "a/new.jpg", jpeg(5)), write(photos / "a/0.jpg", jpeg(6))
    before = images_of(tmp_path / "db")
    assert "another image under the key '0.npz'" in refused(
        "prepare-images", photos, *output, "--append"
    )
    for flags in (["--grid", 3], ["--max_bb", 3], ["--compressed_db"]):
        assert flags[0] in refused("prepare-images", photos, *output, "--append", *flags)
    features = write_features(tmp_path / "features", ["x"])
    assert "another extractor" in refused("prepare-images", features, *output, "--append")
    assert images_of(tmp_path / "db") == before


def test_readers_keep_their_rows_through_many_appends(cli, refused, tmp_path):
    """Records this small lie in the tree's own pages, which LMDB would free and use again."""

    def grow(size, *flags):
        features = write_features(tmp_path / "features", range(size))
        table = captions_table(tmp_path / "a.csv", [(n, f"Kite {n}") for n in range(size)])
        cli("prepare-images", features, "--output_dir", tmp_path / "img", *flags)
        cli("prepare-text", table, "--output_dir", tmp_path / "txt", *flags)

    grow(60)
    files = [tmp_path / "txt/data.mdb", *tmp_path.glob("img/*/data.mdb")]
    pages = [file.read_bytes() for file in files]
    dataset = MlmDataset(TxtTokLmdb(tmp_path / "txt"), DetectFeatLmdb(tmp_path / "img"))
    late = TxtTokLmdb(tmp_path / "txt")
    expected = pack_rows(dataset.rows(np.arange(60), 0))
    for size in range(70, 130, 10):
        grow(size, "--append")
    for file, before in zip(files, pages):
        assert file.read_bytes()[2 * 4096 : len(before)] == before[2 * 4096 :]
    for reader in (dataset, pickle.loads(pickle.dumps(dataset))):
        batch = pack_rows(reader.rows(np.arange(len(reader)), 0))
        assert all(np.array_equal(batch[name], expected[name]) for name in expected)
    assert len(late.txt2img) == len(late.img2txts) == len(BlindMlmDataset(late)) == 60
    assert images_of(tmp_path / "img")["119.npz"] == features_of(119).tolist()
    with lmdb.open(str(files[1].parent), readonly=True, lock=False) as env:
        env.copy(str(tmp_path / "features"), compact=True)  # which fails if a page was lost
    os.link(files[0], tmp_path / "linked.mdb")
    assert "Copy it first" in refused(
        "prepare-text", tmp_path / "a.csv", "--output_dir", tmp_path / "txt", "--append"
    )


def _killed_at(step, command):
    """Before each step that changes a file's name or size, or waits for the disk."""
    steps, real_sync = count(), os.fsync

    def may_die(*_):
        if next(steps) == step:
            os.kill(os.getpid(), signal.SIGKILL)

    os.fsync = lambda file: may_die() or real_sync(file)
    sys.addaudithook(
        lambda event, _: event in ("os.rename", "os.truncate", "shutil.rmtree") and may_die()
    )
    os._exit(main(list(map(str, command))))


@pytest.mark.parametrize("kind", ["images", "text"])
def test_a_kill_at_any_step_leaves_it_as_it_was_or_whole(cli, corpus, tmp_path, kind):
    read, db = images_of if kind == "images" else text_of, tmp_path / "db"
    if kind == "images":
        old, new = (write_features(tmp_path / f"in{size}", range(size)) for size in (10, 30))
    else:
        old, new = (captions_table(tmp_path / f"in{size}", PAIRS[:size]) for size in (10, 30))
    flags = (
        []
        if kind == "images"
        else ["--tokenizer", corpus / "train_db/tokenizer", "--allow_unknown_tokens"]
    )
    for name, source in (("before", old), ("after", new)):
        cli(f"prepare-{kind}", source, *flags, "--output_dir", tmp_path / name)
    states, outcomes = [read(tmp_path / "before"), read(tmp_path / "after")], []
    command = [f"prepare-{kind}", new, *flags, "--output_dir", db, "--append"]
    for step in count():
        shutil.rmtree(db, ignore_errors=True)
        shutil.copytree(tmp_path / "before", db)
        child = multiprocessing.get_context("fork").Process(target=_killed_at, args=(step, command))
        child.start(), child.join()
        outcomes.append(states.index(read(db)))
        assert "stale" not in cli("check", "--img_db" if kind == "images" else "--txt_db", db)
        cli(*command)
        assert read(db) == states[1]
        if child.exitcode == 0:
            break
    assert outcomes == sorted(outcomes) and outcomes.count(0) > 5 and outcomes.count(1) > 1


@pytest.mark.parametrize("command", ["pretrain", "finetune"])
def test_a_stopped_run_resumes_on_the_rows_that_it_began_with(
    cli, corpus, signal_at, tmp_path, command
):
    txt_db, val_db = (
        shutil.copytree(corpus / name, tmp_path / name) for name in ("train_db", "val_db")
    )
    data = {"img": str(corpus / "img_db"), "tasks": "itm"}
    keys = {
        "pretrain": {
            "train_datasets": data | {"db": str(txt_db)},
            "val_datasets": data | {"db": str(val_db)},
            "num_train_steps": 8,
            "train_batch_size": 448,
        },
        "finetune": {
            "task": "retrieval",
            "train_txt_db": str(val_db),
            "train_img_db": data["img"],
            "num_train_epochs": 1,
            "train_batch_size": 16,
        },
    }[command] | {"model_config": str(corpus / "micro.json"), "n_workers": 0}
    config = [command, "--config", write(tmp_path / "run.json", json.dumps(keys)), "--output_dir"]
    cli(*config, tmp_path / "whole")
    signal_at(3)
    main(list(map(str, [*config, tmp_path / "stopped"])))
    for db in (txt_db, val_db):
        pairs = [(key, "the red circle") for key in list(TxtTokLmdb(db).img2txts)[:30]]
        cli(
            "prepare-text",
            captions_table(tmp_path / "more.csv", pairs),
            "--output_dir",
            db,
            "--append",
        )
    printed = cli(*config, tmp_path / "stopped")
    assert "Resuming" in printed and "rows that it began with" in printed
    assert (
        largest_difference(final_weights(tmp_path / "stopped"), final_weights(tmp_path / "whole"))
        == 0
    )
    assert "began with" not in cli(*config, tmp_path / "new")
