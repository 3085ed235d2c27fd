"""Loading Hugging Face tokenizers, and turning users' text into ids."""

import unicodedata
from collections.abc import Sequence
from typing import Any

from uniter_data.errors import InputError
from uniter_data.hub import hub_has

DEFAULT_TOKENIZER = "bert-base-cased"


def load_tokenizer(name: str, local_files_only: bool = False) -> Any:
    from transformers import AutoTokenizer

    try:
        tokenizer = AutoTokenizer.from_pretrained(
            name, trust_remote_code=False, local_files_only=local_files_only
        )
        # Given a model's config but no vocabulary, transformers makes up an empty tokenizer.
        if len(tokenizer) <= len(tokenizer.all_special_ids):
            raise ValueError("it has no vocabulary")
    except Exception as error:  # the loaders share no base class
        cause = str(error).strip().partition("\n")[0]
        raise InputError(
            f"The tokenizer {name} cannot be loaded ({cause}). "
            "Check the name and the network, or name a folder that holds it."
        ) from None
    return tokenizer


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
    """Encodes text in which `[MASK]` or `</s>` are only characters. Adds and cuts nothing."""

    def __init__(self, tokenizer: Any) -> None:
        from tokenizers import Tokenizer

        if not tokenizer.is_fast:
            raise InputError(
                f"The tokenizer {tokenizer.name_or_path} has no tokenizer.json. Choose another."
            )
        self.backend: Any = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
        self.backend.no_truncation()
        self.backend.no_padding()
        self.backend.encode_special_tokens = True
        self._special = set(tokenizer.all_special_ids) - {tokenizer.unk_token_id}

    def __call__(self, texts: Sequence[str]) -> list[list[int]]:
        composed = [unicodedata.normalize("NFC", text) for text in texts]
        encodings = self.backend.encode_batch_fast(composed, add_special_tokens=False)
        id_lists = (encoding.ids for encoding in encodings)
        return [ids if self._special.isdisjoint(ids) else self._spell_out(ids) for ids in id_lists]

    def with_words(self, text: str) -> tuple[list[int], list[int]]:
        """The ids, and for each the number of the word that it is a piece of."""
        encoding = self.backend.encode(unicodedata.normalize("NFC", text), add_special_tokens=False)
        pairs = [
            (n, word)
            for id_, word in zip(encoding.ids, encoding.word_ids)
            for n in self._spell_out([id_])
        ]
        return [id_ for id_, _ in pairs], [word for _, word in pairs]

    def _spell_out(self, ids: list[int]) -> list[int]:
        """SentencePiece models hold `</s>` as an ordinary piece, and so can still emit it."""
        spelled = []
        for id_ in ids:
            if id_ in self._special:
                for character in self.backend.id_to_token(id_):
                    spelled += [token.id for token in self.backend.model.tokenize(character)]
            else:
                spelled.append(id_)
        return spelled
