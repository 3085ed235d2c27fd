"""Three tasks on shares of their labels, from pretrained models and from scratch.

Pretraining sees REST. Fine-tuning sees TUNED, its rate is chosen on CHOOSING, and dev scores it.
"""

import shutil
from functools import cache
from pathlib import Path
from statistics import fmean

from matplotlib.figure import Figure

from benchmarks.seeds import SEEDS, command, show, spread
from benchmarks.transfer.data import BOXES, CHOOSING, DEV, IMAGES, PROMPT, REST, RUNS, TUNED, Split
from benchmarks.transfer.recipe import recall, trained
from uniter.runs import Run
from uniter_data.storage.json_files import read_json_map, write_json

FRACTIONS, RATES = (0.01, 0.1, 1.0), (2e-5, 1e-4, 5e-4, 2e-3)
_TITLES = {"referring": "referring expressions", "colours": "colour_qa", "retrieval": "retrieval"}
_SHARED = (
    "--dropout=0",
    "--n_workers=0",
    "--num_train_steps=200",
    "--save_steps=200",
    "--report_to=none",
)
_SCRATCH = ("--model_config=tiny-deep",)
# Retrieval trains on captions, so there a new model gets the recipe's counted start too.
_COUNTED = "--local_init", "--word_init", "--region_init"
# Each mix has the updates that take about the same time.
_MIXES = {
    "mlm": ({"mlm": 1}, 400),
    "mlm+itc": ({"mlm": 3, "itc": 1}, 400),
    "mlm+itm": ({"mlm": 3, "itm": 1}, 400),
    "mlm+mrfr": ({"mlm": 3, "mrfr": 1}, 400),
}
_MIXES_RATES = {"referring": 2e-3, "colours": 1e-4, "retrieval": 1e-4}  # of fine-tuning


def scores(
    task: str, start: Path | None, fraction: float, rate: float, seed: int
) -> dict[str, float]:
    """Fine-tune, and score by split. Only the scores are kept, as there are a hundred such runs."""
    run = RUNS / f"curves/{task}-{start.name if start else 'scratch'}-{fraction:g}-{rate:g}-{seed}"
    if not (kept := Path(f"{run}.json")).exists():
        keys = "--train_fraction", fraction, "--learning_rate", rate, "--seed", seed, *_SHARED
        new = (*_SCRATCH, *_COUNTED) if task == "retrieval" else _SCRATCH
        weights = ("--checkpoint", start) if start else new
        command("finetune", *_task_flags(task), *keys, *weights, "--output_dir", run)
        write_json(kept, {split.name: _score(task, run, split) for split in (CHOOSING, DEV)})
        shutil.rmtree(run)
    return read_json_map(kept)


def _task_flags(task: str) -> tuple[object, ...]:
    own = {
        "referring": ("--task=referring", "--train_txt_db", TUNED.phrases),
        "colours": ("--task=classify", "--prompt", PROMPT, "--train_txt_db", TUNED.questions),
        "retrieval": ("--task=itc", "--train_txt_db", TUNED.captions),
    }
    # For referring, the batch size counts phrases, and not tokens.
    images, batch_size = (BOXES, 64) if task == "referring" else (IMAGES, 1280)
    return *own[task], "--train_img_db", images, "--train_batch_size", batch_size


def _score(task: str, run: Path, split: Split) -> float:
    if task == "retrieval":
        return recall(run, split)
    txt_db, img_db, metric = (
        (split.phrases, BOXES, "acc")
        if task == "referring"
        else (split.questions, IMAGES, "accuracy")
    )
    data = "--txt_db", txt_db, "--img_db", img_db, "--n_workers=0"
    command("predict", "--checkpoint", run, *data, "--output_dir", run / split.name)
    return read_json_map(run / split.name / "metrics.json")[metric]


def best_rate(task: str, start: Path | None, fraction: float) -> float:
    return max(RATES, key=lambda rate: scores(task, start, fraction, rate, SEEDS[0])[CHOOSING.name])


@cache
def pretrained() -> Path:
    return trained("rest", REST, SEEDS[0])


def curves() -> None:
    figure = Figure(figsize=(9, 2.8), layout="constrained")
    for axes, (task, title) in zip(figure.subplots(1, 3), _TITLES.items()):
        for name, start in (("pretrained", pretrained()), ("from scratch", None)):
            points = []
            for fraction in FRACTIONS:
                rate = best_rate(task, start, fraction)
                found = [scores(task, start, fraction, rate, seed)[DEV.name] for seed in SEEDS]
                print(f"{task}, {name}, {fraction:.0%} at {rate:g}: {spread(found)}", flush=True)
                points.append([100 * value for value in (fmean(found), min(found), max(found))])
            means, lows, highs = zip(*points)
            axes.semilogx(FRACTIONS, means, "o-", label=name)
            axes.fill_between(FRACTIONS, lows, highs, alpha=0.2)
        axes.set_xticks(FRACTIONS, [f"{fraction:.0%}" for fraction in FRACTIONS])
        measure = "recall at 1 among 100" if task == "retrieval" else "accuracy"
        axes.set(title=title, xlabel="share of the labels", ylabel=f"{measure} (%)", ylim=(0, 100))
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
    figure.axes[0].legend(loc="lower right", frameon=False)
    figure.savefig(RUNS / "label_curves.png", dpi=110)


def objective(name: str) -> None:
    """Short runs, each fine-tuned on a tenth of the labels."""
    mix, updates = _MIXES[name]
    flags = "--num_train_steps", updates, "--itm_ot_lambda=0"
    runs = [trained(name, REST, seed, *flags, mix=mix) for seed in SEEDS]
    found = (
        {task: scores(task, run, 0.1, rate, seed)[DEV.name] for task, rate in _MIXES_RATES.items()}
        for seed, run in zip(SEEDS, runs)
    )
    show(f"{name}, {spread(map(_training_seconds, runs), '.0f')} s", found)


def _training_seconds(run: Path) -> float:
    lines = [line for line in Run(run).history if line["split"] == "train"]
    return lines[-1]["step"] * fmean(line["seconds_per_update"] for line in lines)


def objectives() -> None:
    for name in _MIXES:
        objective(name)
