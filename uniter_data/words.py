"""Finding whole words among token ids, and looking them up in a list. No text is needed."""

import hashlib
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from uniter_data.batching.gather import starts
from uniter_data.tokenization import PlainTextEncoder

# What a token has at one end. Two neighbours are of one word where their ends share a bit.
_SPACE, _LETTER, _SIGN, _ANYTHING = 0, 1, 2, 3
UNSPACED = re.compile("[\u0e00-\u0eff\u3040-\u9fff]")  # Thai, Lao, Japanese and Chinese
_EDGE_SIGNS = re.compile(r"^\W+(?=\w)|(?<=\w)[^\w\u0300-\u1fff]+$")
_NEARLY_ALL = 0.95
_MOST_REMEMBERED = 200_000
_ABSENT = -1

STOP_WORDS = """
a an the this that these those some any each every either neither no another other others such
all both few many much more most several same own
i me my mine myself we us our ours ourselves you your yours yourself yourselves he him his himself
she her hers herself it its itself they them their theirs themselves there here
who whom whose which what where when why how whether
am is are was were be been being do does did doing have has had having
can cannot could may might must shall should will would
about above across after against along alongside amid among amongst around as at atop before behind
below beneath beside besides between beyond by down during for from in inside into near next of off
on onto out outside over per since through throughout to toward towards under underneath until up
upon via with within without
and or nor but so yet if then than because although though while whilst unless
not also just only too very again once still even ever now
s t n d m ll re ve aren couldn didn doesn don hadn hasn haven isn shouldn wasn weren wouldn
""".split()  # noqa: SIM905


class Words:
    """A word is a run of letters and digits, or of other signs, with no space in it.

    WordPiece's own marks say so directly. In a script without spaces, each token is a word.
    """

    def __init__(self, tokenizer: Any, encoder: PlainTextEncoder, size: int, sep: int) -> None:
        self.encoder, self.size = encoder, size
        ids = sorted(tokenizer.get_vocab().values())
        if encoder.marks_inner_pieces:
            tokens = tokenizer.convert_ids_to_tokens(ids)
            ends = [(_ANYTHING if token[:2] == "##" else _SPACE, _ANYTHING) for token in tokens]
        else:
            ends = list(map(_ends_of, _texts_with_spaces(encoder, ids, sep)))
        # The last entry serves all ids beyond the tokenizer's, such as VCR's names of objects.
        self._left, self._right = np.zeros((2, size + 1), np.uint8)
        self._left[ids], self._right[ids] = np.array(ends).T
        self._is_special = np.zeros(size + 1, bool)
        self._is_special[tokenizer.all_special_ids] = True
        self._left[self._is_special] = self._right[self._is_special] = _SPACE

    def is_special(self, tokens: np.ndarray) -> np.ndarray:
        return self._is_special.take(tokens, mode="clip")

    def firsts(self, tokens: np.ndarray, lens: np.ndarray) -> np.ndarray:
        """Where each word begins (W,), in captions laid end to end. tokens: (Σlens,)."""
        left, right = self._left.take(tokens, mode="clip"), self._right.take(tokens, mode="clip")
        begins = np.ones(len(tokens), bool)
        begins[1:] = left[1:] & right[:-1] == 0
        begins[starts(lens)[lens > 0]] = True
        return np.flatnonzero(begins)

    def numbers(self, tokens: np.ndarray, lens: np.ndarray) -> np.ndarray:
        """Each token's word (Σlens,), numbered from 0 in its caption."""
        numbers = np.searchsorted(self.firsts(tokens, lens), np.arange(len(tokens)), side="right")
        return numbers - numbers[np.repeat(starts(lens), lens)]

    def spelling(self, ids: Sequence[int]) -> str:
        """A word as lists are matched: in lower case, without signs such as quotes around it."""
        text = self.encoder.decode(ids) if max(ids) < self.size else ""
        return _EDGE_SIGNS.sub("", text.strip()).casefold()


def _texts_with_spaces(encoder: PlainTextEncoder, ids: list[int], sep: int) -> list[str]:
    """Each token's text, with the space that it puts before or after itself."""
    fence = len(encoder.decode([sep]))
    texts = [encoder.decode([sep, id_, sep])[fence:-fence] for id_ in ids]
    # Where words are marked at their ends, the space in front is the fence's own.
    if sum(text.startswith(" ") for text in texts) > _NEARLY_ALL * len(texts):
        return [text.removeprefix(" ") for text in texts]
    return texts


