"""The options of the commands that run a trained model. Each field becomes a flag."""

import math
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any, Literal

from uniter.config.schema import Count, Precision, key

MAX_NEW_TOKENS, MAX_BEAMS = 64, 256
RERANKED = 32


@dataclass(kw_only=True)
class RegionOptions:
    conf_th: float | None = key("region confidence threshold; -1 for a fixed number", None)
    max_bb: Count | None = key("most regions of an image", None)
    min_bb: int | None = key("fewest regions of an image", None)
    num_bb: Count | None = key("regions of an image when conf_th is -1", None)
    compressed_db: bool = key("use the _compressed layout", False)

    @property
    def region_options(self) -> dict[str, Any]:
        """The keywords of DetectFeatLmdb that the user chose."""
        chosen = {name: getattr(self, name) for name in ("conf_th", "max_bb", "min_bb", "num_bb")}
        chosen["compress"] = self.compressed_db or None
        return {name: value for name, value in chosen.items() if value is not None}


@dataclass(kw_only=True)
class CheckpointOptions:
    checkpoint: str = key("a run folder, a checkpoint's folder or a .pt file")
    model_config: str | None = key("for a .pt file: a BERT config file, or a size", None)
    plugins: list[Path] = key("Python files that define its tasks and model changes", factory=list)


@dataclass(kw_only=True)
class ModelOptions(RegionOptions, CheckpointOptions):
    img_db: Path | None = key("the image database", None)
    batch_size: Count = key("tokens in a batch", 10240)
    precision: Precision = key("of the forward pass", "fp32")


@dataclass(kw_only=True)
class SentenceOptions(ModelOptions):
    """For the commands that take text, and photographs or keys."""

    img_db: Path | None = key("an image database, so that images can be named by key", None)
    tokenizer: str | None = key("for a .pt file (default: bert-base-cased)", None)


@dataclass(kw_only=True, frozen=True)
class Decoding:
    """Greedy, unless it has `beams`, or any of `temperature`, `top_k` and `top_p`, which sample."""

    max_new_tokens: Count = key("the longest output", MAX_NEW_TOKENS)
    beams: Count | None = key("search with so many texts (default: greedy)", None)
    length_penalty: float | None = key("with --beams: higher favours longer (default: 1)", None)
    temperature: float | None = key("sample, with the logits divided by this", None)
    top_k: Count | None = key("sample among so many likeliest tokens", None)
    top_p: float | None = key("sample among the fewest tokens that reach this probability", None)
    seed: int = key("of sampling", 0)

    def __post_init__(self) -> None:
        from uniter_data import InputError  # late, as it brings torch in

        most = {"beams": MAX_BEAMS, "temperature": 1e6, "top_k": 10**9, "top_p": 1}
        for name, limit in most.items():
            if (value := getattr(self, name)) is not None and not 0 < value <= limit:
                raise InputError(f"{name} is {value}. Make it above 0 and at most {limit:,.0f}.")
        if self.beams and self.samples:
            raise InputError("Beam search does not sample. Give beams, or temperature and top_*.")
        if self.length_penalty is not None and not (
            self.beams and math.isfinite(self.length_penalty)
        ):
            raise InputError("length_penalty is a number that goes with beams. Give both.")

    @property
    def samples(self) -> bool:
        return any((self.temperature, self.top_k, self.top_p))


@dataclass(kw_only=True)
class EvaluationOptions(ModelOptions):
    txt_db: Path = key("the text database")
    output_dir: Path = key("where the results go")
    n_workers: int = key("loader processes per rank", 4)

    def data_names(self) -> dict[str, str | None]:
        """Return the databases' paths, which metrics.json records."""
        return {"txt_db": str(self.txt_db), "img_db": str(self.img_db) if self.img_db else None}


@dataclass(kw_only=True)
class MlmOptions(EvaluationOptions):
    checkpoint: list[str] = key("a run, a checkpoint or a .pt file; one for each seed")  # type: ignore[assignment]
    img_db: Path | None = key("the image database; without it, only blind", None)
    blind_checkpoint: list[str] = key("controls trained on text alone", factory=list)
    image_dir: Path | None = key("the photographs, to show in the report", None)
    no_shuffled: bool = key("leave out the shuffled condition", False)
    whole_words: bool = key("mask the pieces of a word together", False)
    group_by: list[str] = key("fields of the records to break the figures down by", factory=list)
    word_classes: Path | None = key("a table of word and class, to do so by class", None)


