"""Figures mean what they seem to."""

import csv

import pytest

import uniter
from tests.defaults.conftest import datasets
from tests.prepare.support import write
from tests.support import logged, read_json, write_captions
from uniter.checkpoints.folder import checkpoints_of, step_of
from uniter.checkpoints.locate import read_checkpoint
from uniter_data import TokenBucketSampler, TxtTokLmdb

pytestmark = pytest.mark.slow


def test_only_seeds_of_one_recipe_are_pooled(cli, refused, train, on_val, corpus, tmp_path):
    first, second = (train(f"seed{seed}", seed=seed, save_steps=1) for seed in (1, 2))
    command = ["eval-mlm", *on_val(), "--checkpoint"]
    assert "update was 1, is now 2" in refused(*command, *checkpoints_of(first))
    assert "learning_rate" in refused(*command, first, train("other", seed=3, learning_rate=0.1))
    cli(*command, first, second)
    figures = read_json(tmp_path / "out/metrics.json")["image"]
    assert figures["checkpoints"] == [str(checkpoints_of(run)[-1]) for run in (first, second)]
    assert (figures["txt_db"], figures["img_db"]) == (
        str(corpus / "val_db"),
        str(corpus / "img_db"),
    )


def test_only_like_figures_share_a_column(cli, train, tmp_path):
    def filled_columns(*runs):
        cli("compare", *runs, "--output_dir", tmp_path / "compared")
        with (tmp_path / "compared/runs.csv").open(encoding="utf-8-sig") as file:
            rows = list(csv.DictReader(file))
        return [
            [n for n in row if n.startswith("val/") and n.endswith("/loss") and row[n]]
            for row in rows
        ]

    usual, dense = train("usual"), train("dense", mlm_prob=0.6)
    own_rate = train("own_rate", val_mlm_prob=0.6)
    targets = [logged(run, "val")[-1]["targets"] for run in (usual, dense, own_rate)]
    assert targets[0] == targets[1] < targets[2] / 2
    assert filled_columns(usual, dense) == [["val/scenes/mlm/loss"]] * 2
    assert filled_columns(usual, own_rate) == [
        [f"val/scenes/mlm (mlm_prob {rate})/loss"] for rate in (0.15, 0.6)
    ]


@pytest.fixture
def finetune(cli, questions, tmp_path):
    def run(name="run", **keys):
        cli("finetune", "--config", questions.config(tmp_path / name, **keys))
        return uniter.Run(tmp_path / name)

    return run


@pytest.fixture(scope="module")
def contrary(questions):
    """Validation questions with wrong labels, on which learning makes a model worse."""
    rows = questions.rows("val")
    labels = sorted({row[3] for row in rows})
    questions.prepare("contrary", [[*row[:3], labels[labels.index(row[3]) - 1]] for row in rows])
    return "contrary"


def test_a_runs_metrics_are_its_best_checkpoints(finetune, contrary, trained):
    run = finetune(val=contrary, checkpoint=str(trained), num_train_steps=40, valid_steps=2)
    accuracies = [line["accuracy"] for line in logged(run.path, "val")]
    assert run.metrics["val/data/classify/accuracy"] == max(accuracies) > accuracies[-1]


def test_scores_on_other_data_do_not_compete(finetune, contrary, questions, trained):
    keys = {"checkpoint": str(trained), "valid_steps": 20, "decay": "constant"}
    tested = finetune(num_train_steps=40, test_txt_db=str(questions.folder / "val"), **keys)
    assert tested.metrics["val/data/classify/accuracy"] > 0.5 and "test/accuracy" in tested.metrics
    run = finetune(val=contrary, num_train_steps=42, **keys)
    assert step_of(read_checkpoint(run.path).path) == 42
    assert run.metrics["val/data/classify/accuracy"] < 0.5
    assert "test/accuracy" not in run.metrics and not (run.path / "test/metrics.json").exists()


def test_a_blind_control_has_the_same_rows_in_each_update(finetune, train):
    def examples(run):
        return [(line["step"], line["examples"]) for line in logged(run)]

    keys = {"num_train_epochs": 1, "log_steps": 1}
    assert examples(finetune("blind", blind=True, **keys).path) == examples(finetune(**keys).path)
    sighted, blind = (
        train(t, tasks=[t], log_steps=1, num_train_steps=6) for t in ("mlm", "blind_mlm")
    )
    assert examples(blind) == examples(sighted)


