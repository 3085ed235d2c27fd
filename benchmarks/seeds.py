"""What the learning benchmarks share: the tutorial's runs, and figures over three seeds."""

import io
from collections.abc import Iterable
from contextlib import redirect_stdout
from pathlib import Path
from statistics import fmean

from uniter.cli.main import main

SEEDS = (1, 2, 3)
IMAGES, DEV = "data/flickr8k/img", "data/flickr8k/dev"
FOIL_MAKER = Path(__file__).parent.parent / "examples/colour_foils.py"


def command(*args: object) -> None:
    with redirect_stdout(io.StringIO()):
        if status := main(list(map(str, args))):
            raise SystemExit(status)


def trained(recipe: str, seed: int) -> Path:
    """The run of `flickr8k-RECIPE`. It is kept, so only the first call trains."""
    run = Path(f"runs/flickr8k-{recipe}-{seed}")
    command("pretrain", "--config", f"flickr8k-{recipe}", "--seed", seed, "--output_dir", run)
    return run


def spread(values: Iterable[float], form: str = ".1%") -> str:
    values = list(values)
    return f"{fmean(values):{form}} ({min(values):{form}} to {max(values):{form}})"


def show(name: str, by_seed: Iterable[dict[str, float]], form: str = ".1%") -> None:
    by_seed = list(by_seed)
    shown = (f"{key} {spread((each[key] for each in by_seed), form)}" for key in by_seed[0])
    print(f"{name}: {'; '.join(shown)}", flush=True)
