"""Make foils for `uniter score`: swap the first colour word of each caption for another.

Usage: python examples/colour_foils.py TXT_DB > foils.jsonl
"""

import json
import random
import re
import sys

from uniter_data import TxtTokLmdb

COLOURS = ["black", "white", "brown", "red", "blue", "green", "yellow", "orange", "pink", "purple"]


def main(path: str) -> None:
    txt_db, generator = TxtTokLmdb(path, max_txt_len=-1), random.Random(0)
    for id_ in txt_db.id2len:
        caption, image = txt_db[id_]["raw"], txt_db[id_]["img_fname"]
        if match := re.search(rf"\b({'|'.join(COLOURS)})\b", caption):
            other = generator.choice([colour for colour in COLOURS if colour != match[0]])
            foil = caption[: match.start()] + other + caption[match.end() :]
            print(json.dumps({"caption": caption, "foil": foil, "image": image}))


if __name__ == "__main__":
    main(sys.argv[1])