@dataclass(kw_only=True)
class MlmSeriesOptions(MlmOptions):
    """All of `eval-mlm`'s flags. They may ask for several evaluations."""

    txt_db: list[Path] = key("one or several text databases")  # type: ignore[assignment]
    img_db: list[Path] = key(
        "one image database, or one for each; without, only blind", factory=list
    )  # type: ignore[assignment]
    every_checkpoint: bool = key("score all of a run's checkpoints that are not scored yet", False)
    watch: bool = key("do so until the run ends or dies", False)
    watch_timeout: Count = key("seconds to wait for a stopped run to start again", 30)

    def single(self, data: int, **changes: Any) -> MlmOptions:
        """The evaluation of one text database, by its number."""
        img_db = self.img_db[data % len(self.img_db)] if self.img_db else None
        values = {each.name: getattr(self, each.name) for each in fields(MlmOptions)}
        values.update(txt_db=self.txt_db[data], img_db=img_db, **changes)
        return MlmOptions(**values)


@dataclass(kw_only=True)
class AblationOptions(ModelOptions):
    checkpoint: list[str] = key("a run, a checkpoint or a .pt file; one for each seed")  # type: ignore[assignment]
    input: Path = key("a table of image, text, phrase and boxes, or Flickr30k Entities' folder")
    img_db: Path = key("the image database")
    output_dir: Path = key("where the results go")
    overlap: list[float] = key(
        "a region is the object's above this share (0.5); several give a curve", factory=list
    )
    images: Path | None = key("use only the images in this list", None)
    group_by: list[str] = key("columns to break the figures down by, such as type", factory=list)
    image_dir: Path | None = key("the report's photographs, if not where they were read", None)
    tokenizer: str | None = key("for a .pt file (default: bert-base-cased)", None)
    strict: bool = key("stop at the first broken row", False)
    n_workers: int = key("loader processes per rank", 4)


@dataclass(kw_only=True)
class RetrievalOptions(EvaluationOptions):
    img_db: Path = key("the image database")
    max_images: Count = key("use the first N images", 1000)
    rerank: int | None = key(
        f"after itc: candidates for the matching head (default: {RERANKED}); 0: none; -1: all", None
    )


@dataclass(kw_only=True)
class TableOptions:
    """How `predict` reads a table."""

    input: list[Path] = key("tables to predict, in place of --txt_db", factory=list)
    split: list[str] = key("only these splits of them; or all", factory=list)
    keep_columns: list[str] = key("further columns that a task of your own reads", factory=list)
    label_separator: str | None = key("between a row's labels (default: any of , ; |)", None)
    similar_labels: Literal["merge", "keep"] | None = key("such as Yes and yes", None)
    decimal_comma: bool = key("a label that is a number is written as 1,5", False)
    tokenizer: str | None = key("for a .pt file (default: bert-base-cased)", None)
    allow_unknown_tokens: bool = key("even where they are most of the text", False)
    strict: bool = key("stop if a row or its image cannot be read", False)


@dataclass(kw_only=True)
class PredictionOptions(TableOptions, EvaluationOptions):
    txt_db: Path | None = key("the text database", None)  # type: ignore[assignment]
    blind_checkpoint: str | None = key("a control that was trained without images", None)
    img_db: Path | None = key('the image database; for vcr, "annotated;detected"', None)
    task: str | None = key("where the checkpoint has several; retrieval works zero-shot", None)
    format: Literal["jsonl", "csv"] = key("csv is written as well", "jsonl")
    image_dir: Path | None = key("the photographs, if not beside --input or where read", None)
    prompt: str | None = key('score labels at its mask, as in "A [MASK] {object} ."', None)
    labels: list[str] = key("with a prompt: those to choose from, with no training", factory=list)
    label_words: str | None = key("a JSON map from labels to words for the prompt", None)
    answers: Path | None = key("vqa: ans2label.json, if the checkpoint lacks it", None)
    save_logits: bool = key("vqa: write logits.npz too", False)
    use_img_type: Literal["true", "false"] | None = key("nlvr2: as a .pt file was trained", None)

    def data_names(self) -> dict[str, str | None]:
        table = {"txt_db": None, "input": ", ".join(map(str, [*self.input, *self.split]))}
        return super().data_names() | (table if self.input else {})

    @property
    def task_options(self) -> dict[str, Any]:
        given = {n: v for n, v in asdict(self).items() if n in ("answers", "save_logits") and v}
        given |= {"prompt": self.prompt, "label_words": self.label_words}
        given["labels"] = self.labels[0] if len(self.labels) == 1 else self.labels or None
        return given | ({"use_img_type": self.use_img_type == "true"} if self.use_img_type else {})


@dataclass(kw_only=True)
class LabelCurveOptions:
    input: Path | None = key("a table for prepare-task, in place of the text databases", None)
    test_fraction: float = key("of the table's images, held out to test on", 0.2)
    fractions: list[float] = key("shares of the training images", factory=lambda: [0.01, 0.1, 1.0])
    seeds: list[int] = key("a run for each", factory=lambda: [1, 2, 3])
    baseline: str | None = key("the other start, such as a text encoder (default: random)", None)
