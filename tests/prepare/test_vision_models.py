import sys

import pytest
import transformers
from PIL import Image

from tests.support import write_json
from uniter_data import InputError
from uniter_data.prepare.extractors import ExtractorSettings, load_extractor
from uniter_data.prepare.vision_models import pixel_rule

VIT = {"image_processor_type": "ViTImageProcessor"}
OWN = VIT | {"image_mean": [0.1, 0.2, 0.3], "image_std": [0.4, 0.4, 0.4]}


@pytest.mark.parametrize(
    ("file", "content", "mean", "std"),
    [
        ("preprocessor_config.json", OWN, [0.1, 0.2, 0.3], [0.4] * 3),
        ("processor_config.json", {"image_processor": OWN}, [0.1, 0.2, 0.3], [0.4] * 3),
        ("preprocessor_config.json", VIT, [0.5] * 3, [0.5] * 3),
        ("preprocessor_config.json", OWN | {"do_normalize": False}, [0] * 3, [1] * 3),
    ],
)
def test_pixel_statistics_are_the_processors(tmp_path, file, content, mean, std):
    transformers.ViTConfig().save_pretrained(tmp_path)
    write_json(tmp_path / file, content)
    rule = pixel_rule(str(tmp_path))
    found = [(each.flatten() / 255).tolist() for each in (rule.mean, rule.std)]
    assert found == [pytest.approx(mean), pytest.approx(std)]


def test_a_model_without_a_processor_is_refused(tmp_path):
    transformers.ViTConfig().save_pretrained(tmp_path)
    with pytest.raises(InputError, match=r"preprocessor_config\.json"):
        pixel_rule(str(tmp_path))


def test_detr_needs_no_timm_and_finds_the_dog(shared, monkeypatch):
    monkeypatch.setitem(sys.modules, "timm", None)
    extractor = load_extractor(ExtractorSettings("facebook/detr-resnet-50", image_size=320))
    photograph = Image.open(shared / "data/flickr8k/images/101654506_8eb26cfb60.jpg")
    ((arrays, _),) = extractor([extractor.pixels(photograph)], [None])
    assert extractor.model.config.id2label[int(arrays["soft_labels"][0].argmax()) - 1] == "dog"
    # As the same weights give on timm's ResNet.
    assert arrays["features"][0, :4] == pytest.approx([0.0845, -1.0638, 0.9995, -0.0563], abs=2e-3)
    assert arrays["norm_bb"][0, :4] == pytest.approx([0.3617, 0.3224, 0.8764, 0.9107], abs=2e-3)