def _ends_of(text: str) -> tuple[int, int]:
    if not text.strip():  # SentencePiece's lone mark, which begins the word that follows
        return _SPACE, _ANYTHING
    return _kind_of(text[0]), _kind_of(text[-1])


def _kind_of(character: str) -> int:
    if character.isspace() or UNSPACED.match(character):
        return _SPACE
    is_part_of_one = character == "\ufffd"  # some of a character's bytes
    return _LETTER if is_part_of_one or unicodedata.category(character)[0] in "LMN" else _SIGN


class WordList:
    """Words or phrases, to be found in captions whatever their letter case."""

    def __init__(self, words: Words, entries: Iterable[str]) -> None:
        self._words = words
        phrases = set()
        # A cased tokenizer may know a word's letters only in the one case.
        spelt = {f" {form}" for entry in entries for form in (entry, entry.lower())}
        for ids in filter(None, words.encoder(list(spelt))):
            if words.is_special(tokens := np.array(ids)).any():
                continue
            parts = np.split(tokens, words.firsts(tokens, np.array([len(ids)]))[1:])
            phrases.add(tuple(filter(None, (words.spelling(part.tolist()) for part in parts))))
        phrases.discard(())
        self.digest = hashlib.sha256(f"{type(self).__name__}{sorted(phrases)}".encode()).digest()

        spellings = sorted({word for phrase in phrases for word in phrase})
        self._codes = {word: code for code, word in enumerate(spellings, 2)}  # 0 and 1: unlisted
        self._is_entry = np.array([False, False, *((word,) in phrases for word in spellings)])
        self._phrases: dict[int, list[list[int]]] = defaultdict(list)  # by their first two words
        for phrase in (phrase for phrase in phrases if len(phrase) > 1):
            codes = [self._codes[word] for word in phrase]
            self._phrases[codes[0] * len(self._is_entry) + codes[1]].append(codes)
        self._openings = np.array(list(self._phrases), np.int64)
        # Spelling a word takes the tokenizer, so each is spelt only when it is first met.
        self._code_of_token = np.full(words.size + 1, _ABSENT)
        self._code_of_word: dict[bytes, int] = {}  # by the bytes of its ids

    def finds(self, tokens: np.ndarray, lens: np.ndarray, firsts: np.ndarray) -> np.ndarray:
        """Bool (W,): the words that are listed. firsts: (W,), as `Words.firsts` gives them."""
        codes = self._codes_of(tokens, firsts)
        found = self._is_entry[codes]
        if self._phrases:
            pairs, ends = codes[:-1] * len(self._is_entry) + codes[1:], lens.cumsum()
            for place in np.flatnonzero(np.isin(pairs, self._openings)).tolist():
                end = firsts.searchsorted(ends[ends.searchsorted(firsts[place], side="right")])
                for phrase in self._phrases[pairs[place]]:
                    if codes[place:end][: len(phrase)].tolist() == phrase:
                        found[place : place + len(phrase)] = True
        return found

    def _codes_of(self, tokens: np.ndarray, firsts: np.ndarray) -> np.ndarray:
        leading, ends = tokens[firsts].clip(0, self._words.size), np.append(firsts[1:], len(tokens))
        for id_ in set(leading[self._code_of_token[leading] == _ABSENT].tolist()):
            self._code_of_token[id_] = self._code((id_,))
        codes, longer = self._code_of_token[leading], np.flatnonzero(ends - firsts > 1)
        if len(self._code_of_word) > _MOST_REMEMBERED:
            self._code_of_word.clear()
        known, packed = self._code_of_word, tokens.astype(np.int64, copy=False).tobytes()
        spans = map(slice, (8 * firsts[longer]).tolist(), (8 * ends[longer]).tolist())
        spelt = list(map(packed.__getitem__, spans))
        for word in set(spelt).difference(known):
            known[word] = self._code(np.frombuffer(word, np.int64).tolist())
        codes[longer] = list(map(known.__getitem__, spelt))
        return codes

    def _code(self, ids: Sequence[int]) -> int:
        """A listed word's own number. Otherwise 1 for a word, and 0 for punctuation."""
        spelling = self._words.spelling(ids)
        return self._codes.get(spelling, int(any(map(str.isalnum, spelling))))


class ContentWords(WordList):
    """All words but English stop words and punctuation."""

    def __init__(self, words: Words) -> None:
        super().__init__(words, STOP_WORDS)
        self._is_entry = np.arange(len(self._is_entry)) == 1
