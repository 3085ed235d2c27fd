"""Whole words, spans and listed words, with real tokenizers of each family."""

from functools import cache
from itertools import groupby

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

from uniter.config.masking import scheme_of
from uniter.config.schema import MaskingKeys
from uniter_data import InputError, Vocabulary
from uniter_data.datasets.pretraining.masking import MaskingScheme, mask_tokens
from uniter_data.readers.word_lists import read_word_classes, read_words
from uniter_data.words import WordList

FAMILIES = ["bert-base-cased", "FacebookAI/roberta-base", "FacebookAI/xlm-roberta-base", "suffix"]
CONTENT = ["dog", "Frisbee", "snowboarder", "red", "unicyclist", "café", "щенок", "trampoline"]
OTHERS = ["a", "The", "with", "on", "themselves", "underneath", ".", ","]
UNITS = ["token", "word", "span"]
captions = st.lists(
    st.lists(st.sampled_from(CONTENT + OTHERS), max_size=14), min_size=1, max_size=6
)
seeds = st.integers(0, 2**62)


@cache
def vocabulary_of(family):
    if family != "suffix":
        return Vocabulary.load(family)
    bpe = Tokenizer(models.BPE(unk_token="<unk>", end_of_word_suffix="</w>"))  # as XLM's
    bpe.pre_tokenizer, bpe.decoder = pre_tokenizers.Whitespace(), decoders.BPEDecoder("</w>")
    roles = {f"{role}_token": f"<{role}>" for role in ("unk", "cls", "sep", "mask", "pad")}
    keys = {"special_tokens": list(roles.values()), "end_of_word_suffix": "</w>"}
    bpe.train_from_iterator(CONTENT + OTHERS, trainers.BpeTrainer(vocab_size=70, **keys))
    return Vocabulary.from_tokenizer(PreTrainedTokenizerFast(tokenizer_object=bpe, **roles), family)


@cache
def scheme(family, unit, words=None, share=1.0, **keys):
    keys = MaskingKeys(masking=unit, mask_words=words, mask_words_share=share, **keys)
    return scheme_of(keys, vocabulary_of(family))


def encoded(family, sentences):
    """The tokens, the captions' lengths, and each token's word by the tokenizer's own count."""
    pairs = [vocabulary_of(family).encoder.with_words(" ".join(words)) for words in sentences]
    tokens = np.array([id_ for ids, _ in pairs for id_ in ids], np.int64)
    words = [(n, word) for n, (_, numbers) in enumerate(pairs) for word in numbers]
    return tokens, np.array([len(ids) for ids, _ in pairs]), words


def masked(family, tokens, lens, how, seed=0, rate=0.15, keys=None):
    vocabulary, keys = vocabulary_of(family), np.arange(len(lens)) if keys is None else keys
    return mask_tokens(tokens, lens, keys, vocabulary.v_range, vocabulary.mask, rate, seed, how)


@cache
def many(family, length=60):
    sentences = np.random.default_rng(0).choice(CONTENT + OTHERS, (3000, length)).tolist()
    tokens, lens, words = encoded(family, sentences)
    return tokens, lens, np.array([sentences[n][word] in CONTENT for n, word in words])


@pytest.mark.parametrize("family", FAMILIES)
@given(captions, seeds, st.sampled_from(UNITS[1:]), st.sampled_from([None, "content"]))
def test_words_are_masked_whole(family, sentences, seed, unit, listed):
    tokens, lens, words = encoded(family, sentences)
    numbers = vocabulary_of(family).words.numbers(tokens, lens)
    assert numbers.tolist() == [word for _, word in words]
    ids, labels = masked(family, tokens, lens, scheme(family, unit, listed, 0.7), seed, 0.3)
    states = zip(words, labels != -1, ids == vocabulary_of(family).mask)
    assert len(set(states)) == len(set(words))
    assert {n for (n, _), label in zip(words, labels) if label != -1} == {n for n, _ in words}
    np.testing.assert_array_equal(np.where(labels == -1, ids, labels), tokens)


