"""Tokenizers and checkpoints as people have them."""

import argparse
import json

import pytest
import torch
import transformers
from tokenizers import BertWordPieceTokenizer, ByteLevelBPETokenizer

import uniter
from tests.prepare.support import captions_table, records_of, write
from tests.support import write_json
from uniter_data import TxtTokLmdb, Vocabulary

pytestmark = pytest.mark.slow

SPECIAL = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
WORDS = [*SPECIAL, "a", "the", "red", "brown", "dog", "cat", "runs", "sits", "."]
SIZE = {
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "intermediate_size": 64,
}


def tiny_bert(words=WORDS):
    torch.manual_seed(0)
    config = transformers.BertConfig(vocab_size=len(words), initializer_range=0.3, **SIZE)
    return transformers.BertForMaskedLM(config).eval()


def best_guess(bert, ids):
    probability, id_ = bert(torch.tensor([ids])).logits[0, ids.index(4)].softmax(0).max(0)
    return int(id_), pytest.approx(probability.item(), abs=1e-4)


def our_guess(text, *where):
    ((guess,),) = uniter.load(*where).fill_mask(text, top_k=1)
    return guess.id, guess.probability


@pytest.fixture
def tokenized(cli, tmp_path):
    def run(tokenizer, text):
        table, output = captions_table(tmp_path / "t.csv", [("1.jpg", text)]), tmp_path / "db"
        cli("prepare-text", table, "--tokenizer", tokenizer, "--output_dir", output, "--overwrite")
        ids = records_of(output)["0"]["input_ids"]
        assert TxtTokLmdb(output).vocabulary.encoder([text]) == [ids], "as it is stored"
        return ids

    return run


