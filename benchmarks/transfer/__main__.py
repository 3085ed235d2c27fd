"""What `pretrain-siglip` knows with no labels and with few, beside SigLIP itself.

Usage, beside flickr8k/: python -m benchmarks.transfer DATA [PART…]
DATA holds colour_qa/ and entities/, which docs/downstream.md describes. Data and runs are kept.
"""

import sys
from pathlib import Path

from benchmarks.transfer.curves import curves, objectives
from benchmarks.transfer.data import prepare
from benchmarks.transfer.recipe import captions, ours, search
from benchmarks.transfer.siglip import siglip

PARTS = {part.__name__: part for part in (ours, siglip, captions, search, curves, objectives)}

if len(sys.argv) < 2 or not PARTS.keys() >= set(sys.argv[2:]):
    sys.exit(f"{__doc__}The parts are {', '.join(PARTS)}.")
prepare(Path(sys.argv[1]))
for name in sys.argv[2:] or PARTS:
    PARTS[name]()
