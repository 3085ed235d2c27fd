import pytest

from tests.prepare.support import SMALL
from uniter_data import DetectFeatLmdb, TxtTokLmdb


class Preparing:
    """Both commands. `printed` is what the last one said."""

    def __init__(self, cli, refused, folder):
        self._cli, self._refused, self.printed = cli, refused, ""
        self.txt_db, self.img_db = folder / "txt_db", folder / "img_db"

    def _text_command(self, args):
        images = ["--img_db", self.img_db] if self.img_db.exists() else []
        return ["prepare-text", *args, *images, "--output_dir", self.txt_db, "--overwrite"]

    def _images_command(self, args):
        return ["prepare-images", *args, *SMALL, "--output_dir", self.img_db, "--overwrite"]

    def text(self, *args):
        """Each caption's key and text, matched to the image database if there is one."""
        self.printed = self._cli(*self._text_command(args))
        return [(record["img_fname"], record["raw"]) for record in self.records()]

    def records(self, folder=None):
        db = TxtTokLmdb(folder or self.txt_db, -1)
        return [db[id_] for id_ in db.caption_ids]

    def images(self, *args):
        self.printed = self._cli(*self._images_command(args))
        db = DetectFeatLmdb(self.img_db)
        return {key: db.get_dump(key) for key in db}

    def text_refused(self, *args):
        return self._refused(*self._text_command(args))

    def images_refused(self, *args):
        return self._refused(*self._images_command(args))


@pytest.fixture
def preparing(cli, refused, tmp_path):
    return Preparing(cli, refused, tmp_path)