@pytest.mark.parametrize("family", FAMILIES[:3])
@given(captions, seeds, st.sampled_from(UNITS), st.data())
def test_no_special_token_is_chosen_or_put_in(family, sentences, seed, unit, data):
    (tokens, lens, _), vocabulary = encoded(family, sentences), vocabulary_of(family)
    special = vocabulary.tokenizer.all_special_ids
    for place in range(0, len(tokens), 3):
        tokens[place] = data.draw(st.sampled_from(special))
    how = scheme(family, unit, "content", 0.5, mask_replace_prob=0, random_replace_prob=1)
    ids, labels = masked(family, tokens, lens, how, seed, 0.9)
    assert not np.isin(labels, special).any() and not np.isin(ids[labels != -1], special).any()


@given(captions, seeds, st.sampled_from(UNITS), st.sampled_from([None, "content"]))
def test_masks_do_not_depend_on_the_batch(sentences, seed, unit, listed):
    family, how = FAMILIES[0], scheme(FAMILIES[0], unit, listed, 0.8)
    alone = [
        masked(family, *encoded(family, [words])[:2], how, seed, keys=np.array([key]))
        for key, words in enumerate(sentences)
    ]
    together = masked(family, *encoded(family, sentences)[:2], how, seed)
    np.testing.assert_array_equal(together, np.concatenate(alone, axis=1))


@pytest.mark.parametrize("family", FAMILIES[:3])
@pytest.mark.parametrize("unit", UNITS)
def test_the_rate_and_the_share_of_listed_words(family, unit):
    tokens, lens, is_content = many(family)
    for listed, share in ((None, is_content.mean()), ("content", 0.4), ("content", 1.0)):
        chosen = masked(family, tokens, lens, scheme(family, unit, listed, share))[1] != -1
        assert chosen.mean() == pytest.approx(0.15, abs=0.004)
        assert is_content[chosen].mean() == pytest.approx(share, abs=0.012 if share < 1 else 0)


def test_spans_are_longer_at_the_same_rate():
    tokens, lens = np.full(12 * 4000, 3676), np.full(4000, 12)
    chosen = [masked(FAMILIES[0], tokens, lens, scheme(FAMILIES[0], u))[1] != -1 for u in UNITS[1:]]
    words, spans = (np.mean([len(list(run)) for k, run in groupby(each) if k]) for each in chosen)
    assert chosen[0].sum() == chosen[1].sum() and words < 1.25 < 1.65 < spans


def test_a_caption_with_few_listed_words_gets_fewer_masks(bert_vocabulary):
    words = bert_vocabulary.words
    how = MaskingScheme("word", words, WordList(words, ["RED"]), 0.5)
    for listed, expected in (("red", 2), ("dog", 6)):  # the second has none, and is as usual
        tokens, lens, _ = encoded(FAMILIES[0], [[listed, *["dog"] * 39]] * 2000)
        chosen = (masked(FAMILIES[0], tokens, lens, how)[1] != -1).reshape(2000, 40)
        assert chosen.sum(1).mean() == pytest.approx(expected, rel=0.04)
        assert chosen[:, 0].all() == (listed == "red")


def test_the_shares_of_masks_and_random_tokens():
    tokens, lens = np.full(3 * 20_000, 3676), np.full(20_000, 3)  # where most masks are fallbacks
    how = scheme(FAMILIES[0], "token", mask_replace_prob=0.4, random_replace_prob=0.5)
    ids, labels = masked(FAMILIES[0], tokens, lens, how)
    shares = [(ids[labels != -1] == id_).mean() for id_ in (103, 3676)]
    assert shares == pytest.approx([0.4, 0.1], abs=0.01)


