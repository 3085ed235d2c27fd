"""Test data does not reach training."""

import pytest

from tests.defaults.conftest import datasets
from tests.prepare.support import CAPTIONS, write
from tests.support import image_arrays, write_captions, write_images, write_json
from uniter_data import TxtTokLmdb

SPLITS = ["train", "train", "val", "test"]


def karpathy(folder):
    images = [
        {"filename": f"{n}.jpg", "split": split, "sentences": [{"raw": text}]}
        for n, (split, text) in enumerate(zip(SPLITS, CAPTIONS))
    ]
    return write_json(folder / "dataset.json", {"images": images})


def table(folder):
    typed = ["Train.", "\uff54rain", "val", "test"]
    rows = (f"{n}.jpg;{text};{split}\n" for n, (split, text) in enumerate(zip(typed, CAPTIONS)))
    return write(folder / "captions.csv", "image;caption;Split\n" + "".join(rows))


def keyed_by_split(folder):
    rows = {split: [] for split in SPLITS}
    for n, (split, text) in enumerate(zip(SPLITS, CAPTIONS)):
        rows[split].append({"image": f"{n}.jpg", "caption": text})
    return write_json(folder / "captions.json", rows)


@pytest.mark.parametrize("form", [karpathy, table, keyed_by_split])
def test_several_splits_need_a_choice(preparing, tmp_path, form):
    file = form(tmp_path)
    message = preparing.text_refused(file)
    assert "--split all" in message and not preparing.txt_db.exists()
    assert [text for _, text in preparing.text(file, "--split", "train")] == CAPTIONS[:2]
    assert [text for _, text in preparing.text(file, "--split", "all")] == CAPTIONS


def captions_of(folder):
    db = TxtTokLmdb(folder, -1)
    return db.vocabulary, [(db[id_]["input_ids"], db[id_]["img_fname"]) for id_ in db.caption_ids]


def test_validation_examples_that_are_trained_on(cli, refused, make_config, corpus, tmp_path):
    (vocabulary, trained_on), (_, held_out) = map(
        captions_of, (corpus / "train_db", corpus / "val_db")
    )

    held_out *= 2  # so that one repeat is under 1%

    def command(name, repeats, **keys):
        db = write_captions(tmp_path / f"{name}_db", held_out + trained_on[:repeats], vocabulary)
        keys |= {"val_datasets": datasets(db, corpus / "img_db"), "num_train_steps": 1}
        return "pretrain", "--config", make_config(name, **keys)

    leaky = command("leaky", 20)
    message = refused(*leaky)
    assert f"20 of {len(held_out) + 20}" in message and "allow_validation_overlap" in message
    assert not (tmp_path / "leaky").exists()
    cli(*leaky, "--allow_validation_overlap")
    assert f"1 of {len(held_out) + 1} held-out examples" in cli(*command("stray", 1))


def test_test_examples_that_are_trained_on(refused, questions, tmp_path):
    copied = questions.prepare("copied", questions.rows("train")[:10])
    config = questions.config(tmp_path / "run", test_txt_db=str(copied))
    assert f"{copied}: 10 of 10 held-out" in refused("finetune", "--config", config)


def test_one_database_named_twice_is_deliberate(train, corpus):
    assert train(val_datasets=datasets(corpus / "train_db", corpus / "img_db")).exists()


@pytest.mark.parametrize(("seed", "is_leak"), [(0, True), (1, False)])
def test_an_image_is_known_by_content(cli, refused, make_config, tmp_path, seed, is_leak):
    """The same image under another name is a leak, and another image under the same name is not."""
    keys = {"num_train_steps": 1}
    for split, key, own_seed in (
        ("train", "0.npz", 0),
        ("val", "9.npz" if is_leak else "0.npz", seed),
    ):
        img = write_images(tmp_path / f"{split}_img", {key: image_arrays(10, seed=own_seed)})
        keys[f"{split}_datasets"] = datasets(write_captions(tmp_path / split, [([7, 8], key)]), img)
    assert (
        "train"
        in (refused if is_leak else cli)("pretrain", "--config", make_config(**keys)).lower()
    )


@pytest.mark.parametrize("seed", range(3))
def test_twins_stay_on_one_side_of_a_split(preparing, tmp_path, seed):
    images = {f"{copy}{n}.npz": image_arrays(10, seed=n) for n in range(6) for copy in "ab"}
    write_images(preparing.img_db, images)
    file = write(tmp_path / "in.csv", "image,text\n" + "".join(f"{key},a dog\n" for key in images))
    trained_on = {key[1] for key, _ in preparing.text(file, "--val_fraction", 0.5, "--seed", seed)}
    held_out = [record["img_fname"][1] for record in preparing.records(tmp_path / "txt_db_val")]
    assert len(held_out) == 6 and not trained_on & set(held_out)
