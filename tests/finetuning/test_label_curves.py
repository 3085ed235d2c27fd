import csv
import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support import final_weights, largest_difference, opened, read_json
from uniter.demo.scenes import BACKDROPS
from uniter_data import TxtTokLmdb
from uniter_data.datasets.shares import in_kept_order, keep_share


@given(st.lists(st.sets(st.integers(0, 5), max_size=2), min_size=1, max_size=30), st.integers(0, 9))
def test_every_class_comes_as_early_as_it_can(of_units, seed):
    classes = {str(number): own for number, own in enumerate(of_units)}
    order, everything = in_kept_order(classes, seed), set().union(*of_units)
    assert sorted(order) == sorted(classes)
    assert order == in_kept_order(dict(reversed(classes.items())), seed)
    for count in range(len(order) + 1):
        kept = set().union(*(classes[unit] for unit in order[:count]))
        assert len(kept) >= min(count, len(everything))


def test_a_share_keeps_whole_images_and_lies_within_a_larger_one(corpus):
    def kept(share, seed):
        txt_db = TxtTokLmdb(corpus / "train_db", -1)
        keep_share([txt_db], share, seed)
        assert len(txt_db) == 2 * len(txt_db.image_index[0]) == round(600 * share)
        return set(txt_db.caption_ids)

    assert kept(0.01, 1) < kept(0.1, 1) < kept(0.5, 1) != kept(0.5, 2)


def test_the_least_share_has_two_labelled_images_and_some_of_each_database(corpus):
    train, val = (TxtTokLmdb(corpus / f"{split}_db", -1) for split in ("train", "val"))
    labelled = {*list(train.img2txts)[:50], next(iter(val.img2txts))}
    keep_share([train, val], 1e-4, 1, lambda row: () if row["img_fname"] in labelled else None)
    kept = [{db[id_]["img_fname"] for id_ in db.caption_ids} for db in (train, val)]
    assert all(kept) and 2 <= sum(map(len, kept)) <= 3 and set.union(*kept) <= labelled


def test_a_share_too_small_for_the_classes_still_validates(cli, questions, tmp_path):
    config = questions.config(tmp_path / "run", train_fraction=0.01, num_train_steps=2)
    said = cli("finetune", "--config", config)
    assert "keeps 3 of 300 images" in said and "too few for 3 of the classes" in said
    described = read_json(tmp_path / "run/checkpoints/step_2/config.json")
    assert described["tasks"]["classify"]["labels"] == sorted(BACKDROPS)


def curve(questions, trained, folder, *flags):
    return [
        *("label-curve", "--input", questions.folder / "train.csv", "--checkpoint", trained),
        *("--train_img_db", questions.img_db, "--output_dir", folder, "--n_workers", 0),
        *("--fractions", 0.05, 0.5, "--seeds", 1, 2, "--epochs", 3, "--train_batch_size", 448),
        *("--report_to", "none", *flags),
    ]


@pytest.mark.slow
def test_one_command_draws_the_curve_and_goes_on_after_a_stop(
    cli, refused, signal_at, browser, questions, trained, tmp_path
):
    flags = "--prompt", "the red star beside the blue sun on [MASK]", "--learning_rate", 1e-3
    command = curve(questions, trained, tmp_path, *flags)
    signal_at(5)
    assert "same command" in refused(*command, status=1)
    first = final_weights(tmp_path / "pretrained-0.05-seed1")
    said = cli(*command)
    assert said.count("finished already") == 4 and said.count("Resuming") == 1
    assert largest_difference(first, final_weights(tmp_path / "pretrained-0.05-seed1")) == 0
    with (tmp_path / "compared/sweep.csv").open() as file:
        rows = [row for row in csv.DictReader(file) if row["figure"] == "test/accuracy"]
    points = {(row["line"], row["value"]): row for row in rows}
    assert points.keys() == {(n, x) for n in ("from run", "from scratch") for x in ("0.05", "0.5")}
    runs = [tmp_path / f"scratch-0.5-seed{seed}/test/metrics.json" for seed in (1, 2)]
    low, high = sorted(read_json(file)["accuracy"] for file in runs)
    point = points["from scratch", "0.5"]
    assert [float(point[n]) for n in ("lowest", "mean", "highest")] == pytest.approx(
        [low, (low + high) / 2, high]
    )
    assert float(points["from run", "0.05"]["lowest"]) > high
    split = (tmp_path / "data/test/data.mdb").read_bytes()
    other = tmp_path / "scratch-0.5-seed1"
    for changed in (("--test_fraction", 0.5), ("--checkpoint", other), ("--baseline", other)):
        assert f"began with another {changed[0]}" in refused(*command, *changed)
    assert (tmp_path / "data/test/data.mdb").read_bytes() == split
    page = opened(browser, tmp_path / "compared/report.html", 1000)
    assert page.get_by_alt_text("test/accuracy by train_fraction").count() == 1


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--seed", 1], "--seeds"),
        (["--fractions", 10], "train_fraction is 10"),
        (["--test_txt_db", "other"], "takes the place of"),
        (["--checkpoint", "absent"], "absent"),
        (["--baseline", "absent"], "absent"),
    ],
)
def test_a_wrong_curve_writes_nothing(refused, questions, trained, tmp_path, flags, message):
    assert message in refused(*curve(questions, trained, tmp_path / "curve", *flags))
    assert not (tmp_path / "curve").exists()


def test_a_curve_keeps_databases_that_it_did_not_write(refused, questions, trained, tmp_path):
    shutil.copytree(questions.corpus / "val_db", tmp_path / "data/train")
    assert "so it is kept" in refused(*curve(questions, trained, tmp_path))
    assert len(TxtTokLmdb(tmp_path / "data/train")) == len(TxtTokLmdb(questions.corpus / "val_db"))


def test_the_scratch_runs_train_every_weight(cli, questions, trained, tmp_path):
    flags = "--fractions", 0.05, "--seeds", 1, "--epochs", 1, "--freeze", "embeddings"
    cli(*curve(questions, trained, tmp_path, *flags))
    records = (read_json(tmp_path / f"{n}-0.05-seed1/run.json") for n in ("pretrained", "scratch"))
    assert [record["config"]["freeze"] for record in records] == [["embeddings"], []]
