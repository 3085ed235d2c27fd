"""The regions of the images that a table names or holds. Each image is read once."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import cast

from uniter.checkpoints.restore import RestoredModel
from uniter.runtime.device import Compute
from uniter.terminal import ProgressBar
from uniter_data import Regions
from uniter_data.prepare.entries import Entry
from uniter_data.prepare.extractors import regions_in_use
from uniter_data.prepare.feature_arrays import as_imported
from uniter_data.prepare.feature_files import read_feature_file
from uniter_data.prepare.named_files import NamedFiles, is_feature_file
from uniter_data.prepare.photograph_inputs import Found
from uniter_data.prepare.photographs import extracted
from uniter_data.prepare.sources import ImageRecord
from uniter_data.readers.images import ImageRef
from uniter_data.readers.records import Broken
from uniter_data.storage.array_records import Arrays
from uniter_data.storage.origins import Origin, append_origins
from uniter_data.storage.spooled_images import SpooledImages

_PHOTOGRAPHS_AT_ONCE = 16


class TableImages:
    """Fills `spool`. `problems` says, by key, why each of the other images could not be read."""

    def __init__(
        self, restored: RestoredModel, spool: SpooledImages, tables: Sequence[Path], folder: Path
    ) -> None:
        self._restored, self._spool, self._tables = restored, spool, tables
        self._files = NamedFiles(folder, wants_features=restored.description.extractor is None)
        self.problems: dict[str, str] = {}

    def read(self, entries: Iterable[Entry], keys: set[str], compute: Compute) -> None:
        with ProgressBar("images", len(keys)) as bar:
            photographs = self._photographs(entries, keys, bar)
            if (first := next(photographs, None)) is None:
                return
            self._restored.require_extractor(first.origin.name)
            extractor, all_found = (
                self._restored.load_extractor(compute),
                chain([first], photographs),
            )
            for event in extracted(all_found, lambda *_: True, extractor, _PHOTOGRAPHS_AT_ONCE):
                if isinstance(event, ImageRecord):
                    count = regions_in_use(
                        (dict(event.arrays), event.count), self._restored.region_rule
                    )
                    self._add(event.key, dict(event.arrays), count)
                    append_origins(self._spool.img_dir, {event.key: cast(Origin, event.origin)})
                elif isinstance(event, Broken):
                    self.problems[event.where] = event.problem

    def _photographs(
        self, entries: Iterable[Entry], keys: set[str], bar: ProgressBar
    ) -> Iterator[Found]:
        """Yield those among `keys`. Feature files need no extractor, and are stored on the way."""
        for entry in entries:
            for image in entry.images:
                if (key := str(image.key)) in keys:
                    keys.remove(key)
                    bar.advance()
                    try:
                        yield from self._found(key, image, entry.where)
                    except (ValueError, PermissionError) as error:
                        self.problems[key] = str(error)

    def _found(self, key: str, image: ImageRef, where: str) -> Iterator[Found]:
        if image.content is not None:
            table = next((t for t in self._tables if where.startswith(str(t))), self._tables[0])
            origin = Origin(str(table.absolute()), image.name, image.fingerprint)
            yield Found(key, key, origin, lambda: image.content)
        elif is_feature_file((path := self._files.find(image)).name):
            if isinstance(record := read_feature_file(path), Broken):
                raise ValueError(record.problem)
            self._add(key, *as_imported(record.arrays, self._restored.region_rule))
        else:
            content = path.read_bytes()
            yield Found(key, key, Origin(str(path.absolute().parent), path.name), lambda: content)

    def _add(self, key: str, arrays: Arrays, count: int) -> None:
        self._restored.check_regions(arrays["features"][:count])
        self._spool.add(key, Regions(arrays["features"][:count], arrays["norm_bb"][:count]))
