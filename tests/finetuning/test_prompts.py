import json

import numpy as np
import pytest
import torch

import uniter
from tests.support import final_weights, largest_difference, read_json, read_lines
from uniter.demo.scenes import BACKDROPS
from uniter_data import InputError, Row, TxtTokLmdb, Vocabulary
from uniter_data.datasets.downstream.prompts import Prompt
from uniter_data.storage.json_files import write_json
from uniter_model.downstream.label_words import log_odds

PROMPT = "the {left} beside the {Right} on [MASK]"
HEADER = ("id", "image", "text", "label", "left", "right")


@pytest.fixture(scope="module")
def asked(questions):
    """Tables that keep the two things of each scene as columns."""
    for split in ("train", "val"):
        db = TxtTokLmdb(questions.corpus / f"{split}_db", -1)
        rows = []
        for row in questions.rows(split):
            captions = (db[id_]["raw"].split() for id_ in db.img2txts[f"{row[1]}.npz"])
            words = next(words for words in captions if "beside" in words)
            rows.append([*row, " ".join(words[1:3]), " ".join(words[5:7])])
        questions.prepare(f"asked_{split}", rows, "--keep_columns", "left,right", header=HEADER)
    return questions


def zero_shot(asked, checkpoint, output, prompt=PROMPT, labels=tuple(BACKDROPS)):
    flags = ["--prompt", prompt, "--labels", ",".join(labels)]
    return [*asked.predicting(checkpoint, "asked_val", output), *flags]


def test_a_pretrained_model_classifies_without_training(cli, asked, trained, tmp_path):
    cli(*zero_shot(asked, trained, tmp_path))
    metrics = read_json(tmp_path / "metrics.json")
    assert metrics["accuracy"] > 0.9 > 0.5 > metrics["conditions"]["shuffled"]["accuracy"]
    assert metrics["prompt"] == PROMPT and "majority" not in metrics["conditions"]
    db, model = TxtTokLmdb(asked.folder / "asked_val"), uniter.load(trained, img_db=asked.img_db)
    lines = read_lines(tmp_path / "predictions.jsonl")
    records = [db[line["id"]] for line in lines]
    images = [record["img_fname"] for record in records]
    found = model.predict(records, images, prompt=PROMPT, labels=list(BACKDROPS))
    for line, prediction in zip(lines, found, strict=True):
        assert prediction.probabilities == pytest.approx(line["probabilities"], abs=1e-5)


def test_a_label_scores_the_mean_of_its_tokens_at_as_many_masks(asked, trained):
    model = uniter.load(trained, img_db=asked.img_db)
    image = next(iter(asked.scenes("val")))
    words = {"a": "red", "b": "red circle", "c": "circle red", "d": "the blue star"}
    expected = []
    for own in map(str.split, words.values()):
        guesses = model.fill_mask(f"the {'[MASK] ' * len(own)}beside the sun", image, top_k=999)
        chances = [next(g.probability for g in at if g.token == w) for at, w in zip(guesses, own)]
        expected.append(np.log(chances).mean())
    found = model.predict(
        ["sun", "green square on sand"],
        image,
        prompt="the [mask] beside the {text}",
        labels="a,b,c,d",
        label_words=words,
    )[0]
    assert list(found.probabilities.values()) == pytest.approx(
        torch.tensor(expected).softmax(0).tolist(), abs=1e-5
    )


@pytest.mark.parametrize("name", ["bert-base-cased", "roberta-base", "xlm-roberta-base"])
def test_a_label_takes_the_masks_place_in_every_family(name):
    vocabulary, labels = Vocabulary.load(name), ["red", "turquoise", "dark green"]
    for template in ("A [MASK] {text} .", "[MASK] is the {text}", "{text}: [MASK]."):
        prompt = Prompt(template, labels, {}, vocabulary)
        ids, _ = prompt.filled({"text": "shirt [MASK] {x}"}, 512)
        rows = {len(row.outputs): row for row in prompt.rows(ids, Row(np.zeros(0)))}
        for label, own in zip(labels, prompt.label_ids):
            written = rows[len(own)].input_ids.copy()
            written[rows[len(own)].outputs] = own
            text = template.replace("[MASK]", label).replace("{text}", "shirt [MASK] {x}")
            assert written[1:-1].tolist() == vocabulary.encoder([text])[0]


