"""Where results may be written. A command replaces its own earlier results, and nothing else.

A result is known by its content, so it stays ours when it is copied. Predictions take any form
that a task gives them, and are known by a hidden list beside them.
"""

import codecs
import json
import re
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TextIO

from uniter_data import InputError
from uniter_data.storage.json_files import read_json_map, write_json
from uniter_data.storage.ownership import Inputs, check_holds_no_input
from uniter_data.storage.staging import staged_file

METRICS, REPORT, PLOTS = "metrics.json", "report.html", "plots.pdf"
TOKENS, PHRASES, RUNS = "tokens.jsonl", "phrases.jsonl", "runs.csv"
RESULTS, BREAKDOWN, OVERLAPS, DIFFERENCES = "results", "breakdown", "overlaps", "differences"
SWEEP, PER_LABEL = "sweep", "per_label"


def table_files(*names: str) -> tuple[str, ...]:
    return tuple(f"{name}.{suffix}" for name in names for suffix in ("csv", "md", "tex"))


def stamp(command: str) -> str:
    """The words by which a table or a plot is known as ours."""
    return f"Written by uniter {command}, which replaces this file"


_PREDICTION_LIST = ".predictions.json"
_PREDICTIONS = (
    *(f"predictions.{suffix}" for suffix in ("jsonl", "json", "csv", "npz")),
    *("logits.npz", "scores.json"),
)
_FILES = {
    "eval-mlm": (METRICS, REPORT, PLOTS, TOKENS, *table_files(RESULTS, BREAKDOWN)),
    "ablate": (METRICS, REPORT, PLOTS, PHRASES, *table_files(RESULTS, BREAKDOWN, OVERLAPS)),
    "eval-retrieval": (METRICS, *table_files(RESULTS)),
    "predict": (METRICS, REPORT, *table_files(RESULTS, PER_LABEL), *_PREDICTIONS),
    "compare": (REPORT, PLOTS, RUNS, *table_files(RESULTS, DIFFERENCES, SWEEP)),
}
_BY_COLUMNS = {  # with which a CSV file begins
    b"checkpoint,step,data,condition,": "eval-mlm",
    b"direction,condition,overlap,": "ablate",
    b"direction,r1,r5,r10": "eval-retrieval",
    b"condition,metric,value,low,high": "predict",
    b"label,precision,recall,f1,support,predicted": "predict",
    b"run,group,seed,updates": "compare",
    b"group,figure,mean,lowest,highest": "compare",
    b"figure,line,key,value,mean,": "compare",
    b"group,baseline,figure,difference,": "compare",
}
_STAMP = stamp("([a-z-]+)").encode()
_BY_TITLE = {
    "What the image contributes": "eval-mlm",
    "Masked language modelling": "eval-mlm",
    "Masked words across checkpoints and data": "eval-mlm",
    "Cross-modal ablation": "ablate",
    "Evaluations compared": "compare",
    "Predictions": "predict",
    "Runs compared": "compare",
    "Captions and their images": "check",
}
_BY_KEYS = (  # of a JSON file, or of the first line of JSON Lines
    ("eval-mlm", {"id", "position", "token_id", "nll", "guess"}),
    ("eval-mlm", {"evaluations", "whole_words"}),
    ("ablate", {"words", "phrases", "overlap"}),
    ("ablate", {"phrase", "hidden_regions", "nll"}),
    ("eval-retrieval", {"images", "captions", "image_retrieval", "text_retrieval"}),
    ("predict", {"task", "examples", "labelled", "conditions"}),
    ("score", {"tokens", "log_probs", "pll"}),
    ("score", {"blind_caption_pll", "blind_foil_pll", "blind_wins"}),
    ("score", {"text_wins", "image_wins", "group_wins"}),
    ("generate", {"generated", "references"}),
)
_RUNS_OWN = (
    *("run.json", "metrics.jsonl", "spikes.jsonl", REPORT, ".lock"),
    *("checkpoints", "tensorboard", "trackers", "profile"),
)
_READ_BYTES = 4 << 20


@contextmanager
def staged_text(file: Path, encoding: str = "utf-8") -> Iterator[TextIO]:
    """Open a text file for writing. It gets its name only when the block ends without an error."""
    with (
        staged_file(file) as path,
        path.open("w", encoding=encoding, errors="backslashreplace", newline="") as opened,
    ):
        yield opened


def save_json(file: Path, content: Any) -> None:
    with staged_file(file) as path:
        write_json(path, content)


def maker_of(file: Path) -> str | None:
    """Return the command that wrote a file, judged by its content, or None if it is not ours."""
    with file.open("rb") as opened:
        start = opened.read(_READ_BYTES)
        if start.startswith(b"%PDF"):  # which names its creator near its end
            opened.seek(max(0, file.stat().st_size - _READ_BYTES))
            stamped = re.search(rb"/Creator\s\(" + _STAMP, opened.read())
            return stamped[1].decode() if stamped else None
    if stamped := re.match(rb"(?:%|<!--) " + _STAMP, start):
        return stamped[1].decode()
    if title := re.search(rb"<title>(.*?)</title>\s*<style>", start[:1024]):
        return _BY_TITLE.get(title[1].decode(errors="replace"))
    for columns, command in _BY_COLUMNS.items():
        if start.startswith((columns, codecs.BOM_UTF8 + columns)):
            return command
    first: Any = None
    with suppress(ValueError, RecursionError):
        first, _ = json.JSONDecoder().raw_decode(start.decode(errors="replace"))
    if not isinstance(first, dict):
        return None
    if isinstance(first.get("blind"), dict) and first["blind"].keys() >= {"nll", "top1", "top5"}:
        return "eval-mlm"
    return next((command for command, keys in _BY_KEYS if first.keys() >= keys), None)


