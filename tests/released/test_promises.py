"""What a release offered keeps working, and what it stored keeps opening.

Each folder v* was written by that release, through interface.py and write_stored.py.
"""

import importlib
import re
from functools import reduce
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import uniter
from tests.released.interface import config_keys, flags, parameters_of
from tests.support import final_weights, largest_difference, read_json, read_lines, writable_copy
from tests.training.processes import TIMING, log_without_timing
from uniter.config.files import load_config
from uniter.training.run_folder import PastRun, RunFolder, outcome_of
from uniter_data import DetectFeatLmdb, InputError, TxtTokLmdb


@pytest.fixture(params=sorted(Path(__file__).parent.glob("v*")), ids=lambda path: path.name)
def release(request, tmp_path, monkeypatch):
    """A copy of the release's folder, which is also the current one."""
    monkeypatch.chdir(writable_copy(request.param, tmp_path / "release"))
    return tmp_path / "release"


def accepts_the_same_calls(released, current):
    def positional(parameters):
        return [parameter for parameter in parameters if parameter[0] not in ":*"]

    def is_kept(old):  # it may gain a default, or become positional
        return any(old.lstrip(":") in (new, new.split("=")[0]) for new in now)

    now = [parameter.lstrip(":") for parameter in current]
    old_names = {parameter.split("=")[0].lstrip(":") for parameter in released}
    order = [[p.split("=")[0] for p in positional(each)] for each in (released, current)]
    return (
        order[1][: len(order[0])] == order[0]
        and all(map(is_kept, released))
        and all("=" in new or new[0] == "*" or new in old_names for new in now)
    )


def test_the_comparison_of_signatures_finds_each_kind_of_break():
    released = ["a", "b=1", ":c=2"]
    assert accepts_the_same_calls(released, ["a=0", "b=1", "d=3", "c=2", "*rest"])
    for broken in (
        ["b=1", "a", ":c=2"],
        ["a", "b=2", ":c=2"],
        ["a", "b", ":c=2"],
        ["a", ":b=1", ":c=2"],
        ["a", "b=1"],
        ["a", "b=1", ":c=2", ":d"],
    ):
        assert not accepts_the_same_calls(released, broken), broken


def test_names_stay_importable_and_take_the_same_arguments(release):
    for place, released in read_json(release / "interface.json")["names"].items():
        module, path = place.split(":")
        value = reduce(getattr, path.split("."), importlib.import_module(module))
        assert released is None or accepts_the_same_calls(released, parameters_of(value)), place


def test_flags_and_config_keys_stay(release):
    snapshot, now = read_json(release / "interface.json"), flags()
    for flag, old in snapshot["flags"].items():
        new = now.pop(flag)
        assert new["default"] == old["default"], flag
        # A flag that took one value may come to take several.
        assert new["values"] in (old["values"], old["values"] or "+"), flag
        assert new["required"] <= old["required"], flag
        assert not new["choices"] or set(new["choices"]) >= set(old["choices"] or [None]), flag
    commands = {flag.split()[0] for flag in snapshot["flags"]}
    assert not [
        flag for flag, new in now.items() if new["required"] and flag.split()[0] in commands
    ]
    keys = config_keys()
    for key, default in snapshot["keys"].items():
        assert default in (keys[key], "..."), key  # a key without a default may gain one


def test_databases_open_whole(release):
    records, txt_db = read_json(release / "records.json"), TxtTokLmdb("txt_db")
    assert {id_: txt_db[id_] for id_ in txt_db.caption_ids} == records["captions"]
    first = records["captions"]["0"]
    assert txt_db.vocabulary.encoder([first["raw"]]) == [first["input_ids"]]
    img_db = DetectFeatLmdb("img_db")
    assert sorted(img_db) == sorted(records["images"])
    for key, arrays in records["images"].items():
        regions = img_db.regions(key, soft_labels=True)
        found = regions.features, regions.boxes, regions.soft_labels
        assert [array.tolist() for array in found] == list(arrays.values())


def test_a_checkpoint_gives_the_released_figures(cli, release):
    data = ["--txt_db", "txt_db", "--img_db", "img_db", "--output_dir", "eval"]
    cli("eval-mlm", "--checkpoint", "run", *data)
    found, expected = (read_json(release / f"eval{s}metrics.json") for s in "/_")
    for condition in ("image", "blind"):
        assert found[condition]["nll"] == pytest.approx(expected[condition]["nll"], abs=1e-5)
    model = uniter.load("run", img_db="img_db")
    assert model.score("a red cat", "0.npz").tokens == ["a", "red", "cat"]


@pytest.mark.skipif(torch.cuda.is_available(), reason="the released weights are a CPU's")
def test_a_half_finished_run_ends_with_the_released_weights(cli, release):
    expected = load_file(release / "final.safetensors")
    assert largest_difference(final_weights(release / "run"), expected) > 1e-3
    assert "Resuming" in cli("pretrain", "--config", "config.json")
    assert largest_difference(final_weights(release / "run"), expected) < 1e-4
    lines = log_without_timing(release / "run"), read_lines(release / "final_metrics.jsonl")
    for line, released in zip(*lines, strict=True):
        names = released.keys() - TIMING
        assert {n: line[n] for n in names} == pytest.approx(
            {n: released[n] for n in names}, abs=1e-4
        )


def test_a_key_that_the_run_lacks_has_its_released_value(release):
    past = PastRun(read_json(release / "run/run.json")["outcome"])
    outcome = outcome_of(load_config("config.json"), world_size=1)
    RunFolder(release / "run").check_same_outcome(past, outcome | {"warmup_steps": 1})
    for key in outcome.keys() - past.outcome.keys():
        with pytest.raises(InputError, match=re.escape(f"{key} was {outcome[key]}, is now other")):
            RunFolder(release / "run").check_same_outcome(past, past.outcome | {key: "other"})