def test_a_long_text_is_cut_and_the_mask_stays(bert_vocabulary):
    prompt = Prompt("{text} It is [MASK] .", ["good", "very bad"], {}, bert_vocabulary)
    ids, is_cut = prompt.filled({"text": "word " * 300}, 32)
    rows = prompt.rows(ids, Row(np.zeros(0)))
    assert is_cut and 26 < len(rows[-1].input_ids) <= 32
    assert bert_vocabulary.decode(ids).endswith("It is [MASK].")


def test_log_odds_give_back_the_softmax():
    scores = torch.tensor([[0.0, -1, -30], [-2, -2, -2]])
    torch.testing.assert_close(log_odds(scores).sigmoid(), scores.softmax(1))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"prompt": "the {left} on"}, "has no [MASK]"),
        ({"prompt": "[MASK] on [MASK]"}, "has 2 [MASK]"),
        ({"prompt": "the {left on [MASK]"}, "stray brace"),
        ({"prompt": "the {colour} on [MASK]"}, "only {left}, {right}, {text}. Keep a column"),
        ({"prompt": "{label} on [MASK]"}, "there is no {label}"),
        ({"labels": ["sand", "sand"]}, "the same words as 'sand'"),
        ({"labels": ["sand", "雪"]}, "does not know"),
        ({"labels": ["sand"]}, "at least two"),
        ({"labels": ["[sand", "clay]"]}, "no JSON list"),
        ({"labels": ["Sand", "clay"]}, "--labels has 'Sand'"),
    ],
)
def test_a_wrong_prompt_is_refused(refused, asked, trained, tmp_path, changes, message):
    assert message in refused(*zero_shot(asked, trained, tmp_path / "out", **changes))
    assert not (tmp_path / "out").exists()


def test_what_a_prompt_needs_is_named(refused, asked, trained, finetuned, tmp_path):
    predicting = asked.predicting(trained, "asked_val", tmp_path)
    assert "--labels" in refused(*predicting, "--prompt", PROMPT)
    assert "--prompt" in refused(*predicting, "--labels", "sand", "clay")
    assert "no prompt" in refused(*zero_shot(asked, trained, tmp_path), "--task", "nlvr2")
    for words, message in (('{"snow": "sand"}', "same words"), ('{"sno": "a"}', "'snow'?")):
        assert message in refused(*zero_shot(asked, trained, tmp_path), "--label_words", words)
    assert "word head is stale" in refused(*zero_shot(asked, finetuned, tmp_path))
    with pytest.raises(InputError, match="pass a dict"):
        uniter.load(trained).predict("sand", prompt=PROMPT, labels=["sand", "clay"])


def test_fine_tuning_goes_on_from_the_prompt(cli, refused, signal_at, asked, trained, tmp_path):
    """With labels of two lengths, at a static shape too, and across a stop."""
    keys = {"checkpoint": str(trained), "num_train_steps": 12, "learning_rate": 1e-3, "dropout": 0}
    keys |= {"prompt": PROMPT, "label_words": {"snow": "white snow"}, "log_steps": 1}
    runs = {name: tmp_path / name for name in ("whole", "stopped", "static")}
    configs = {n: asked.config(run, "asked_train", "asked_val", **keys) for n, run in runs.items()}
    cli("finetune", "--config", configs["whole"])
    cli("finetune", "--config", configs["static"], "--static_shapes")
    signal_at(5)
    cli("finetune", "--config", configs["stopped"])
    assert "prompt" in refused("finetune", "--config", configs["stopped"], "--prompt", "on [MASK]")
    cli("finetune", "--config", configs["stopped"])
    whole, stopped, static = map(final_weights, runs.values())
    assert largest_difference(whole, stopped) == 0 and largest_difference(whole, static) < 1e-4
    assert not any(name.startswith("task_heads") for name in whole)
    assert read_lines(runs["whole"] / "metrics.jsonl")[0]["accuracy"] > 0.6  # a new head has 0.17
    cli(*asked.predicting(runs["whole"], "asked_val", tmp_path / "predicted"))
    assert read_json(tmp_path / "predicted/metrics.json")["accuracy"] > 0.9
    renamed = "--label_words", '{"clay": "red clay"}'
    cli(*asked.predicting(runs["whole"], "asked_val", tmp_path / "predicted"), *renamed)
    words = read_json(tmp_path / "predicted/metrics.json")["label_words"]
    assert words == {"snow": "white snow", "clay": "red clay"}


