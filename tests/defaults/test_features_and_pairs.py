"""Features are the extractor's own, and captions meet their own images."""

import os
import shutil

import numpy as np
import pytest
import torch
import transformers as hf
from PIL import Image
from safetensors.torch import load_file, save_file

import uniter
from tests.prepare.support import CASES, jpeg, write, write_features
from tests.support import image_arrays, write_captions, write_images, write_json
from uniter_data import DetectFeatLmdb, InputError, MlmDataset, TxtTokLmdb
from uniter_data.fit import same_extractor
from uniter_data.prepare.extractors import ExtractorSettings, load_extractor

SMALL = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 64}
PROCESSORS = {
    "vit": {"image_processor_type": "ViTImageProcessor"},
    "mobilevit": {"image_processor_type": "MobileViTImageProcessor", "do_center_crop": False},
    "efficientnet": {"image_processor_type": "EfficientNetImageProcessor", "include_top": True},
}


def saved(folder, model, processor="vit"):
    model.save_pretrained(folder)
    write_json(folder / "preprocessor_config.json", PROCESSORS[processor] | {"do_resize": False})
    return str(folder)


def extractor_of(name):
    return load_extractor(ExtractorSettings(name, grid=2, image_size=64))


@pytest.mark.parametrize("processor", PROCESSORS)
def test_pixels_are_what_the_models_own_processor_gives(tmp_path, processor):
    extractor = extractor_of(name := saved(tmp_path, hf.ViTModel(hf.ViTConfig(**SMALL)), processor))
    pixels = np.random.default_rng(0).integers(256, size=(64, 64, 3), dtype=np.uint8)
    own = hf.AutoImageProcessor.from_pretrained(name)(Image.fromarray(pixels), return_tensors="pt")
    torch.testing.assert_close(
        extractor.normalised(pixels[None]), own.pixel_values.float(), atol=1e-3, rtol=1e-3
    )
    # The release went by the usual keys alone, and recorded neither `pixels` nor `weights`.
    released = {"name": name, "grid": 2, "image_size": 64}
    assert same_extractor(released, extractor.settings.to_dict()) == (processor == "vit")


def test_siglips_own_vector_is_the_whole_image(cli, refused, tmp_path):
    model = hf.SiglipVisionModel(hf.SiglipVisionConfig(**SMALL)).eval()
    name, photos = saved(tmp_path / "model", model), tmp_path / "photos"
    photos.mkdir()
    photo = Image.fromarray(
        np.random.default_rng(0).integers(256, size=(64, 64, 3), dtype=np.uint8)
    )
    photo.save(photos / "a.png")
    with torch.no_grad():
        own = model(**hf.AutoImageProcessor.from_pretrained(name)(photo, return_tensors="pt"))
    command = "prepare-images", photos, "--extractor", name, "--grid", 2, "--image_size", 64
    cli(*command, "--output_dir", tmp_path / "pooled", "--pooled")
    cli(*command, "--output_dir", tmp_path / "mean")
    for folder, vector in (("pooled", own.pooler_output), ("mean", own.last_hidden_state.mean(1))):
        img_db = DetectFeatLmdb(tmp_path / folder)
        torch.testing.assert_close(img_db["a.npz"][0][:1], vector, atol=2e-3, rtol=2e-3)
        assert img_db.meta["extractor"].get("pooled", False) == (folder == "pooled")
    assert "--pooled" in refused(
        *command, "--output_dir", tmp_path / "mean", "--append", "--pooled"
    )
    other = "--extractor", saved(tmp_path / "vit", hf.ViTModel(hf.ViTConfig(**SMALL))), "--pooled"
    assert "no pooling head" in refused(
        "prepare-images", photos, *other, "--output_dir", tmp_path / "no"
    )


def test_weights_under_other_names(tmp_path):
    name = saved(tmp_path, hf.ViTModel(hf.ViTConfig(**SMALL)))
    weights = load_file(tmp_path / "model.safetensors")
    save_file(
        {f"net.{k}": w for k, w in weights.items()},
        tmp_path / "model.safetensors",
        {"format": "pt"},
    )
    with pytest.raises(InputError, match="would stay random"):
        extractor_of(name)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: hf.YolosModel(hf.YolosConfig(**SMALL | {"image_size": [64, 64]})), "queries"),
        (lambda: hf.RTDetrConfig(), "queries"),
        (lambda: hf.ViTMAEModel(hf.ViTMAEConfig(**SMALL)), "at random"),
    ],
    ids=["YOLOS", "RT-DETR", "ViT-MAE"],
)
def test_states_that_are_no_grid(tmp_path, make, cause):
    with pytest.raises(InputError, match=cause):
        extractor_of(saved(tmp_path, make()))


def urls(path, numbers):
    return write(path, "".join(f"caption {n}\thttps://example.org/{n}.jpg\n" for n in numbers))


@pytest.mark.parametrize(("size", "digits"), [(5, 6), (50, 7), (500, 8)])
def test_short_shards_of_img2dataset(preparing, tmp_path, size, digits):
    room = 10 ** (digits - 5)
    stems = [f"{row // size * room + row % size:0{digits}}" for row in range(2 * size)]
    write_images(preparing.img_db, {f"{stem}.npz": image_arrays(1) for stem in stems})
    assert "img2dataset" in preparing.text_refused(urls(tmp_path / "in.tsv", range(2 * size)))


