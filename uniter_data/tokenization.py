"""Loading Hugging Face tokenizers, and turning users' text into ids."""

import json
import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from uniter_data.errors import InputError, first_line
from uniter_data.hub import hub_has

DEFAULT_TOKENIZER = "bert-base-cased"
# The `tokenizers` library saves special tokens without their roles.
_USUAL_TOKENS = {
    "cls_token": ("[CLS]", "<s>", "<cls>", "<bos>"),
    "sep_token": ("[SEP]", "</s>", "<sep>", "<eos>"),
    "mask_token": ("[MASK]", "<mask>"),
    "pad_token": ("[PAD]", "<pad>"),
    "unk_token": ("[UNK]", "<unk>"),
}
_TELLING_SHARE = 0.01  # of a vocabulary, with capitals or with accents
_WORD_STAND_INS = ("1", "|", "§")


class NoVocabularyError(InputError):
    """A model's folder that holds no tokenizer."""


def load_tokenizer(name: str, local_files_only: bool = False) -> Any:
    """Load a tokenizer from a name on the Hub, a folder, a tokenizer.json or a vocab.txt."""
    try:
        tokenizer = _load(name, {"trust_remote_code": False, "local_files_only": local_files_only})
    except Exception as error:  # the loaders share no base class
        fix = "Check its files" if Path(name).exists() else "Check the name and the network"
        raise InputError(
            f"The tokenizer {name} cannot be loaded ({first_line(error)}). {fix}, or name a folder "
            "that holds it."
        ) from None
    # Given a model's config but no vocabulary, transformers makes up an empty tokenizer.
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise NoVocabularyError(f"The tokenizer {name} has no vocabulary. Name one that has.")
    return tokenizer


def _load(name: str, options: dict[str, Any]) -> Any:
    import transformers
    from transformers.models.auto.tokenization_auto import get_tokenizer_config
    from transformers.utils import cached_file

    path = Path(name)
    if path.is_file() and path.suffix == ".json":
        return _with_roles(transformers.PreTrainedTokenizerFast(tokenizer_file=name))
    if path.is_file():
        words = path.read_text(encoding="utf-8-sig").removesuffix("\n").split("\n")
        vocab = {word: id_ for id_, word in enumerate(words)}
        if "[UNK]" not in vocab:
            raise ValueError("it lacks [UNK], so it is no WordPiece vocabulary")
        return transformers.BertTokenizer(vocab=vocab, **_case_of(vocab))

    def file(file_name: str) -> str | None:
        quiet = {"_raise_exceptions_for_missing_entries": False}
        return cached_file(name, file_name, local_files_only=options["local_files_only"], **quiet)

    stated = get_tokenizer_config(name, local_files_only=options["local_files_only"])
    loader = transformers.AutoTokenizer
    if "tokenizer_class" not in stated and not _names_its_model(file("config.json")):
        if file("tokenizer.json"):
            loader = transformers.PreTrainedTokenizerFast
        elif file("merges.txt"):
            loader = transformers.RobertaTokenizer
        else:
            loader = transformers.BertTokenizer
    tokenizer = loader.from_pretrained(name, **options)
    if getattr(tokenizer, "do_lower_case", False) and "do_lower_case" not in stated:
        tokenizer = loader.from_pretrained(name, **options, **_case_of(tokenizer.get_vocab()))
    if tokenizer.sep_token is None and tokenizer.eos_token is None:
        return _with_roles(tokenizer)
    return tokenizer


def _names_its_model(config: str | None) -> bool:
    model_type = config and json.loads(Path(config).read_bytes()).get("model_type")
    return bool(model_type) and model_type != "uniter"


def _with_roles(tokenizer: Any) -> Any:
    vocab = tokenizer.get_vocab()
    for role, usual in _USUAL_TOKENS.items():
        token = next(filter(vocab.__contains__, usual), None)
        if token and getattr(tokenizer, role) is None:
            tokenizer.add_special_tokens({role: token})
    return tokenizer


def _case_of(vocab: dict[str, int]) -> dict[str, Any]:
    """Infer options from a vocabulary. Without them, BERT lowers the case and strips accents."""
    words = [
        unicodedata.normalize("NFD", word) for word in vocab if not word.startswith(("[", "<"))
    ]
    capitals = sum(word != word.lower() for word in words)
    accents = sum(any(unicodedata.category(letter) == "Mn" for letter in word) for word in words)
    if capitals > _TELLING_SHARE * len(words):
        return {"do_lower_case": False}
    return {"strip_accents": False} if accents > _TELLING_SHARE * len(words) else {}


def find_tokenizer(name: str) -> Any | None:
    """The tokenizer if it is on disk or the hub answers promptly; a node may have no network."""
    try:
        return load_tokenizer(name, local_files_only=True)
    except InputError:
        pass
    try:
        return load_tokenizer(name) if hub_has(name) else None
    except InputError:
        return None


