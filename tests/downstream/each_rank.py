"""Runs a JSON list of commands under one launch, which spares each its own start."""

import json
import sys
from contextlib import nullcontext
from pathlib import Path

from uniter.cli.main import main
from uniter.distributed import launch

with launch.launched() as engine:
    launch.launched = lambda: nullcontext(engine)
    for command in json.loads(Path(sys.argv[1]).read_text()):
        assert main(command) == 0
