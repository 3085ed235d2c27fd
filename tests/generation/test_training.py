import random
import shutil

import pytest

import uniter
from examples.finetune_gpt2 import finetune
from tests.generation.test_bert_shards import write_shards
from tests.support import PRETRAIN, final_weights, largest_difference, launch, logged, read_lines
from uniter.demo.scenes import COLOURS
from uniter.inference.text_metrics import nli_metrics, text_metrics

pytestmark = pytest.mark.slow


def write_reversals(path, sequences):
    path.write_text(
        "X,y\n" + "".join(f"{' '.join(s)},{' '.join(reversed(s))}\n" for s in sequences)
    )
    return str(path)


@pytest.fixture
def reversals(tmp_path):
    """A training file, and one of 200 sequences that it does not hold."""
    generator = random.Random(0)
    sequences = list(
        dict.fromkeys(
            tuple(generator.choices(list(COLOURS), k=generator.randint(3, 5))) for _ in range(5000)
        )
    )
    return write_reversals(tmp_path / "train.csv", sequences[200:]), write_reversals(
        tmp_path / "test.csv", sequences[:200]
    )


def write_nli(path):
    labels = ["entailment", "neutral", "contradiction"]
    path.write_text(
        "sentence1\tsentence2\tgold_label\n"
        + "".join(f"a\t{n}\t{labels[n % 3]}\n" for n in range(9))
    )
    return str(path)


def train(cli, make_config, corpus, train_dataset, val_dataset, steps, **options):
    options = {
        "dropout": 0,
        "learning_rate": 6e-3,
        "log_steps": 100,
        "num_train_steps": steps,
        **options,
    }
    tokenizer = str(corpus / "val_db/tokenizer")
    cli(
        "pretrain",
        "--config",
        make_config(
            train_datasets=[train_dataset],
            val_datasets=[val_dataset],
            tokenizer=tokenizer,
            **options,
        ),
    )


def share_exact(path):
    lines = read_lines(path)
    return sum(line["generated"] in line["references"] for line in lines) / len(lines)


@pytest.mark.long
def test_seq2seq_reverses_unseen_sequences(cli, make_config, corpus, reversals, tmp_path):
    train(cli, make_config, corpus, *({"db": path, "tasks": "seq2seq"} for path in reversals), 700)
    flags = ["--checkpoint", tmp_path / "run"]
    cli(
        "generate",
        *flags,
        "--task",
        "seq2seq",
        "--input",
        reversals[1],
        "--output",
        tmp_path / "out.jsonl",
    )
    exact = share_exact(tmp_path / "out.jsonl")
    assert exact >= 0.95 and exact == logged(tmp_path / "run", "val")[-1]["exact_match"]
    assert cli("generate", *flags, "--text", "red blue pink green") == "green pink blue red\n"


def test_region_captions_describe_the_right_object(cli, refused, make_config, corpus, tmp_path):
    dataset = {"img": str(corpus / "img_db"), "tasks": "region_caption"}
    train(
        cli,
        make_config,
        corpus,
        *(dataset | {"db": str(corpus / f"{s}_regions.json")} for s in ("train", "val")),
        300,
    )
    flags = ["--checkpoint", tmp_path / "run", "--img_db", corpus / "img_db"]
    cli(
        "generate",
        *flags,
        "--task",
        "region_caption",
        "--input",
        corpus / "val_regions.json",
        "--output",
        tmp_path / "out.jsonl",
    )
    assert share_exact(tmp_path / "out.jsonl") >= 0.9
    lines = read_lines(tmp_path / "out.jsonl")[:2]
    boxes = [(x1, y1, x2 - x1, y2 - y1) for x1, y1, x2, y2 in (line["box"] for line in lines)]
    model = uniter.load(tmp_path / "run", img_db=corpus / "img_db")
    assert model.generate(images="val_0000", boxes=boxes) == [line["generated"] for line in lines]
    assert "outside its image" in refused(
        "generate", *flags, "--image", "val_0000", "--box", 0.8, 0, 0.5, 0.5
    )


def test_captions_need_their_own_image(cli, make_config, corpus, tmp_path):
    dataset = {"img": str(corpus / "img_db"), "tasks": "caption"}
    train(
        cli,
        make_config,
        corpus,
        *(dataset | {"db": str(corpus / f"{s}_db")} for s in ("train", "val")),
        300,
    )
    flags = [
        "--checkpoint",
        tmp_path / "run",
        "--img_db",
        corpus / "img_db",
        "--txt_db",
        corpus / "val_db",
    ]
    own, shuffled = (
        float(cli("generate", *flags, *more).split()[-2]) for more in ([], ["--shuffled"])
    )
    assert own > shuffled + 20


def test_metrics():
    # CIDEr is 1,000 for a perfect match, and is averaged over a text's references.
    assert text_metrics(
        [("a b c d.", ["x", "a b c d ."]), ("e f g h", ["e f g h"])]
    ) == pytest.approx({"bleu": 100, "cider": 750, "exact_match": 1})
    results = [
        ("neutral", ["neutral"]),
        ("maybe", ["neutral"]),
        ("neutral", ["entailment"]),
        ("neutral", ["neutral"]),
    ]
    assert nli_metrics(results) == {"accuracy": 0.5, "valid_labels": 0.75, "majority_class": 0.75}


@pytest.mark.long
def test_all_sources_mix_and_resume_on_both_engines(
    horovod, cli, make_config, corpus, reversals, tmp_path
):
    img = str(corpus / "img_db")
    datasets = [
        {"db": str(corpus / "val_db"), "img": img, "tasks": ["mlm", "caption"]},
        {"db": str(corpus / "val_regions.json"), "img": img, "tasks": "region_caption"},
        {"db": reversals[1], "tasks": "seq2seq"},
        {"db": write_nli(tmp_path / "nli.tsv"), "tasks": "nli"},
        {"db": str(write_shards(tmp_path / "shards")), "tasks": "bert"},
    ]
    options = {
        "train_datasets": datasets,
        "val_datasets": datasets,
        "save_steps": 10,
        "learning_rate": 1e-3,
    }
    cli("pretrain", "--config", make_config("whole", gradient_accumulation_steps=2, **options))
    assert len({line["task"] for line in logged(tmp_path / "whole")}) == 6
    for kind in ("horovodrun", "torchrun"):
        run = shutil.copytree(
            tmp_path / "whole", tmp_path / kind, ignore=shutil.ignore_patterns("step_[23]0")
        )
        assert (
            "Resuming" in launch(kind, 2, PRETRAIN, "--config", make_config(kind, **options)).stdout
        )
        assert largest_difference(final_weights(run), final_weights(tmp_path / "whole")) < 1e-5


@pytest.mark.long
def test_the_batches_fine_tune_distilgpt2(tmp_path):
    pairs = write_reversals(tmp_path / "pairs.csv", [("red", "blue"), ("pink", "green", "red")])
    for losses in finetune(pairs, write_nli(tmp_path / "nli.tsv"), steps=4).values():
        assert losses[-1] < 0.8 * losses[0]


def test_the_tokenizer_outlives_the_checkpoint_that_it_came_from(
    cli, make_config, trained, tmp_path
):
    datasets = [{"db": str(write_shards(tmp_path / "shards")), "tasks": "bert"}]
    options = {
        "checkpoint": str(trained),
        "val_datasets": [],
        "save_steps": 1,
        "keep_checkpoints": 1,
    }
    for steps in (1, 4):
        cli(
            "pretrain",
            "--config",
            make_config(train_datasets=datasets, num_train_steps=steps, **options),
        )
    assert uniter.load(tmp_path / "run").score("red").tokens == ["red"]
