import pytest

from tests.support import image_arrays, read_json, write_images
from uniter_data import BlindMlmDataset, InputError, TxtTokLmdb, mlm_blind_collate
from uniter_data.readers.image_keys import ImageKeys, KeyMatcher

pytestmark = pytest.mark.slow


@pytest.fixture
def prepare(cli, tmp_path):
    def run(source, *flags):
        if isinstance(source, str):
            (tmp_path / "in.csv").write_text(source)
            source = tmp_path / "in.csv"
        printed = cli(
            "prepare-text", source, "--output_dir", tmp_path / "db", "--overwrite", *flags
        )
        return TxtTokLmdb(tmp_path / "db", -1), printed

    return run


@pytest.mark.parametrize(
    ("name", "chosen", "captions", "images", "first_key"),
    [
        ("coco_captions.json", "COCO", 250, 50, "000000391895.npz"),
        ("karpathy_flickr8k.json", "Karpathy", 500, 100, "2513260012_03d33305cf.npz"),
        ("kaggle_flickr8k.txt", "commas", 500, 100, "1000268201_693b08cb0e.npz"),
        ("kaggle_flickr30k.csv", "pipes", 5, 1, "10082347.npz"),
        ("conceptual_captions.tsv", "Conceptual", 500, 500, "0.npz"),
        ("vg_region_descriptions.json", "Visual Genome", 1278, 5, "1.npz"),
    ],
)
def test_published_formats(prepare, shared, name, chosen, captions, images, first_key):
    db, printed = prepare(shared / "data/formats" / name, *["--split=all"] * (chosen == "Karpathy"))
    assert (len(db), len(db.img2txts)) == (captions, images)
    assert chosen in printed and first_key in db.img2txts


def test_a_split_or_a_list_selects_a_part(prepare, refused, shared, tmp_path):
    karpathy, flickr8k = shared / "data/formats/karpathy_flickr8k.json", shared / "data/flickr8k"
    assert len(prepare(karpathy, "--split", "Val")[0]) == 250
    assert "It has train, val" in refused(
        "prepare-text", karpathy, "--split", "dev", "--output_dir", tmp_path / "x"
    )
    db, _ = prepare(
        flickr8k / "Flickr8k.token.txt", "--images", flickr8k / "Flickr_8k.devImages.txt"
    )
    assert (len(db), db.caption_lens.sum()) == (5000, 63094)


def test_captions_meet_a_released_database(prepare, flickr):
    original = TxtTokLmdb(flickr / "txt_db")
    text = f"image,caption\n1000092795.jpg,{original['0']['raw']}\n42.jpg,lost\n42.jpg,lost too\n"
    db, printed = prepare(text, "--img_db", flickr / "img_db")
    assert len(db) == 1
    assert db["0"] == {key: original["0"][key] for key in ("input_ids", "img_fname", "raw")}
    assert db.v_range == original.v_range and db.vocabulary.matches(original.vocabulary)
    assert "2 captions are left out" in printed and "42.jpg" in printed


@pytest.mark.parametrize("tokenizer", ["bert-base-cased", "roberta-base"])
def test_special_tokens_stay_text_and_padding_follows_the_tokenizer(prepare, tokenizer):
    db, _ = prepare("image,caption\na,[MASK] [SEP] <mask> </s>\nb,x\n", "--tokenizer", tokenizer)
    assert not {db.mask, db.sep, db.cls_} & set(db["0"]["input_ids"])
    assert not any(id_ in range(*db.v_range) for id_ in db.vocabulary.tokenizer.all_special_ids)
    dataset = BlindMlmDataset(db)
    padded = mlm_blind_collate([dataset[0], dataset[1]])["input_ids"]
    assert (
        padded[1, -1] == read_json(db.db_dir / "meta.json")["PAD"] == (tokenizer == "roberta-base")
    )


def test_broken_rows_are_counted_or_stop_a_strict_run(prepare, refused, tmp_path):
    db, printed = prepare("image,caption\na,fine\nb,\nc,\u200b\n")
    assert len(db) == 1 and "line 3" in printed and "line 4" in printed and "left out: 2" in printed
    args = ["prepare-text", tmp_path / "in.csv", "--output_dir"]
    assert "line 3" in refused(*args, tmp_path / "db", "--strict", "--overwrite")
    assert "--overwrite" in refused(*args, tmp_path / "db")
    assert "not a text database" in refused(*args, tmp_path, "--overwrite")
    assert "no mask token" in refused(*args, tmp_path / "x", "--tokenizer", "distilgpt2")
    images = write_images(tmp_path / "img", {"z.npz": image_arrays(2)})
    assert "look like 'z.npz'" in refused(*args, tmp_path / "x", "--img_db", images)
    assert sorted(entry.name for entry in tmp_path.iterdir()) == ["db", "img", "in.csv"]
    assert len(TxtTokLmdb(tmp_path / "db")) == 1


def test_keys_keep_folders_only_to_tell_files_apart():
    names = ["x/cats/1.jpg", "x/dogs/1.JPG", "x\\dogs\\2.png", "007", "a.b.jpeg", "e\u0301.jpg"]
    assert list(map(ImageKeys(names), names)) == [
        "cats/1.npz",
        "dogs/1.npz",
        "2.npz",
        "007.npz",
        "a.b.npz",
        "é.npz",
    ]


@pytest.mark.parametrize(
    ("name", "key"),
    [
        ("COCO_val2014_000000000042.jpg", "coco_val2014_000000000042.npz"),
        ("val2017/000000000042.jpg", "coco_val2014_000000000042.npz"),
        ("000000000007.jpg", "7.npz"),
        ("007", None),
        ("photos/CATS/1.jpg", "cats/1.npz"),
        ("birds/1.jpg", None),
        ("/home/me/photo.jpg", "Photo.npz"),
        ("Photo.jpg.1", None),
    ],
)
def test_matching_names_to_keys(name, key):
    keys = ["coco_val2014_000000000042.npz", "7.npz", "cats/1.npz", "dogs/1.npz", "Photo.npz"]
    assert KeyMatcher(keys, "db").find(name) == key


def test_a_name_that_fits_two_keys_is_refused():
    with pytest.raises(InputError, match="could be"):
        KeyMatcher(["cats/1.npz", "dogs/1.npz"], "db").find("1.jpg")