class PlainTextEncoder:
    """Encodes text in which `[MASK]` or `</s>` are only characters. Adds and cuts nothing.

    A token that the tokenizer's owner added, such as `[PERSON]`, keeps its id.
    """

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        roles = ("cls", "sep", "mask", "pad", "bos", "eos", "unk")
        self._with_a_role = {getattr(tokenizer, f"{role}_token_id") for role in roles} - {None}
        self._reserved = self._with_a_role - {tokenizer.unk_token_id}
        # WordPiece does, with ##. Other families mark a word's start, in a spelling of their own.
        self.marks_inner_pieces = hasattr(tokenizer, "subword_tokenizer") or hasattr(
            tokenizer, "wordpiece_tokenizer"
        )

    def __call__(self, texts: Sequence[str]) -> list[list[int]]:
        id_lists = self._encode([unicodedata.normalize("NFC", text) for text in texts])
        return [ids if self._reserved.isdisjoint(ids) else self._spell_out(ids) for ids in id_lists]

    def _encode(self, texts: list[str]) -> list[list[int]]:
        tokens = map(self._tokenizer.tokenize, texts)
        return list(map(self._tokenizer.convert_tokens_to_ids, tokens))

    def _spell_out(self, ids: list[int]) -> list[int]:
        """Replace special ids by their characters. SentencePiece can emit `</s>` from text."""
        spelled = []
        for id_ in ids:
            spelled += self._characters(id_) if id_ in self._reserved else [id_]
        return spelled

    def _characters(self, id_: int) -> list[int]:
        token = self._tokenizer.convert_ids_to_tokens(id_)
        return self._tokenizer.encode(token, add_special_tokens=False, split_special_tokens=True)

    def with_words(self, text: str) -> tuple[list[int], list[int]]:
        """The ids, and for each the number of the word that it is a piece of."""
        (ids,), words, number = self([text]), [], -1
        for token in self._tokenizer.convert_ids_to_tokens(ids):
            words.append(number := number + (number < 0 or not token.startswith("##")))
        return ids, words

    def with_masks(self, text: str, mask_token: str, mask: int) -> list[int]:
        """Encode `text`, in which [MASK] and the tokenizer's own `mask_token` are the id `mask`."""
        first, *others = re.split(rf"\s*(?:\[MASK\]|{re.escape(mask_token)})", text, flags=re.I)
        return self([first])[0] + [
            id_ for part in others for id_ in (mask, *self.after_a_word(part))
        ]

    def after_a_word(self, text: str) -> list[int]:
        """Encode `text` as it follows a word. Alone, SentencePiece would put a space first."""
        for word in () if self.marks_inner_pieces else _WORD_STAND_INS:
            alone, joined = self([word, word + text])
            if joined[: len(alone)] == alone:
                return joined[len(alone) :]
        return self([text])[0]

    def offsets(self, text: str, ids: list[int]) -> list[tuple[int, int]] | None:
        """Return each id's span in `text`, or None if spans are unknown or the ids differ."""
        return None

    def decode(self, ids: Sequence[int], with_special: bool = True) -> str:
        kept = ids if with_special else [id_ for id_ in ids if id_ not in self._with_a_role]
        return self._tokenizer.convert_tokens_to_string(self._tokenizer.convert_ids_to_tokens(kept))

    def id_of(self, token: str) -> int | None:
        return self._tokenizer.get_vocab().get(token)


class FastEncoder(PlainTextEncoder):
    def __init__(self, tokenizer: Any) -> None:
        from tokenizers import Tokenizer

        super().__init__(tokenizer)
        described = json.loads(tokenizer.backend_tokenizer.to_str())
        for added in described["added_tokens"]:
            added["special"] = added["id"] in self._with_a_role
        self.marks_inner_pieces = described["model"]["type"] == "WordPiece"
        self._backend: Any = Tokenizer.from_str(json.dumps(described))
        self._backend.no_truncation()
        self._backend.no_padding()
        self._backend.encode_special_tokens = True

    def _encode(self, texts: list[str]) -> list[list[int]]:
        encodings = self._backend.encode_batch_fast(texts, add_special_tokens=False)
        return [encoding.ids for encoding in encodings]

    def _characters(self, id_: int) -> list[int]:
        characters = self._backend.id_to_token(id_)
        return [token.id for each in characters for token in self._backend.model.tokenize(each)]

    def with_words(self, text: str) -> tuple[list[int], list[int]]:
        encoding = self._backend.encode(
            unicodedata.normalize("NFC", text), add_special_tokens=False
        )
        pairs = [
            (n, word)
            for id_, word in zip(encoding.ids, encoding.word_ids)
            for n in self._spell_out([id_])
        ]
        return [id_ for id_, _ in pairs], [word for _, word in pairs]

    def offsets(self, text: str, ids: list[int]) -> list[tuple[int, int]] | None:
        encoding = self._backend.encode(text, add_special_tokens=False)
        return encoding.offsets if encoding.ids == ids else None

    def decode(self, ids: Sequence[int], with_special: bool = True) -> str:
        return self._backend.decode(ids, skip_special_tokens=not with_special)