def test_an_added_special_token_keeps_its_id(tokenized, tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained("bert-base-cased")
    tokenizer.add_special_tokens({"additional_special_tokens": ["[PERSON]"]})
    tokenizer.save_pretrained(tmp_path / "own")
    assert tokenized(tmp_path / "own", "[PERSON] walks a dog.") == [28996, 7104, 170, 3676, 119]
    assert 103 not in tokenized(tmp_path / "own", "a [MASK] dog")


def test_a_vocabulary_that_states_no_case_shows_it(tokenized, bert_vocabulary, tmp_path):
    vocab = bert_vocabulary.tokenizer.get_vocab()
    file = write(tmp_path / "cased/vocab.txt", "\n".join(sorted(vocab, key=vocab.get)) + "\n")
    transformers.BertConfig(vocab_size=len(vocab)).save_pretrained(file.parent)
    for name in (file.parent, file):
        assert tokenized(name, "A café in Paris.") == [138, 20583, 1107, 2123, 119]
    write_json(file.with_name("tokenizer_config.json"), {"do_lower_case": True})
    assert tokenized(file.parent, "A dog") == [170, 3676]
    lower = write(tmp_path / "lower/vocab.txt", "\n".join([*WORDS, "café"]))
    assert tokenized(lower.parent, "A Café") == [5, 14]


def test_a_tokenizer_of_ones_own_in_each_form_that_it_saves(tokenized, tmp_path):
    text = "a red dog runs."
    for family, special in (
        (BertWordPieceTokenizer, SPECIAL),
        (ByteLevelBPETokenizer, ["<pad>", "<unk>", "<s>", "</s>", "<mask>"]),
    ):
        tokenizer, folder = family(), tmp_path / family.__name__
        tokenizer.train_from_iterator([text] * 3, special_tokens=special, show_progress=False)
        for name in ("whole", "vocab"):
            (folder / name).mkdir(parents=True)
        tokenizer.save(str(folder / "whole/tokenizer.json"))
        tokenizer.save_model(str(folder / "vocab"))
        for name in ("whole/tokenizer.json", "whole", "vocab"):
            assert (
                tokenized(folder / name, text)
                == tokenizer.encode(text, add_special_tokens=False).ids
            )
            vocabulary = TxtTokLmdb(tmp_path / "db").vocabulary
            assert (vocabulary.cls, vocabulary.sep, vocabulary.mask) == (2, 3, 4)


def test_a_tokenizer_without_a_fast_form_goes_all_the_way(cli, tokenized, tmp_path):
    words, folder = SPECIAL + sorted(set("犬が公園で走る。")), tmp_path / "model"
    bert = tiny_bert(words)
    bert.save_pretrained(folder)
    vocab = write(folder / "vocab.txt", "\n".join(words) + "\n")
    kinds = {"word_tokenizer_type": "basic", "subword_tokenizer_type": "character"}
    tokenizer = transformers.BertJapaneseTokenizer(str(vocab), **kinds)
    tokenizer.save_pretrained(folder)
    masked = "犬が[MASK]で走る。"
    assert our_guess(masked, folder) == best_guess(bert, tokenizer(masked).input_ids)
    assert tokenized(folder, "犬が公園で走る。") == tokenizer("犬が公園で走る。").input_ids[1:-1]
    assert 4 not in Vocabulary.load(folder).encoder([masked])[0]
    data = json.dumps({"db": str(tmp_path / "db"), "tasks": "blind_mlm"})
    flags = ["--num_train_steps", 1, "--n_workers", 0, "--output_dir", tmp_path / "run"]
    cli("pretrain", "--checkpoint", folder, "--train_datasets", data, *flags)
    assert uniter.load(tmp_path / "run").score("犬が走る").tokens == list("犬が走る")
    cli(
        "eval-mlm",
        "--checkpoint",
        tmp_path / "run",
        "--txt_db",
        tmp_path / "db",
        "--output_dir",
        tmp_path / "eval",
    )


def test_old_sharded_and_wrapped_checkpoints(refused, tmp_path):
    bert, text = tiny_bert(), "a [MASK] dog"
    expected, weights = best_guess(bert, [2, 5, 4, 9, 3]), bert.state_dict()
    vocab = write(tmp_path / "old/vocab.txt", "\n".join(WORDS) + "\n")
    config = write_json(tmp_path / "old/config.json", SIZE | {"vocab_size": len(WORDS)})
    torch.save(weights, tmp_path / "old/pytorch_model.bin")
    assert our_guess(text, tmp_path / "old") == expected

    bert.save_pretrained(tmp_path / "sharded", max_shard_size="20KB")
    write(tmp_path / "sharded/vocab.txt", vocab.read_text())
    assert len(list(tmp_path.glob("sharded/*.safetensors"))) > 1
    assert our_guess(text, tmp_path / "sharded") == expected

    def under(prefix, state=weights):
        return {prefix + name: tensor for name, tensor in state.items()}

    average = {name: 2 * tensor for name, tensor in weights.items()}
    for content in (
        {"model": weights, "iter_num": 5, "args": argparse.Namespace(lr=1)},
        {"model": under("_orig_mod."), "best_val_loss": torch.tensor(2.0), "ema": average},
        {"state_dict": under("model."), "optimizer": {"state": {0: {"step": torch.ones(1)}}}},
        {"net": under("module.encoder._orig_mod.")},
    ):
        torch.save(content, tmp_path / "saved.ckpt")
        assert our_guess(text, tmp_path / "saved.ckpt", config, vocab) == expected
    torch.save({"student": weights, "teacher": average}, tmp_path / "two.pt")
    message = refused(
        "fill-mask", text, "--checkpoint", tmp_path / "two.pt", "--model_config", config
    )
    assert "'student' and 'teacher'" in message


@pytest.mark.parametrize(
    "name",
    ["bert-base-multilingual-cased", "FacebookAI/roberta-base", "FacebookAI/xlm-roberta-base"],
)
def test_a_mask_stands_exactly_in_a_words_place(trained, name):
    runner = uniter.load(trained).runner
    runner.vocabulary, runner.check = Vocabulary.load(name), lambda row: None
    cases = [
        ("Two children play in the park.", "park"),
        ("The dog's bowl, and more", "dog"),
        ("The dog runs", "The"),
        ("The dog runs", "runs"),
        ("a (red) kite", "red"),
        *([("一只狗在公园里跑。", "公园")] if "xlm" in name else []),
    ]
    for sentence, word in cases:
        (ids,) = runner.vocabulary.encoder([sentence])
        shown = runner.vocabulary.shown(ids)
        ids[shown.index(word)] = runner.vocabulary.mask
        assert runner.sentence(sentence.replace(word, "[MASK]"), None, with_masks=True).ids == ids


def test_byte_level_tokens_are_shown_as_text():
    vocabulary, text = Vocabulary.load("FacebookAI/roberta-base"), "A café, 犬 dog"
    (ids,) = vocabulary.encoder([text])
    assert list(filter(str.strip, vocabulary.shown(ids))) == ["A", "café", ",", "犬", "dog"]
    assert vocabulary.decode(ids) == text


def test_a_config_names_all_of_its_unknown_keys(refused, make_config):
    config = make_config(lerning_rate=1, colour="red", val_datasets={"db": "x", "taks": "mlm"})
    message = refused("pretrain", "--config", config)
    assert all(f"unknown key {key!r}" in message for key in ("lerning_rate", "colour", "taks"))


def test_variables_in_paths_are_expanded_or_refused(
    cli, refused, make_config, corpus, monkeypatch, tmp_path
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("SCRATCH", raising=False)
    monkeypatch.setenv("DATA", str(corpus))
    data = {"db": "${DATA}/val_db", "tasks": "blind_mlm"}
    config = make_config(train_datasets=data, val_datasets=[], num_train_steps=1)
    command = ["pretrain", "--config", config, "--output_dir", "$SCRATCH/run"]
    assert "SCRATCH, which is not set" in refused(*command)
    assert "SCRATCH, which is not set" in refused("compare", "x", "--output_dir", "$SCRATCH/out")
    monkeypatch.setenv("SCRATCH", str(tmp_path / "scratch"))
    cli(*command)
    assert (tmp_path / "scratch/run/checkpoints/step_1").is_dir() and not list(tmp_path.glob("$*"))
