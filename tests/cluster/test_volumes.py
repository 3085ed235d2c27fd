"""Output folders that are mount points, and disks that fill up. The mounts are real."""

import errno
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

from tests.support import image_arrays, write_captions
from uniter_data import DetectFeatLmdb, InputError, TxtTokLmdb, TxtTokLmdbWriter, Vocabulary
from uniter_data.storage.staging import StagedFolder

pytestmark = pytest.mark.slow

COMMANDS = ["prepare-text", "prepare-task", "prepare-images", "embed", "uniter", "transformers"]


@pytest.fixture
def mount(tmp_path):
    """Makes a tmpfs of a size, or without one a bind mount from the same disk, as Docker does."""
    mounted = []

    def make(name, size=None):
        (target := tmp_path / name).mkdir()
        (source := tmp_path / f"{name}-source").mkdir()
        how = ["-t", "tmpfs", "-o", f"size={size}", "tmpfs"] if size else ["--bind", source]
        if subprocess.run(["mount", *how, target], capture_output=True).returncode:
            pytest.skip("mounting needs root")
        mounted.append(target)
        return target

    yield make
    for target in mounted:
        subprocess.run(["umount", "--lazy", target], check=True)


@pytest.fixture
def command(corpus, trained, tmp_path):
    """Each command that writes a folder, less --output_dir."""
    (tmp_path / "features").mkdir()
    for number in range(20):
        np.savez(tmp_path / f"features/{number}.npz", **image_arrays(10, 512))
    rows = (f"{n},{n % 20}.jpg,the red sun {n},{n % 2}\n" for n in range(2000))
    (table := tmp_path / "table.csv").write_text("id,image,text,label\n" + "".join(rows))
    tokenizer, model = ["--tokenizer", corpus / "val_db/tokenizer"], ["--checkpoint", trained]
    return {
        "prepare-text": ["prepare-text", table, *tokenizer],
        "prepare-task": ["prepare-task", "classify", table, *tokenizer],
        "prepare-images": ["prepare-images", tmp_path / "features"],
        "embed": ["embed", *model, "--txt_db", corpus / "val_db", "--vectors", "words"],
        "uniter": ["export", *model],
        "transformers": ["export", *model, "--format", "transformers"],
    }


def names_in(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*"))


@pytest.mark.parametrize("name", COMMANDS)
def test_the_output_may_be_a_mount_point(cli, refused, command, mount, tmp_path, name):
    cli(*command[name], "--output_dir", tmp_path / "plain")
    (volume := mount("volume")).joinpath("lost+found").mkdir()
    cli(*command[name], "--output_dir", volume)
    assert "--overwrite" in refused(*command[name], "--output_dir", volume)
    cli(*command[name], "--output_dir", volume, "--overwrite")
    assert names_in(volume) == sorted([*names_in(tmp_path / "plain"), "lost+found"])
    assert not list(tmp_path.glob(".*"))


def test_a_run_may_be_a_new_volume(cli, make_config, mount):
    (volume := mount("volume")).joinpath("lost+found").mkdir()
    assert "Finished" in cli("pretrain", "--config", make_config("volume", num_train_steps=1))
    assert (volume / "checkpoints/step_1").is_dir()


def test_a_kill_while_a_volume_is_filled_leaves_it_marked(cli, command, mount, monkeypatch):
    volume, real_seal = mount("volume"), StagedFolder._seal
    cli(*command["prepare-text"], "--output_dir", volume)

    def die_half_way(stage):
        away, brought = real_seal(stage)
        for source, destination in away + brought[:2]:
            source.rename(destination)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(StagedFolder, "_seal", die_half_way)
        patch.setattr(StagedFolder, "discard", StagedFolder.release)
        with TxtTokLmdbWriter(volume, Vocabulary.load(command["prepare-text"][-1]), True) as writer:
            writer.add("0", [7], "a")
    with pytest.raises(InputError, match="unfinished"):
        TxtTokLmdb(volume)
    cli(*command["prepare-text"], "--output_dir", volume)
    assert len(TxtTokLmdb(volume)) == 2000 and not list(volume.glob(".*"))


@pytest.mark.parametrize("size", ["4k", "48k"])
@pytest.mark.parametrize("name", COMMANDS)
def test_a_full_disk_gets_one_message_with_the_path(refused, command, mount, name, size):
    output = mount("small", size) / "out"
    message = refused(*command[name], "--output_dir", output, status=1)
    assert f"{output} cannot be written (No space left on device)" in message
    assert not output.exists()


def test_an_import_goes_on_once_there_is_room(cli, refused, command, mount):
    output = mount("small", "48k") / "out"
    refused(*command["prepare-images"], "--output_dir", output, status=1)
    subprocess.run(["mount", "-o", "remount,size=4m", output.parent], check=True)
    cli(*command["prepare-images"], "--output_dir", output)
    assert len(DetectFeatLmdb(output)) == 20


def split_of(folder):
    return [set(TxtTokLmdb(folder / name).img2txts) for name in ("txt", "txt_val")]


def test_a_full_disk_leaves_both_halves_of_a_split(cli, refused, command, mount):
    disk = mount("small", "8m")
    split = [*command["prepare-text"], "--output_dir", disk / "txt", "--val_fraction", 0.1]
    cli(*split)
    before, used = split_of(disk), shutil.disk_usage(disk).used
    # There is room for the small half, but not for both.
    subprocess.run(["mount", "-o", f"remount,size={used * 3 // 2}", disk], check=True)
    assert "No space left" in refused(*split, "--seed", 1, "--overwrite", status=1)
    assert split_of(disk) == before and len(list(disk.iterdir())) == 2


@pytest.mark.parametrize("failing", range(4))
def test_a_split_is_replaced_whole_or_not_at_all(
    cli, refused, command, tmp_path, monkeypatch, failing
):
    split = [*command["prepare-text"], "--output_dir", tmp_path / "txt", "--val_fraction", 0.3]
    cli(*split)
    before, real_rename, renames = split_of(tmp_path), Path.rename, []

    def rename(source, destination):
        if source.exists():
            renames.append(source)
            if len(renames) == failing + 1:
                raise OSError(errno.ENOSPC, "No space left on device")
        return real_rename(source, destination)

    monkeypatch.setattr(Path, "rename", rename)
    refused(*split, "--seed", 1, "--overwrite", status=1)
    assert split_of(tmp_path) == before and not list(tmp_path.glob(".*"))
    cli(*split, "--seed", 1, "--overwrite")
    training, validation = split_of(tmp_path)
    assert validation != before[1] and not training & validation


def test_the_current_folder_stays_the_users(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_captions(Path(), [([7], "a")])
    assert TxtTokLmdb(".").tokens(0) == [7]
