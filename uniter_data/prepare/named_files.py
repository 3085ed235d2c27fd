"""Finding the file that a table's row names: a photograph, or an .npz of its features."""

import os
from functools import cached_property
from pathlib import Path

from uniter_data.readers.archives import image_files
from uniter_data.readers.image_keys import KeyMatcher
from uniter_data.readers.images import ImageRef
from uniter_data.storage.origins import Origin, why_another_file


class NamedFiles:
    """A name is a path under `folder`, or else it is matched there as it is to a database."""

    def __init__(self, folder: Path, wants_features: bool = False) -> None:
        self._folder, self._wants_features = folder, wants_features

    @cached_property
    def _matcher(self) -> KeyMatcher:
        names = image_files(self._folder)
        wanted = [name for name in names if is_feature_file(name) == self._wants_features]
        return KeyMatcher(wanted or names, self._folder)

    def find(self, image: ImageRef) -> Path:
        """Raises ValueError, with the cause, unless just one file can be meant."""
        names = (image.name, *image.other_names)
        paths = [self._folder / name for name in names]
        for path in filter(os.path.isfile, paths):
            if is_feature_file(path.name) or not self._wants_features:
                return path
        for name in names:
            if found := self._matcher.find(name):
                origin = Origin(str(self._folder.absolute()), found)
                if why := why_another_file(name, None, origin):
                    raise ValueError(why)
                return self._folder / found
        raise ValueError(f"there is no such file in {self._folder}")


def is_feature_file(name: str) -> bool:
    return name.lower().endswith(".npz")