def test_the_prompt_reaches_datasets_that_are_spelled_out(cli, refused, asked, tmp_path):
    entry = {"db": str(asked.folder / "asked_train"), "img": str(asked.img_db), "tasks": "classify"}
    config = asked.config(tmp_path / "run", "asked_train", "asked_val", num_train_steps=2)
    cli("finetune", "--config", config, "--train_datasets", json.dumps([entry]), "--prompt", PROMPT)
    described = read_json(tmp_path / "run/checkpoints/step_2/config.json")
    assert described["tasks"]["classify"]["prompt"] == PROMPT
    # It began from random weights, so it knows its labels' words and no others.
    other_words = zero_shot(asked, tmp_path / "run", tmp_path / "out", labels=["red", "blue"])
    assert "never learnt to fill a mask" in refused(*other_words)
    repeat = "--config", tmp_path / "run/run.json", "--output_dir", tmp_path / "again"
    cli("finetune", *repeat, "--prompt", "on [MASK]")
    assert "on [MASK]" in (tmp_path / "again/checkpoints/step_2/config.json").read_text()


def test_two_prompts_are_not_pooled_as_seeds(cli, asked, trained, tmp_path):
    for seed, prompt in enumerate((PROMPT, "on [MASK]")):
        cli(*zero_shot(asked, trained, tmp_path / str(seed), prompt))
        metrics = tmp_path / f"{seed}/metrics.json"
        write_json(metrics, read_json(metrics) | {"seeds": [seed]})
    cli("compare", tmp_path / "0", tmp_path / "1", "--output_dir", tmp_path / "out")
    assert (tmp_path / "out/differences.csv").is_file()


def test_labels_are_read_as_they_are_typed(cli, asked, trained, tmp_path):
    for typed in (["sand,clay"], ["sand", "clay"], ['["sand", "clay"]'], ["sand, clay,"]):
        cli(
            *asked.predicting(trained, "asked_val", tmp_path),
            "--prompt",
            PROMPT,
            "--labels",
            *typed,
        )
        assert read_json(tmp_path / "metrics.json")["labels"] == ["clay", "sand"]
    found = uniter.load(trained, img_db=asked.img_db).predict(
        images=next(iter(asked.scenes("val"))),
        prompt="on [MASK]",
        labels=[0, "a, b"],
        label_words={0: "sand", "a, b": "clay"},
    )
    assert found.probabilities.keys() == {"0", "a, b"}


def test_vqa_takes_a_prompt(cli, asked, trained, tmp_path):
    table = asked.folder / "asked_val.csv"
    data = ["--img_db", asked.img_db, "--tokenizer", asked.corpus / "train_db/tokenizer"]
    data += ["--keep_columns", "left,right", "--min_count", 1, "--output_dir", tmp_path / "db"]
    cli("prepare-task", "vqa", table, *data)
    before = asked.predicting(trained, tmp_path / "db", tmp_path / "before")
    cli(*before, "--task", "vqa", "--prompt", PROMPT, "--labels", *reversed(BACKDROPS))
    missing = asked.predicting(trained, tmp_path / "db", tmp_path / "missing")
    said = cli(*missing, "--task", "vqa", "--prompt", PROMPT, "--labels", "sand,clay")
    assert "have no answer among --labels" in said
    keys = {"task": "vqa", "checkpoint": str(trained), "prompt": PROMPT, "num_train_steps": 3}
    cli("finetune", "--config", asked.config(tmp_path / "run", tmp_path / "db", None, **keys))
    cli("export", "--checkpoint", tmp_path / "run", "--output_dir", tmp_path / "exported")
    cli(*asked.predicting(tmp_path / "exported", tmp_path / "db", tmp_path / "after"))
    for name in ("before", "after"):
        assert read_json(tmp_path / name / "metrics.json")["acc"] > 0.85


def test_several_labels_learn_through_a_prompt(cli, asked, trained, tmp_path):
    rows = asked.rows("train", lambda words: ";".join(words & {"clay", "snow", "sand"}))
    asked.prepare("several", rows, "--multi_label")
    keys = {"checkpoint": str(trained), "prompt": "on [MASK]", "num_train_steps": 60}
    cli("finetune", "--config", asked.config(tmp_path / "run", "several", "several", **keys))
    assert uniter.Run(tmp_path / "run").metrics["val/data/classify/macro_f1"] > 0.7
