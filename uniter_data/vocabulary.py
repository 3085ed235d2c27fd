"""Which tokenizer made a database's ids, and its special tokens."""

import hashlib
import json
import os
import re
import tempfile
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np

from uniter_data.errors import InputError
from uniter_data.storage.ownership import TOKENIZER_FILES
from uniter_data.tokenization import FastEncoder, PlainTextEncoder, find_tokenizer, load_tokenizer
from uniter_data.words import Words

_NAME_KEYS = ("tokenizer", "toker", "bert")
_MOST_BYTES_OF_A_CHARACTER = 4


@dataclass
class Vocabulary:
    """A tokenizer's special ids and size. It works without the tokenizer, which may be absent."""

    name: str | None
    cls: int
    sep: int
    mask: int
    unk: int | None
    pad: int
    v_range: tuple[int, int]  # half-open; random replacements come from here
    size: int
    recorded_hash: str | None = None
    # The tokenizer's files, held in memory as their folder may be pruned, or on another host.
    files: dict[str, bytes] = field(default_factory=dict, compare=False, repr=False)
    _pieces: dict[tuple[int, ...], str] = field(
        default_factory=dict, init=False, compare=False, repr=False
    )

    @classmethod
    def from_meta(cls, meta: Mapping[str, Any], source: Path, folder: Path) -> Self:
        try:
            specials = [int(meta[key]) for key in ("CLS", "SEP", "MASK")]
            low, high = map(int, meta["v_range"])
            pad = int(meta.get("PAD", 0))
            if not 0 <= low < high:
                raise ValueError("v_range is empty")
        except (KeyError, TypeError, ValueError) as error:
            raise InputError(
                f"{source} needs the ids CLS, SEP and MASK, and v_range as [low, high] "
                f"({error!r}). Correct it, or rebuild the database."
            ) from None
        return cls(
            name=next((meta[key] for key in _NAME_KEYS if meta.get(key)), None),
            cls=specials[0],
            sep=specials[1],
            mask=specials[2],
            unk=meta.get("UNK"),
            pad=pad,
            v_range=(low, high),
            size=meta.get("vocab_size") or max(high, max(*specials, pad) + 1),
            recorded_hash=meta.get("vocab_hash"),
            files={
                file.name: file.read_bytes()
                for file in folder.glob("*")
                if re.fullmatch(TOKENIZER_FILES, file.name)
            },
        )

    @classmethod
    def from_tokenizer(cls, tokenizer: Any, name: str) -> Self:
        """Describe a Hugging Face tokenizer. A missing mask token is recorded as -1."""
        end = _first_set(tokenizer.sep_token_id, tokenizer.eos_token_id)
        if end is None:
            raise InputError(
                f"The tokenizer {name} has no SEP or end token. Name it as sep_token in a "
                "tokenizer_config.json beside it, and so too cls_token and mask_token."
            )
        vocabulary = cls(
            name=name,
            cls=_first_set(tokenizer.cls_token_id, tokenizer.bos_token_id, end),
            sep=end,
            mask=_first_set(tokenizer.mask_token_id, -1),
            unk=tokenizer.unk_token_id,
            pad=_first_set(tokenizer.pad_token_id, end),
            v_range=_longest_ordinary_range(tokenizer),
            size=max(tokenizer.get_vocab().values()) + 1,
            recorded_hash=_hash(tokenizer),
        )
        vocabulary.tokenizer = tokenizer
        return vocabulary

    @classmethod
    def load(cls, name: str | os.PathLike[str]) -> Self:
        """From a Hugging Face tokenizer's name or folder."""
        return cls.from_tokenizer(load_tokenizer(str(name)), str(name))

    def to_meta(self) -> dict[str, Any]:
        return {
            **dict.fromkeys(_NAME_KEYS, self.name),
            "CLS": self.cls,
            "SEP": self.sep,
            "MASK": self.mask,
            "UNK": self.unk,
            "PAD": self.pad,
            "v_range": list(self.v_range),
            "vocab_size": self.size,
            "vocab_hash": self.recorded_hash,
        }

    @cached_property
    def tokenizer(self) -> Any | None:
        """The Hugging Face tokenizer, or None where it cannot be had."""
        if not self.files:
            return find_tokenizer(self.name) if self.name else None
        with tempfile.TemporaryDirectory(prefix="stored-tokenizer-") as folder:
            self.save_tokenizer(Path(folder))
            return load_tokenizer(folder)

    @cached_property
    def encoder(self) -> PlainTextEncoder:
        if self.tokenizer is None:
            raise InputError(
                f"The tokenizer {self.name or 'of this model'} is neither stored nor within reach. "
                "Pass --tokenizer with its name or folder."
            )
        return (FastEncoder if self.tokenizer.is_fast else PlainTextEncoder)(self.tokenizer)

    @cached_property
    def words(self) -> Words:
        return Words(self.tokenizer, self.encoder, self.size, self.sep)

    def token(self, id_: int) -> str:
        """The token as the tokenizer spells it, or the id where there is no tokenizer."""
        known = (
            self.tokenizer is not None
            and id_ < self.size
            and self.tokenizer.convert_ids_to_tokens(id_)
        )
        return known or str(id_)

    def pieces(self, ids: Sequence[int]) -> list[str]:
        """The text that each token adds to a sentence: " dog" begins a word, and "gy" does not.

        A character of several tokens goes to the last of them.
        """
        pieces, unfinished = [], tuple[int, ...]()
        for place, id_ in enumerate(ids, 1):
            piece = self._piece(unfinished := (*unfinished, id_))
            may_go_on = place < len(ids) and len(unfinished) < _MOST_BYTES_OF_A_CHARACTER
            if may_go_on and piece.endswith("\ufffd"):
                pieces.append("")
            else:
                pieces.append(piece)
                unfinished = ()
        return pieces

    def _piece(self, ids: tuple[int, ...]) -> str:
        if ids not in self._pieces:
            piece = ""
            if self.tokenizer is not None and max(ids) < self.size:
                before = self.encoder.decode([self.sep])
                piece = self.encoder.decode([self.sep, *ids])[len(before) :]
            self._pieces[ids] = piece or f" {ids[-1]}"
        return self._pieces[ids]

    def shown(self, ids: Sequence[int]) -> list[str]:
        """Each token for people to read: "dog", and not "Ġdog". WordPiece's stay as they are."""
        if self.tokenizer is None or self.encoder.marks_inner_pieces:
            return list(map(self.token, ids))
        return [piece.strip() or piece for piece in self.pieces(ids)]

    def decode(self, ids: Sequence[int], with_special: bool = True) -> str:
        if with_special:  # which also serves without a tokenizer
            return "".join(self.pieces(ids)).strip()
        return self.encoder.decode(ids, with_special=False).strip()

    def spans(self, text: str, ids: list[int]) -> list[tuple[str, str]] | None:
        """For each id, the part of `text` before it and its own; None if that is not known."""
        text = unicodedata.normalize("NFC", text)
        if self.tokenizer is None or (offsets := self.encoder.offsets(text, ids)) is None:
            return None
        spans, done = [], 0
        for start, end in offsets:  # the bytes of one character may be several tokens
            spans.append((text[done : max(done, start)], text[max(done, start) : end]))
            done = max(done, end)
        return spans

    def respelt(self, text: str) -> str:
        """Encode and decode `text`. An unknown word becomes a mark that no output matches."""
        decoded = self.encoder.decode(self.encoder([text])[0]).strip()
        return decoded if self.unk is None else decoded.replace(self.token(self.unk), "\ufffd")

    def save_tokenizer(self, folder: Path) -> None:
        if self.files:
            folder.mkdir(exist_ok=True)
            for name, content in self.files.items():
                (folder / name).write_bytes(content)
        elif self.tokenizer is not None:
            self.tokenizer.save_pretrained(folder)

    def matches(self, other: "Vocabulary") -> bool:
        """Whether an id means the same token in both, as far as can be known."""
        if (self.cls, self.sep, self.mask) != (other.cls, other.sep, other.mask):
            return False
        if self.recorded_hash and other.recorded_hash:
            return self.recorded_hash == other.recorded_hash
        if not (self.name and other.name):
            return self.size == other.size
        if Path(self.name).name == Path(other.name).name:
            return self.size == other.size
        hashes = [
            side.recorded_hash or (side.tokenizer is not None and _hash(side.tokenizer))
            for side in (self, other)
        ]
        return bool(hashes[0]) and hashes[0] == hashes[1]


def _first_set(*values: Any) -> Any:
    return next((value for value in values if value is not None), None)


def _hash(tokenizer: Any) -> str:
    return hashlib.sha256(json.dumps(tokenizer.get_vocab(), sort_keys=True).encode()).hexdigest()


def _longest_ordinary_range(tokenizer: Any) -> tuple[int, int]:
    """The longest run of ids with no special or placeholder token in it."""
    ids = tokenizer.get_vocab()
    unused = [id_ for token, id_ in ids.items() if re.fullmatch(r"\[unused\d+\]", token)]
    fences = np.unique([-1, *tokenizer.all_special_ids, *unused, max(ids.values()) + 1])
    widest = int(np.diff(fences).argmax())
    return int(fences[widest]) + 1, int(fences[widest + 1])