def test_retrieval_is_scored_with_the_trained_head(cli, on_val, trained, corpus, tmp_path):
    run = uniter.finetune(
        task="retrieval",
        checkpoint=trained,
        output_dir=tmp_path / "run",
        train_txt_db=corpus / "train_db",
        train_img_db=corpus / "img_db",
        num_train_steps=20,
        learning_rate=3e-3,
        n_workers=0,
    )
    cli("predict", "--checkpoint", run.path, *on_val("predicted"))
    cli("eval-retrieval", "--checkpoint", run.path, *on_val("ranked"))
    predicted, ranked = (
        read_json(tmp_path / name / "metrics.json") for name in ("predicted", "ranked")
    )
    for way, prefix in (("image_retrieval", "img"), ("text_retrieval", "txt")):
        assert ranked[way] == {
            f"r{k}": pytest.approx(predicted[f"{prefix}_r{k}"]) for k in (1, 5, 10)
        }


def test_a_perfect_model_with_an_uncased_tokenizer_scores_100(cli, train, tmp_path):
    file = write(tmp_path / "pairs.tsv", "x\ty\n" + "who\tThe Dog's name is René, Sir.\n" * 8)
    run = train(
        model_config="tiny",
        tokenizer="bert-base-uncased",
        train_datasets=[{"db": str(file), "tasks": "seq2seq"}],
        val_datasets=[],
        num_train_steps=40,
        pool_unseen_tokens=True,
    )
    printed = cli("generate", "--checkpoint", run, "--task", "seq2seq", "--input", file)
    assert printed.count("100.0") == 2, printed


def test_captions_are_kept_up_to_the_models_positions(cli, make_config, tmp_path):
    db = write_captions(tmp_path / "db", [([7] * length, "0.npz") for length in (5, 61, 62, 63)])
    data = [{"name": "long", "db": str(db), "tasks": "blind_mlm"}]
    printed = cli(
        "pretrain", "--config", make_config(train_datasets=data, val_datasets=[], num_train_steps=1)
    )
    assert "long/blind_mlm: 3 examples" in printed and "1 captions longer" in printed
    assert len(TxtTokLmdb(db)) == 1


@pytest.mark.parametrize("names", [("HOROVOD_RANK", "HOROVOD_SIZE"), ("RANK", "WORLD_SIZE")])
def test_a_sampler_takes_the_launchers_rank(monkeypatch, names):
    shares = []
    monkeypatch.setenv(names[1], "2")
    for rank in "01":
        monkeypatch.setenv(names[0], rank)
        shares.append({index for batch in TokenBucketSampler([6] * 64, 64, 64) for index in batch})
    assert len(shares[0]) == 32 and shares[0] | shares[1] == set(range(64))


def test_one_run_mixes_mlm_with_classify(train, questions, corpus):
    mixed = {
        f"{split}_datasets": [
            *datasets(corpus / f"{split}_db", corpus / "img_db"),
            datasets(questions.folder / split, corpus / "img_db", "classify")[0]
            | {"name": "asked"},
        ]
        for split in ("train", "val")
    }
    run = train(num_train_steps=60, valid_steps=10, **mixed)
    for task in ("mlm", "classify"):
        first, *_, last = logged(run, "val", task=task)
        assert last["loss"] < first["loss"]
    model = uniter.load(run, img_db=corpus / "img_db")
    assert model.predict("the on", next(iter(model.runner.images.img_db))).label


@pytest.mark.parametrize("tasks", [("mlm", "classify"), ("classify", "mlm"), ("itm", "classify")])
def test_mixed_tasks_share_a_table_with_unlabelled_rows(cli, make_config, questions, corpus, tasks):
    rows = [[*row[:3], row[3] if n % 3 else ""] for n, row in enumerate(questions.rows("train"))]
    data = datasets(questions.prepare("in_part", rows), corpus / "img_db", *tasks)
    config = make_config(train_datasets=data, val_datasets=[], num_train_steps=10)
    printed = cli("pretrain", "--config", config)
    assert all(f"scenes/{task}: 200 examples" in printed for task in tasks)
