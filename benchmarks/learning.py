"""The tutorial's figures, over three seeds. Runs are kept in runs/, so this can be continued.

Usage, where the tutorial's data is prepared: python -m benchmarks.learning [PART…]
`nli` also needs snli_train.tsv and snli_dev.tsv there.
"""

import subprocess
import sys
from pathlib import Path
from statistics import fmean

import uniter
from benchmarks.seeds import DEV, FOIL_MAKER, IMAGES, SEEDS, command, show, spread, trained
from uniter.config.commands import Decoding
from uniter.inference import generate_file as files
from uniter.inference.runner import Runner
from uniter.inference.text_metrics import nli_metrics, text_metrics
from uniter_data.storage.json_files import read_json_map

_ON_DEV = ("--txt_db", DEV, "--img_db", IMAGES)


def _evaluated(recipe: str, *flags: object) -> None:
    runs, output = [trained(recipe, seed) for seed in SEEDS], Path(f"runs/{recipe}-eval")
    command("eval-mlm", "--checkpoint", *runs, *_ON_DEV, "--output_dir", output, *flags)
    for condition, figures in read_json_map(output / "metrics.json").items():
        if isinstance(figures, dict):
            gain = "; gain {bits_per_token:.3f} bits ({low:.3f} to {high:.3f})"
            shown = gain.format(**figures["gain"]) if "gain" in figures else ""
            print(f"{recipe}, {condition}: {spread(figures['nll_by_run'], '.3f')} nats{shown}")


def sprint() -> None:
    _evaluated("sprint", "--no_shuffled")


def fast() -> None:
    _evaluated("fast", "--no_shuffled")


def best() -> None:
    controls = [trained("best-blind", seed) for seed in SEEDS]
    _evaluated("best", "--blind_checkpoint", *controls, "--image_dir", "flickr8k/images")


def foils() -> None:
    pairs, scores = Path("runs/foils.jsonl"), Path("runs/foil-scores.jsonl")
    pairs.parent.mkdir(exist_ok=True)
    pairs.write_bytes(subprocess.check_output([sys.executable, FOIL_MAKER, DEV]))
    for recipe, field in (("best", '"wins": true'), ("best-blind", '"blind_wins": true')):
        shares = []
        for seed in SEEDS:
            model = "--checkpoint", trained(recipe, seed), "--img_db", IMAGES
            command("score", *model, "--input", pairs, "--output", scores)
            shares.append(fmean(field in line for line in scores.read_text().splitlines()))
        print(f"foils, {recipe}: the true caption wins {spread(shares)}")


def match() -> None:
    found = []
    for seed in SEEDS:
        run, output = trained("match", seed), Path(f"runs/match-eval-{seed}")
        command(
            "eval-retrieval",
            "--checkpoint",
            run,
            *_ON_DEV,
            "--max_images=100",
            "--output_dir",
            output,
        )
        found.append(read_json_map(output / "metrics.json"))
    for way in ("image_retrieval", "text_retrieval"):
        show(f"match, {way}", [{k: m[way][k] for k in ("r1", "r5", "r10")} for m in found])


def caption() -> None:
    runners = [uniter.load(trained("caption", seed), img_db=IMAGES).runner for seed in SEEDS]
    for name, beams, shuffled in (
        ("greedy", 1, False),
        ("5 beams", 5, False),
        ("shuffled", 1, True),
    ):
        results = (
            _generated(runner, files.caption_prompts(runner, Path(DEV), shuffled), beams)
            for runner in runners
        )
        show(f"caption, {name}", map(text_metrics, results), ".1f")


def nli() -> None:
    data = [{"db": "snli_train.tsv", "tasks": "nli"}]
    found = []
    for seed in SEEDS:
        keys = {"model_config": "tiny", "train_batch_size": 1536, "num_train_steps": 200}
        run = uniter.pretrain(
            keys | {"learning_rate": 1e-3, "pool_unseen_tokens": True, "train_datasets": data},
            seed=seed,
            output_dir=f"runs/nli-{seed}",
        )
        prompts = files.text_prompts(run.model.runner, "nli", Path("snli_dev.tsv"), {})
        found.append(nli_metrics(_generated(run.model.runner, prompts)))
    show("nli", found)


def _generated(runner: Runner, prompts: files.Prompts, beams: int = 1) -> list:
    return files.generate_all(runner, prompts, None, Decoding(beams=beams))


PARTS = {part.__name__: part for part in (sprint, fast, best, foils, match, caption, nli)}

if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - set(PARTS):
        sys.exit(f"No part is called {min(unknown)}. Choose among {', '.join(PARTS)}.")
    for name in sys.argv[1:] or PARTS:
        PARTS[name]()
