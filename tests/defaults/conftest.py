"""These tests hold default settings to the right result, or to a refusal that names the way out."""

import pytest

from tests.finetuning.conftest import finetuned, questions  # noqa: F401
from tests.prepare.conftest import preparing  # noqa: F401
from tests.support import write_images
from uniter_data import DetectFeatLmdb


@pytest.fixture
def train(cli, make_config, tmp_path):
    """A run of two updates, unless the keys say otherwise. Returns its folder."""

    def run(name="run", **keys):
        cli("pretrain", "--config", make_config(name, **{"num_train_steps": 2} | keys))
        return tmp_path / name

    return run


@pytest.fixture
def on_val(corpus, tmp_path):
    """The flags with which a command reads the validation scenes."""

    def flags(output="out", img_db=corpus / "img_db"):
        data = ["--txt_db", corpus / "val_db", "--img_db", img_db]
        return [*data, "--output_dir", tmp_path / output]

    return flags


@pytest.fixture(scope="session")
def extracted(corpus, tmp_path_factory):
    """The scenes' features twice, as if from the extractors `a/one` and `b/two`."""
    db, folder = DetectFeatLmdb(corpus / "img_db"), tmp_path_factory.mktemp("extracted")
    images = {key: db.arrays(key) for key in db}
    return [
        write_images(folder / name[0], images, meta={"extractor": {"name": name}})
        for name in ("a/one", "b/two")
    ]


def datasets(db, img, *tasks):
    return [{"name": "scenes", "db": str(db), "img": str(img), "tasks": list(tasks or ["mlm"])}]
