"""The entries of `prepare-text`: the captions of files, and the records of text databases."""

import shlex
from collections.abc import Mapping, Sequence
from itertools import chain, count
from typing import Any

from uniter_data.errors import InputError
from uniter_data.prepare.downstream.answers import ANSWERS_FILE
from uniter_data.prepare.entries import Entries, Entry, EntrySource, InputFiles, entry_of
from uniter_data.readers.columns import CAPTION, IMAGE
from uniter_data.readers.databases import StoredRecords, is_text_database
from uniter_data.readers.examples import Example
from uniter_data.readers.records import Broken, Notice
from uniter_data.readers.tables import Table
from uniter_data.storage.json_files import read_json
from uniter_data.storage.task_dbs import task_of
from uniter_data.storage.text_db import TxtTokLmdb
from uniter_data.vocabulary import Vocabulary

_OF_THE_TOKENIZER = ("input_ids", "toked_caption", "toked_question", "toked_sent")


class CaptionFiles:
    def __init__(self, files: InputFiles) -> None:
        has_databases = any(map(is_text_database, files.paths))
        self._reader = files.reader(IMAGE, CAPTION, uses_all=has_databases)
        paths = filter(is_text_database, self._reader.paths)
        self.databases = [StoredRecords(path).txt_db for path in paths]
        self._are_all_databases = len(self.databases) == len(self._reader.paths)

    def stored_vocabulary(self) -> Vocabulary | None:
        """Return the vocabulary that the input databases share, or None if there are none."""
        for other in self.databases[1:]:
            if not other.vocabulary.matches(self.databases[0].vocabulary):
                raise InputError(
                    f"{self.databases[0].db_dir} and {other.db_dir} have different tokenizers. "
                    "Choose one with --tokenizer."
                )
        return self.databases[0].vocabulary if self.databases else None

    def open(self, vocabulary: Vocabulary, may_keep_ids: bool = True) -> EntrySource:
        meta, side_files = self._common_task()
        keeps_ids = may_keep_ids and self._have_ids_of_their_own(is_task=bool(meta))
        fitting = {db.db_dir for db in self.databases if db.vocabulary.matches(vocabulary)}

        def events() -> Entries:
            table = None
            for example in self._reader.events():
                if not isinstance(example, Example):
                    yield example
                elif isinstance(example.table.source, StoredRecords):
                    yield _stored_entry(example, example.table.path in fitting, keeps_ids)
                else:
                    if example.table is not table:
                        yield from _unread_captions(table := example.table)
                    for text in example.texts or [""]:
                        yield entry_of(example, text, "caption")

        description = str(self._reader)
        if self.databases:
            description += "; ids are kept" if keeps_ids else "; captions are numbered from 0"
        numbering, allows_empty = self._reader.numbering, bool(meta)
        return EntrySource(
            description, events, numbering, meta, lambda ids: side_files, "captions", allows_empty
        )

    def _common_task(self) -> tuple[Mapping[str, Any], Mapping[str, Any]]:
        """The meta and side files of databases that are all for one task."""
        tasks = [_task_and_answers(txt_db) for txt_db in self.databases]
        names = {task.get("name") for task, _ in tasks}
        if not self._are_all_databases or len(names) > 1 or names == {None}:
            return {}, {}
        for txt_db, own in zip(self.databases, tasks):
            if own != tasks[0]:
                raise InputError(
                    f"{self.databases[0].db_dir} and {txt_db.db_dir} have other kinds of labels, "
                    "or other lists of answers. Give prepare-task all of their files at once."
                )
        return {"task": tasks[0][0]}, {ANSWERS_FILE: tasks[0][1]} if tasks[0][1] else {}

    def _have_ids_of_their_own(self, is_task: bool) -> bool:
        """Whether ids can be kept. Mere row numbers, and ids that repeat, are numbered anew."""
        if not self._are_all_databases or not (is_task or any(map(has_own_ids, self.databases))):
            return False
        ids: Sequence[Any] = [txt_db.caption_ids for txt_db in self.databases]
        return len(ids) == 1 or len(set(chain(*ids))) == sum(map(len, ids))


def has_own_ids(txt_db: TxtTokLmdb) -> bool:
    return any(id_ != str(number) for id_, number in zip(txt_db.caption_ids, count()))


def _task_and_answers(txt_db: TxtTokLmdb) -> tuple[dict[str, Any], Any]:
    name, answers = task_of(txt_db), txt_db.db_dir / ANSWERS_FILE
    task = txt_db.meta["task"] if name and "format_version" in txt_db.meta else {"name": name}
    return task, read_json(answers) if answers.is_file() else None


def _stored_entry(example: Example, has_same_tokenizer: bool, keeps_id: bool) -> Entry | Broken:
    """Make an entry of a database's record. Its text stays, even if it looks like a list."""
    stored = {name: value for name, value in example.fields.items() if name != "img_fname"}
    text = example.cell("text")
    if not has_same_tokenizer:
        if not isinstance(text, str):
            raise InputError(
                f"{example.where} keeps only token ids, so it cannot be tokenized anew. Leave out "
                "--tokenizer, or choose the field that holds its text with --caption_column."
            )
        stored = {name: value for name, value in stored.items() if name not in _OF_THE_TOKENIZER}
    text, id_ = text if isinstance(text, str) else "", example.id if keeps_id else None
    return entry_of(example, text, "caption", is_pair=False, id=id_, stored=stored)


def _unread_captions(table: Table) -> list[Notice]:
    if not (unread := table.unread_text_columns(also_by_name=True)):
        return []
    all_of_them = shlex.quote(",".join([*table.names["text"], *unread]))
    return [
        Notice(
            f"{table.path}: not read, though it looks like captions: "
            f"{', '.join(map(repr, unread))}. To read it too, pass --caption_column {all_of_them}."
        )
    ]
