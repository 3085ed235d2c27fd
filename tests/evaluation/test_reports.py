import io
import math
from urllib.request import urlopen

import numpy as np
import pytest
from PIL import Image

from tests.prepare.support import SMALL, write_tar
from tests.support import opened, read_json, read_lines
from uniter.evaluation.bootstrap import ImageSums
from uniter_data import DetectFeatLmdb, MlmEvalDataset, TxtTokLmdb

pytestmark = pytest.mark.slow

HOSTILE = "=1+1 <script>a=1</script> {{x}} [bold] é"


def test_controls_and_gains(cli, make_config, trained, corpus, tmp_path):
    cli("pretrain", "--config", make_config(tasks=["blind_mlm"], num_train_steps=60))
    databases = [
        "--txt_db",
        corpus / "val_db",
        "--img_db",
        corpus / "img_db",
        "--output_dir",
        tmp_path / "out",
    ]
    assert "overstates" in cli(
        "eval-mlm", "--checkpoint", trained, "--blind_checkpoint", tmp_path / "run", *databases
    )
    metrics, lines = (
        read_json(tmp_path / "out/metrics.json"),
        read_lines(tmp_path / "out/tokens.jsonl"),
    )
    assert list(metrics) == ["image", "blind", "shuffled", "control"]
    for name in ("blind", "shuffled", "control"):
        gain = metrics[name]["gain"]
        saved = np.mean([line["nll"][name] - line["nll"]["image"] for line in lines]) / math.log(2)
        assert 0 < gain["low"] < gain["bits_per_token"] < gain["high"]
        assert gain["bits_per_token"] == pytest.approx(saved, abs=1e-4)
    assert "trained on text alone" in cli("eval-mlm", "--checkpoint", tmp_path / "run", *databases)
    assert read_json(tmp_path / "out/metrics.json")["blind"]["nll"] == metrics["control"]["nll"]


def test_a_shuffled_caption_never_keeps_its_image(corpus):
    dataset = MlmEvalDataset(TxtTokLmdb(corpus / "val_db"), DetectFeatLmdb(corpus / "img_db"))
    assert (dataset.with_other_images(0).image_of != dataset.image_of).all()


def test_the_interval_has_the_width_that_theory_gives():
    bits = np.random.default_rng(0).normal(10, 5, 2500)
    sums = ImageSums()
    sums.add(np.arange(2500), bits[None], 10)
    _, low, high = sums.mean([0])
    assert high - low == pytest.approx(2 * 1.96 * 0.5 / 50, rel=0.1)


@pytest.mark.parametrize("width", [400, 1400])
def test_the_evaluation_report(cli, browser, trained, corpus, tmp_path, width):
    source = TxtTokLmdb(corpus / "val_db")
    rows = [
        f"val_0000,{HOSTILE}",
        *(f"{source[i]['img_fname']},{source[i]['raw']}" for i in source.id2len),
    ]
    (tmp_path / "in.csv").write_text("\n".join(["image,caption", *rows]))
    cli(
        "prepare-text",
        tmp_path / "in.csv",
        "--tokenizer",
        corpus / "val_db/tokenizer",
        "--output_dir",
        tmp_path / "txt",
    )
    assert HOSTILE in cli("check", "--txt_db", tmp_path / "txt", "--show", 0)
    databases = [
        "--txt_db",
        tmp_path / "txt",
        "--img_db",
        corpus / "img_db",
        "--image_dir",
        corpus / "pictures",
    ]
    cli("eval-mlm", "--checkpoint", trained, *databases, "--output_dir", tmp_path / "out")

    page = opened(browser, tmp_path / "out/report.html", width)
    assert page.locator(".caption").first.inner_text() == HOSTILE
    assert "overstates" in page.inner_text("body") and "shuffled" in page.inner_text(".conditions")
    assert page.locator(".card").count() == 36 == page.locator(".photo div").count() / 3
    token = page.locator(".card").nth(3).locator(".token").last
    guesses = token.locator(".guesses")
    for show in (token.focus, token.hover):
        page.evaluate("document.activeElement.blur()")
        assert not guesses.is_visible()
        show()
        box = guesses.bounding_box()
        assert "guesses" in guesses.inner_text() and 0 <= box["x"] <= width - box["width"]


@pytest.mark.parametrize("width", [400, 1400])
def test_the_training_report(cli, browser, make_config, corpus, tmp_path, width):
    dataset = {"name": "<script>$x$", "db": str(corpus / "val_db"), "img": str(corpus / "img_db")}
    config = make_config(
        train_datasets=[dataset | {"tasks": ["mlm", "mrfr"]}], val_datasets=[], num_train_steps=10
    )
    cli("pretrain", "--config", config)
    headings = opened(browser, tmp_path / "run/report.html", width).locator("h3").all_inner_texts()
    charts = {f"<script>$x$/{chart}" for chart in ("mlm: loss", "mlm: accuracy", "mrfr: loss")}
    for task in ("mlm", "mrfr"):
        charts |= {f"<script>$x$/{task}: the gradient's norm{by}" for by in ("", " by layer")}
    charts |= {"Learning rate", "Throughput, in tokens/s", "Peak memory, in MB"}
    assert set(headings) == charts | {"The weights' norm by layer"}


def test_the_page_of_pairs_shows_each_caption_under_its_photograph(cli, refused, browser, tmp_path):
    colours = {"red": (255, 0, 0), "blue": (0, 0, 255)}
    members = {}
    for name, colour in colours.items():
        Image.new("RGB", (90, 60), colour).save(buffer := io.BytesIO(), "PNG")
        members |= {f"{name}.png": buffer.getvalue(), f"{name}.txt": f"{name} {HOSTILE}"}
    shard = write_tar(tmp_path / "0.tar", members)
    cli("prepare-images", shard, "--output_dir", tmp_path / "img", *SMALL)
    cli("prepare-text", shard, "--output_dir", tmp_path / "txt")
    check = ["check", "--txt_db", tmp_path / "txt", "--img_db", tmp_path / "img", "--report"]
    cli(*check, report := tmp_path / "pairs.html")
    cards = opened(browser, report, 360).locator(".card").all()
    for card, (name, colour) in zip(cards, colours.items(), strict=True):
        assert card.locator("p").first.inner_text() == f"{name} {HOSTILE}"
        with urlopen(card.locator("img").get_attribute("src")) as picture:
            np.testing.assert_allclose(Image.open(picture).getpixel((9, 9)), colour, atol=5)
        assert card.locator(".photo div").count() == 5
    assert "so it is kept" in refused(*check, shard)
    shard.unlink()
    cli(*check, report)
    assert opened(browser, report, 1200).locator(".absent").count() == 2
    (tmp_path / "red.png").write_bytes(members["red.png"])
    cli(*check, report, "--image_dir", tmp_path)
    assert opened(browser, report, 1200).locator("img").count() == 1
