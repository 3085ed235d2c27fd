import lmdb
import numpy as np

from tests.prepare.support import CASES, write, write_features
from tests.support import image_arrays, read_json, write_captions, write_images, write_json
from uniter_data.storage.array_records import encode_msgpack


def spoil(img_db, key, **arrays):
    with lmdb.open(str(img_db / "feat_th0.2_max100_min10")) as env, env.begin(write=True) as txn:
        txn.put(key.encode(), encode_msgpack(image_arrays(3) | arrays))


def test_sound_data_is_summarised(cli, flickr):
    databases = ["--txt_db", flickr / "txt_db", "--img_db", flickr / "img_db"]
    printed = cli("check", *databases)
    assert "50 captions of 10 images, 608 tokens" in printed and "unknown tokens: 0.00%" in printed
    assert "10 images, features 2,048 wide, 1,601 classes" in printed and "warning" not in printed
    assert "decoded: Two young guys with shaggy hair" in cli("check", *databases, "--show", 0)


def test_harmless_faults_are_warnings(cli, tmp_path):
    img = write_images(tmp_path / "img", {key: image_arrays(3) for key in "abc"})
    spoil(img, "b", norm_bb=np.full((3, 6), 1.05, "f2"))
    spoil(img, "c", features=np.full((3, 8), np.nan, "f2"))
    train = write_captions(tmp_path / "train", [([1, 7, 7, 7], "a"), ([7], "b")])
    write_json(train / "img2txts.json", {"a": ["0"]})
    val = write_captions(tmp_path / "val", [([7], "a")])
    printed = cli("check", "--txt_db", train, "--val_txt_db", val, "--img_db", img)
    for expected in (
        "unknown tokens: 20.00%",
        "boxes a little outside 0..1: 1 ('b')",
        "unused images with non-finite",
        "stale entries in img2txts.json: 1 ('b')",
        "shared by training and validation: 1 ('a')",
    ):
        assert expected in printed


def test_what_would_stop_training_exits_2(refused, tmp_path):
    img = write_images(tmp_path / "img", {key: image_arrays(3) for key in "ab"})
    spoil(img, "b", features=np.full((3, 8), np.inf, "f2"))
    txt = write_captions(tmp_path / "txt", [([7], "a"), ([7], "b"), ([7], "gone"), ([500], "a")])
    write_json(txt / "id2len.json", read_json(txt / "id2len.json") | {"0": 5, "9": 1})
    message = refused("check", "--txt_db", txt, "--img_db", img)
    for expected in (
        "'gone' of caption '2'",
        "non-finite features, boxes or labels: 1 ('b')",
        "stale lengths in id2len.json: 1 ('0')",
        "missing or damaged: 1 ('9')",
        "outside the vocabulary: 1 ('3')",
    ):
        assert expected in message


def test_a_config_is_checked_as_pretrain_would(cli, refused, make_config, tmp_path):
    assert "Nothing here would stop training" in cli("check", "--config", make_config())
    assert "train_batch_size" in refused("check", "--config", make_config(train_batch_size=5))
    assert not (tmp_path / "run").exists()


def test_each_command_warns_of_unknown_tokens(cli, preparing, make_config, tmp_path):
    preparing.images(write_features(tmp_path / "f", "12"))
    preparing.text(CASES / "unknown_a/captions.csv", "--allow_unknown_tokens")
    data = [{"db": str(preparing.txt_db), "img": str(preparing.img_db), "tasks": "mlm"}]
    config = make_config(
        model_config="tiny", train_datasets=data, val_datasets=[], num_train_steps=1
    )
    for printed in (
        preparing.printed,
        cli("check", "--txt_db", preparing.txt_db),
        cli("pretrain", "--config", config),
    ):
        assert "14 of 16 tokens are unknown" in printed and "--tokenizer" in printed


def test_another_programs_boxes_in_pixels_are_refused(refused, make_config, tmp_path):
    img = write_images(tmp_path / "img", {"a": image_arrays(3)})
    spoil(img, "a", norm_bb=np.full((3, 6), 250, "f2"))
    txt = write_captions(tmp_path / "txt", [([7], "a")])
    data = [{"db": str(txt), "img": str(img), "tasks": "mlm"}]
    config = make_config(train_datasets=data, val_datasets=[])
    for command in (["pretrain", "--config", config], ["check", "--img_db", img]):
        assert "Divide pixels" in refused(*command)


def test_a_feature_file_is_as_good_as_its_key(cli, refused, preparing, make_config, tmp_path):
    folder = CASES / "feature_file_a"
    preparing.images(folder / "feats")
    preparing.text(folder / "captions.csv")
    data = [{"db": str(preparing.txt_db), "img": str(preparing.img_db), "tasks": "mlm"}]
    cli(
        "pretrain",
        "--config",
        make_config(model_config="tiny", train_datasets=data, val_datasets=[]),
    )
    model, stored = ["--checkpoint", tmp_path / "run"], ["--img_db", preparing.img_db]
    ask = ["fill-mask", *model, "a [MASK] kite", "--image"]
    by_key = cli(*ask, "1.npz", *stored)
    assert cli(*ask, folder / "feats/1.npz") == by_key != cli(*ask, folder / "feats/4.npz")
    assert cli(*ask, CASES / "features_bua_npz/feats/1.npz") == cli(*ask, "2.npz", *stored)
    assert "fractions" in refused(*ask, CASES / "bad_boxes_b/feats/1.npz")
    table = [
        "--input",
        write(tmp_path / "t.csv", "text,pic\na kite,x\n"),
        "--output",
        tmp_path / "out.jsonl",
    ]
    assert "no image column" in refused("score", *model, *stored, *table)