def claim_folder(folder: Path, command: str) -> None:
    """Make the folder for a command's results, unless they would replace or mix with others'."""
    if (folder / "run.json").exists():
        raise InputError(
            f"{folder} is a training run. Name another folder, such as {folder / 'eval'}."
        )
    _check_not_a_runs(folder)
    if _is_stored(folder):
        raise InputError(f"{folder} holds a database, a model or vectors. Name a new folder.")
    own, predictions = _FILES[command], earlier_predictions(folder)
    for name in sorted({*own, *predictions}.union(*_FILES.values())):
        if (file := folder / name).is_file():
            maker = "predict" if name in predictions else maker_of(file)
            if maker != command and (maker or name in own):
                raise InputError(f"{_whose(file, maker, command)} Name another --output_dir.")
        elif file.is_dir() and name in own:
            raise InputError(f"{file} is a folder. Name another --output_dir.")
    folder.mkdir(parents=True, exist_ok=True)


def remove_earlier_results(folder: Path, command: str, written: Iterable[str]) -> None:
    """Remove what the command wrote before but not now, as it would pass for a new result."""
    for name in set(_FILES[command]) - set(written):
        if (folder / name).is_file() and maker_of(folder / name) == command:
            (folder / name).unlink()


def claim_prediction(file: Path) -> None:
    """Refuse to replace a file that `predict` did not write. A task may choose any name."""
    if file.is_file() and file.name not in earlier_predictions(file.parent):
        raise InputError(f"{_whose(file, None, 'predict')} Name another --output_dir.")


def claim_file(
    file: Path, command: str, inputs: Inputs = (), overwrite: bool | None = None
) -> None:
    """Refuse a file that `command` may not replace. `overwrite` is None without such a flag."""
    if file.is_dir():
        raise InputError(f"{file} is a folder. Name a new file.")
    check_holds_no_input(file, inputs)
    _check_not_a_runs(file)
    if not file.is_file() or not file.stat().st_size or (maker := maker_of(file)) == command:
        return
    if any(map(_is_stored, file.resolve().parents[:2])):
        raise InputError(f"{file} lies in a database or a model, and is kept. Name a new file.")
    if not overwrite:
        flag = "" if overwrite is None else ", or pass --overwrite"
        raise InputError(f"{_whose(file, maker, command)} Name a new file{flag}.")


def claim_json_lines(output: Path, command: str, inputs: Inputs, overwrite: bool) -> None:
    claim_file(output, command, inputs, overwrite)
    if output.suffix.lower() in (".csv", ".tsv", ".xlsx"):
        raise InputError(f"--output {output}: the output is JSON Lines. Name a .jsonl file.")


def _whose(file: Path, maker: str | None, command: str) -> str:
    origin = f"from `uniter {maker}`" if maker else f"not from `uniter {command}`"
    return f"{file} exists and is {origin}, so it is kept."


def _is_stored(folder: Path) -> bool:
    is_database = (folder / "data.mdb").exists() or any(folder.glob("[fa]*/data.mdb"))
    is_model = (folder / "config.json").exists() and any(folder.glob("model.[sp]*"))
    are_vectors = (folder / "meta.json").exists() and (folder / "ids.jsonl").exists()
    return is_database or is_model or are_vectors


def _check_not_a_runs(path: Path) -> None:
    real = path.resolve()
    for folder in real.parents:
        if real.relative_to(folder).parts[0] in _RUNS_OWN and (folder / "run.json").is_file():
            raise InputError(f"{path} belongs to the training run {folder}. Name another place.")


def earlier_predictions(folder: Path) -> list[str]:
    """Name the files that `predict` wrote in the folder, and that nobody has changed since."""
    if (folder / _PREDICTION_LIST).is_file():
        listed = read_json_map(folder / _PREDICTION_LIST).items()
        present = {file.name for file in folder.iterdir() if file.is_file()}
        return [name for name, mark in listed if name in present and mark == _mark(folder / name)]
    # Before there were lists, only the metrics beside them tell.
    if (folder / METRICS).is_file() and maker_of(folder / METRICS) == "predict":
        return [name for name in (METRICS, REPORT, *_PREDICTIONS) if (folder / name).is_file()]
    return []


def list_predictions(folder: Path, names: Iterable[str]) -> None:
    save_json(folder / _PREDICTION_LIST, {name: _mark(folder / name) for name in names})


def remove_predictions(folder: Path) -> None:
    for name in earlier_predictions(folder):
        (folder / name).unlink()
    (folder / _PREDICTION_LIST).unlink(missing_ok=True)


def _mark(file: Path) -> list[int] | bool:
    """Return the file's size and a checksum of its start, or False if there is no such file."""
    if not file.is_file():
        return False
    with file.open("rb") as opened:
        return [file.stat().st_size, zlib.crc32(opened.read(_READ_BYTES))]
