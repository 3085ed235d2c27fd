import lmdb
import pytest

from tests.support import (
    image_arrays,
    read_json,
    truncate,
    writable_copy,
    write_captions,
    write_images,
    write_json,
)
from uniter_data import DetectFeatLmdb, TxtTokLmdb


@pytest.fixture
def message(refused, make_config, corpus, tmp_path):
    """The refusal of a config, which must leave no run folder behind."""

    def run(db=corpus / "train_db", img=corpus / "img_db", tasks=("mlm",), **overrides):
        dataset = {"db": [str(db)], "img": [str(img)] if img else [], "tasks": list(tasks)}
        config = make_config(**{"train_datasets": [dataset], "val_datasets": [], **overrides})
        text = refused("pretrain", "--config", config)
        assert not (tmp_path / "run").exists()
        return text

    return run


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ({"learning_rat": 1}, "unknown key 'learning_rat'. Did you mean 'learning_rate'?"),
        ({"train_datasets": [{"db": ["x"], "task": ["mlm"]}]}, "Did you mean 'tasks'?"),
        ({"train_datasets": [{"tasks": ["mlm"]}]}, "train_datasets[0].db is required"),
        ({"train_datasets": []}, "train_datasets is empty"),
        ({"tasks": ["mlmm"]}, "Did you mean 'mlm'?"),
        ({"num_train_steps": "many"}, "num_train_steps is 'many'"),
        ({"dropout": 1.5}, "dropout is 1.5"),
        ({"model_config": "smal"}, "Did you mean 'small'?"),
        ({"train_batch_size": 13}, "takes 14 tokens, more than train_batch_size (13)"),
        ({"max_txt_len": 3}, "All 600 are longer than max_txt_len 3"),
        ({"img": None}, "has no img"),
        ({"db": "nowhere"}, "nowhere is not a folder"),
        ({"img": "nowhere"}, "nowhere is not a folder"),
        ({"checkpoint": "nowhere.pt"}, "nowhere.pt does not exist"),
    ],
)
def test_config_mistakes(message, overrides, expected):
    assert expected in message(**overrides)


def test_broken_json_names_the_line(refused, tmp_path):
    (tmp_path / "c.json").write_text('{\n"seed": 1\n"fp16": true}')
    assert "line 3" in refused("pretrain", "--config", tmp_path / "c.json")


@pytest.mark.parametrize(
    "file",
    [
        "train_db/data.mdb",
        "train_db/id2len.json",
        "train_db/txt2img.json",
        "train_db/meta.json",
        "img_db/feat_th0.2_max100_min10/data.mdb",
        "img_db/nbb_th0.2_max100_min10.json",
    ],
)
def test_a_truncated_file_is_named(message, corpus, tmp_path, file):
    copy = writable_copy(corpus, tmp_path / "copy")
    truncate(copy / file)
    assert file in message(copy / "train_db", copy / "img_db")


def test_an_absent_image_is_named_even_when_the_count_file_lists_it(message, flickr, tmp_path):
    counts = read_json(flickr / "img_db/nbb_th0.2_max100_min10.json")
    listed = next(key for key in counts if key not in DetectFeatLmdb(flickr / "img_db"))
    db = write_captions(tmp_path / "txt", [([7], "flickr30k_001000092795.npz"), ([7], listed)])
    text = message(db, flickr / "img_db")
    assert f"caption '1' of {db}" in text and listed in text


def test_an_empty_database(message, tmp_path):
    assert "is empty" in message(write_captions(tmp_path / "txt", []))


def test_a_damaged_or_stale_record_is_named(message, corpus, tmp_path):
    copy = writable_copy(corpus / "train_db", tmp_path / "copy")
    with lmdb.open(str(copy)) as env, env.begin(write=True) as txn:
        txn.put(b"411", b"not lz4")
    assert "caption '411' is damaged" in message(copy)
    write_json(copy / "id2len.json", {"0": 9, "1": 4})
    assert "caption '1' has 9 tokens, but id2len.json says 4" in message(copy)


def test_data_that_does_not_fit_the_model(message, trained, corpus, flickr, tmp_path):
    assert "vocabulary of 28,996" in message(flickr / "txt_db", flickr / "img_db")
    vocabulary = TxtTokLmdb(corpus / "train_db").vocabulary
    narrow = write_images(tmp_path / "img", {"a": image_arrays(3)})
    db = write_captions(tmp_path / "txt", [([7], "a")], vocabulary)
    assert "features 8 wide" in message(db, narrow, checkpoint=str(trained))
    db = write_captions(tmp_path / "ids", [([7], "a"), ([999], "a")], vocabulary)
    assert "caption '1' has the token id 999" in message(db, narrow)
    db = write_captions(tmp_path / "long", [([7] * 70, "a")], vocabulary)
    assert "64 positions" in message(db, narrow, max_txt_len=-1)


def test_a_folder_that_is_not_our_run_is_left_alone(refused, make_config, tmp_path):
    (tmp_path / "run/ckpt").mkdir(parents=True)
    assert "Nothing is overwritten" in refused("pretrain", "--config", make_config())
    assert [entry.name for entry in (tmp_path / "run").iterdir()] == ["ckpt"]
    assert "exists already" in refused("demo", "--output_dir", tmp_path / "run")