def test_full_shards_are_row_numbers(preparing, tmp_path):
    preparing.images(write_features(tmp_path / "f", [f"{row:06}" for row in range(25)]))
    pairs = preparing.text(urls(tmp_path / "in.tsv", range(25)))
    assert pairs == [(f"{row:06}.npz", f"caption {row}") for row in range(25)]


def test_each_table_begins_a_new_shard(preparing, tmp_path):
    preparing.images(
        write_features(tmp_path / "f", [f"{n:06}" for n in (*range(7), *range(10, 17))])
    )
    tables = [urls(tmp_path / f"{n}.tsv", range(7)) for n in "ab"]
    assert "img2dataset" in preparing.text_refused(*tables, "--first_row", 0)


def test_a_namesake_is_noticed_wherever_the_two_meet(preparing, refused):
    preparing.text(CASES / "other_folder_a/captions.csv")
    preparing.images(CASES / "other_folder_a/feats")
    with pytest.raises(InputError, match="another folder"):
        MlmDataset(TxtTokLmdb(preparing.txt_db), DetectFeatLmdb(preparing.img_db))
    message = refused("check", "--txt_db", preparing.txt_db, "--img_db", preparing.img_db)
    assert "--match_by_name" in message


@pytest.fixture
def photographed(cli, train, tmp_path):
    """A model of a local extractor and tokenizer, with its photographs in train/."""
    for number in range(2):
        write(tmp_path / f"photos/train/{number}.jpg", jpeg(number))
    name = saved(tmp_path / "my-vit", hf.ViTModel(hf.ViTConfig(**SMALL)))
    img, txt = tmp_path / "img", tmp_path / "txt"
    cli(
        "prepare-images",
        tmp_path / "photos",
        "--extractor",
        name,
        "--image_size",
        64,
        "--output_dir",
        img,
    )
    file = write(tmp_path / "in.csv", "image,text\n0.jpg,red circle\n1.jpg,blue square\n")
    hf.AutoTokenizer.from_pretrained("bert-base-cased").save_pretrained(tmp_path / "my-tokens")
    cli(
        "prepare-text",
        file,
        "--tokenizer",
        tmp_path / "my-tokens",
        "--img_db",
        img,
        "--output_dir",
        txt,
    )
    data = [{"db": str(txt), "img": str(img), "tasks": "mlm"}]
    return train(model_config="tiny", train_datasets=data, val_datasets=data)


def test_a_model_looks_at_the_file_that_is_named(photographed, tmp_path):
    model, photo = uniter.load(photographed, img_db=tmp_path / "img"), tmp_path / "shot.jpg"

    def seen(image):
        return model.embed("a dog", image).regions

    with pytest.raises(InputError, match="another folder"):
        seen("val/1.jpg")
    for number in range(2):
        np.testing.assert_allclose(
            seen(write(photo, jpeg(number))), seen(f"train/{number}.jpg"), atol=0.02
        )
    assert np.abs(seen("0.jpg") - seen("1.jpg")).max() > 0.1


def test_no_local_path_leaves_in_an_export_or_a_report(cli, photographed, tmp_path):
    shared, model = tmp_path / "to-share", ["--checkpoint", photographed]
    data = ["--txt_db", tmp_path / "txt", "--img_db", tmp_path / "img"]
    for form in ("uniter", "transformers"):
        cli("export", *model, "--format", form, "--output_dir", shared / form)
    cli("eval-mlm", *model, *data, "--output_dir", tmp_path / "eval")
    cli("compare", photographed, "--output_dir", shared / "compared")
    cli("check", *data, "--report", shared / "pairs.html")
    files = [*shared.rglob("*.*"), tmp_path / "eval/report.html", photographed / "report.html"]
    assert not [file for file in files if os.fsencode(tmp_path.parent.name) in file.read_bytes()]
    cli(
        "eval-mlm",
        "--checkpoint",
        shared / "transformers",
        *data,
        "--output_dir",
        tmp_path / "eval",
    )


def test_an_open_database_keeps_its_rows_or_stops(tmp_path):
    def images(folder, seed, **options):
        return write_images(folder, {"0.npz": image_arrays(10, seed=seed)}, **options)

    def features(dataset):
        return dataset.rows(np.array([0]), 0)[0].regions.features

    txt_db = TxtTokLmdb(write_captions(tmp_path / "txt", [([7], "0.npz")]))
    dataset = MlmDataset(txt_db, DetectFeatLmdb(images(tmp_path / "img", 0)))
    images(tmp_path / "img", 1, overwrite=True)
    np.testing.assert_array_equal(features(dataset), image_arrays(10, seed=0)["features"])

    dataset = MlmDataset(txt_db, DetectFeatLmdb(tmp_path / "img"))
    shutil.copytree(images(tmp_path / "other", 2), tmp_path / "img", dirs_exist_ok=True)
    with pytest.raises(InputError, match="since it was opened"):
        features(dataset)