@pytest.mark.parametrize("family", FAMILIES[:3])
def test_lists_find_phrases_in_any_case_and_beside_punctuation(family):
    vocabulary = vocabulary_of(family)
    texts = ["A Fire truck, a fire and a T-shirt.", 'The "FRISBEE" on fire', "truck щенок"]
    id_lists = vocabulary.encoder(texts)
    tokens, lens = np.concatenate(id_lists), np.array(list(map(len, id_lists)))
    firsts = vocabulary.words.firsts(tokens, lens)
    listed = WordList(vocabulary.words, ["fire truck", "t-shirt", "Frisbee", "Щенок"])
    pieces = zip(np.split(tokens, firsts[1:]), listed.finds(tokens, lens, firsts))
    found = [vocabulary.words.spelling(ids.tolist()) for ids, is_found in pieces if is_found]
    assert found == ["fire", "truck", "t", "-", "shirt", "frisbee", "щенок"]


@pytest.mark.parametrize(
    "text",
    [
        "red\nfire truck\nterm",
        "\ufeffred \r\n\r\n  fire truck\r\nterm\r\nred\r\n",
        "red, fire truck, term",
        '"red";;\n"fire truck";;\n;;\nterm;;',
        "# colours and things\nred\t12\nfire truck\t7\nterm\t1",
        "My list of words\n\nWord,Count\nred,12\nfire truck,7\nterm,1",
        '["red", "fire truck", "term"]',
        '[\n "red",\n "fire truck",\n "term"\n]',
        "colour: red\nothers:\tfire truck, term",
        '{"name": "mine", "words": ["red", "fire truck", "term"]}',
        '{"red": 12, "fire truck": 7, "term": 1}',
    ],
)
def test_word_lists_as_people_save_them(text, tmp_path):
    (tmp_path / "words").write_text(text, newline="")
    assert read_words(tmp_path / "words") == ["red", "fire truck", "term"]


@pytest.mark.parametrize(
    "text",
    [
        "word,class\nred,colour\nsky blue,colour\ndog,animal",
        "\ufeffMy classes\r\n\r\nCategory;Word\r\n"
        "colour;red\r\ncolour;sky blue\r\nanimal;dog\r\n;\r\n",
        'class,words\ncolour,"red, sky blue"\nanimal,dog',
        "word,class\nred,colour\nsky blue,COLOUR.\ndog,animal",
        "lemma,word,pos,class\nx,red,ADJ,colour\nx,sky blue,ADJ,colour\nx,dog,N,animal",
        "colour:\tred\ncolour: sky blue\nanimal: dog,",
        '{"colour": "red, sky blue", "animal": "dog"}',
        "red\tcolour\nsky blue\tcolour\ndog\tanimal",
        "colour,red\ncolour,sky blue\nanimal,dog",
        "red colour\nsky blue colour\ndog animal",
        "colour: red, sky blue\nanimal: dog",
        '{"colour": ["red", "sky blue"], "animal": ["dog"]}',
        '{"red": "colour", "sky blue": "colour", "dog": "animal"}',
        '{"word": "red", "class": "colour"}\n{"word": "sky blue", "class": "colour"}\n'
        '{"word": "dog", "class": "animal"}',
    ],
)
def test_word_classes_as_people_save_them(text, tmp_path):
    (tmp_path / "classes").write_text(text, newline="")
    assert read_word_classes(tmp_path / "classes") == {
        "colour": ["red", "sky blue"],
        "animal": ["dog"],
    }


@pytest.mark.parametrize(
    ("text", "cause"),
    [("red,colour\ndog,animal", "header"), ("word,class\nred", "line 2"), ('{"a": [', "JSON")],
)
def test_unclear_word_classes_are_refused(text, cause, tmp_path):
    (tmp_path / "classes").write_text(text)
    with pytest.raises(InputError, match=cause):
        read_word_classes(tmp_path / "classes")


@pytest.mark.parametrize(
    ("text", "words"),
    [("fire truck", ["fire truck"]), ("a b c", [*"abc"]), ("a,word\nb,c", ["a", "word", "b", "c"])],
)
def test_short_word_lists(text, words, tmp_path):
    (tmp_path / "words").write_text(text)
    assert read_words(tmp_path / "words") == words
