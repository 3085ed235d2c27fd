"""No command removes a file that it would not itself have written, or its own input."""

import shutil

import numpy as np
import pytest

from tests.support import image_arrays, truncate, writable_copy, write_images
from uniter_data import DetectFeatLmdb, DetectFeatLmdbWriter, InputError, RegionRule
from uniter_data.storage.staging import staged_folder


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def write_features(folder):
    folder.mkdir(parents=True)
    np.savez(folder / "a.npz", **image_arrays(3))
    return folder


@pytest.fixture
def commands(corpus, trained, tmp_path):
    (tmp_path / "captions.csv").write_text("image,caption\na.jpg,a red square\n")
    tokenizer = ["--tokenizer", corpus / "val_db/tokenizer"]
    inputs = {
        "prepare-text": [tmp_path / "captions.csv", *tokenizer],
        "prepare-images": [write_features(tmp_path / "features")],
        "export": ["--checkpoint", trained],
    }
    output = ["--output_dir", tmp_path / "out", "--overwrite"]
    return {name: [name, *given, *output] for name, given in inputs.items()}


@pytest.mark.parametrize("name", ["prepare-text", "prepare-images", "export"])
def test_only_a_commands_own_output_is_replaced(cli, refused, commands, tmp_path, name):
    command, out = commands[name], tmp_path / "out"
    cli(*command)
    cli(*command)
    folders = [out, *filter(lambda path: path.is_dir(), out.iterdir())]
    for stranger in (folder / file for folder in folders for file in ("notes.txt", ".hidden")):
        stranger.write_text("mine")
        before = contents(tmp_path)
        assert f"holds {stranger.relative_to(out)}," in refused(*command)
        assert contents(tmp_path) == before
        stranger.unlink()
    (out / "photos").symlink_to(tmp_path / "features")
    assert "holds photos," in refused(*command)
    (out / "photos").unlink()
    for other in commands.keys() - {name}:
        assert "so it is kept" in refused(*commands[other])


def test_a_data_folder_with_a_database_inside_is_kept(refused, corpus, tmp_path):
    data = tmp_path / "data"
    photos = write_features(data / "photos")
    shutil.copytree(corpus / "val_db", data / "txt")
    before = contents(tmp_path)
    for source in (photos, corpus / "img_db"):
        assert "is kept" in refused("prepare-images", source, "--output_dir", data, "--overwrite")
    assert contents(tmp_path) == before


def test_uniters_own_databases_are_kept(refused, commands, flickr, tmp_path):
    for name, database in (("prepare-text", "txt_db"), ("prepare-images", "img_db")):
        writable_copy(flickr / database, tmp_path / "out")
        assert "that this program wrote" in refused(*commands[name])
        shutil.rmtree(tmp_path / "out")


def test_an_output_that_is_also_an_input_is_kept(cli, refused, commands, tmp_path):
    out, alias = tmp_path / "out", tmp_path / "alias"
    alias.symlink_to(out)
    for name, again in (
        ("prepare-text", [*commands["prepare-text"], "--tokenizer", alias / "tokenizer"]),
        ("prepare-images", ["prepare-images", alias, "--output_dir", out, "--overwrite"]),
        ("export", [*commands["export"], "--checkpoint", alias]),
    ):
        shutil.rmtree(out, ignore_errors=True)
        cli(*commands[name])
        before = contents(out)
        assert "would remove the input" in refused(*again)
        assert contents(out) == before
    score = ["score", "--input", tmp_path / "captions.csv", "--checkpoint", out / "model.pt"]
    assert "would remove the input" in refused(*score, "--output", alias / "model.pt")


@pytest.mark.parametrize(
    "layout", [{"keep_all": True, "compress": True}, {"rule": RegionRule(-1)}, {}]
)
def test_an_image_database_of_another_layout_is_replaced(tmp_path, layout):
    write_images(tmp_path / "db", {"a": image_arrays(3)}, **layout)
    write_images(tmp_path / "db", {"b": image_arrays(3)}, rule=RegionRule(1e-5), overwrite=True)
    write_images(tmp_path / "db", {"c": image_arrays(3)}, overwrite=True)
    assert list(DetectFeatLmdb(tmp_path / "db")) == ["c"]


def test_a_file_that_arrives_during_the_work_is_kept_and_so_is_the_work(tmp_path):
    target = tmp_path / "db"
    with pytest.raises(InputError, match="exists"), DetectFeatLmdbWriter(target, job="j") as writer:
        writer.add("a", image_arrays(3))
        write_features(target)
    target.rename(tmp_path / "mine")
    with DetectFeatLmdbWriter(target, job="j") as writer:
        assert "a" in writer
    assert list(DetectFeatLmdb(target)) == ["a"] and (tmp_path / "mine/a.npz").exists()


def test_a_staged_folder_replaces_only_what_it_writes_anew(tmp_path):
    target = write_features(tmp_path / "out")
    with pytest.raises(InputError, match=r"holds a\.npz"), staged_folder(target, overwrite=True):
        pass
    with staged_folder(target, overwrite=True) as stage:
        (stage / "a.npz").write_text("new")
    assert (target / "a.npz").read_text() == "new"


def test_a_run_keeps_what_its_user_put_among_the_checkpoints(cli, make_config, tmp_path):
    saved, options = tmp_path / "run/checkpoints", {"save_steps": 1, "keep_checkpoints": 2}
    cli("pretrain", "--config", make_config(num_train_steps=2, **options))
    mine = [write_features(saved / name) for name in ("step_1/eval", ".step_1", "step_2.damaged")]
    truncate(saved / "step_2/model.safetensors")
    printed = cli("pretrain", "--config", make_config(num_train_steps=5, valid_steps=5, **options))
    assert "step_1 is kept, as it holds eval" in printed
    assert all((folder / "a.npz").exists() for folder in mine)
    assert sorted(path.name for path in saved.glob("step_?")) == ["step_1", "step_4", "step_5"]
