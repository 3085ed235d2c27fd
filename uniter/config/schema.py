"""Every key of a training config, with its type, default and meaning."""

from collections.abc import Collection, Mapping
from dataclasses import MISSING, dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Self

from pydantic import BeforeValidator, Field


def _as_list(value: Any) -> Any:
    return [] if value is None else value if isinstance(value, list | tuple) else [value]


def _as_names(value: Any) -> Any:
    """Split names as people list them: `"a, b"`, `"a b"` or `["a", "b"]`."""
    return " ".join(map(str, _as_list(value))).replace(",", " ").split()


def _lower(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


Count = Annotated[int, Field(ge=1)]
Epochs = Annotated[float, Field(gt=0, le=1e6)]
NonNegative = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Probability = Annotated[float, Field(ge=0, le=1)]
BelowOne = Annotated[float, Field(ge=0, lt=1)]
Strings = Annotated[list[str], BeforeValidator(_as_list)]
Names = Annotated[list[str], BeforeValidator(_as_names)]
AnyCase = BeforeValidator(_lower)
Precision = Literal["auto", "fp32", "tf32", "bf16", "fp16"]
OptimizerName = Literal["adamw", "adam", "adamax", "muon", "fused_adam", "fused_lamb"]
MaskedUnit = Literal["token", "word", "span"]
Decay = Literal["linear", "cosine", "wsd", "constant"]
TrackerName = Literal["tensorboard", "wandb", "mlflow", "none"]
Trackers = Annotated[list[Annotated[TrackerName, AnyCase]], BeforeValidator(_as_names)]


def key(help: str, default: Any = MISSING, factory: Any = MISSING, neutral: bool = False) -> Any:
    """A `neutral` key does not alter the trained weights, so it may change on resuming."""
    return field(
        default=default, default_factory=factory, metadata={"help": help, "neutral": neutral}
    )


@dataclass(kw_only=True)
class DatasetConfig:
    name: str = ""
    db: Strings
    img: Strings = field(default_factory=list)
    tasks: Annotated[list[Annotated[str, AnyCase]], BeforeValidator(_as_list)]
    mix_ratio: Annotated[list[NonNegative], BeforeValidator(_as_list)] = field(default_factory=list)
    options: dict[str, Any] = field(default_factory=dict)


Datasets = Annotated[list[DatasetConfig], BeforeValidator(_as_list)]


class Given(NamedTuple):
    """What the user set, as opposed to the defaults."""

    in_file: Mapping[str, Any]
    flags: Collection[str]
    size_is_a_recipes: bool = False  # such a model_config yields to a checkpoint's
    repeats: Path | None = None  # the run.json that the keys come from
    keys: Collection[str] = ()  # all that have a value, also from a task's own defaults


@dataclass(kw_only=True)
class MaskingKeys:
    """A dataset's `options` may override each of these."""

    mlm_prob: Probability = key("share of tokens masked", 0.15)
    masking: Annotated[MaskedUnit, AnyCase] = key("what is masked: token, word or span", "token")
    mask_words: str | None = key("a file of words to favour, or content", None)
    mask_words_share: Probability = key("share of the masks that go to mask_words", 1.0)
    mask_replace_prob: Probability = key("share of the masks that show the mask token", 0.8)
    random_replace_prob: Probability = key("share of the masks that show a random token", 0.1)
    mrm_prob: Probability = key("share of regions masked", 0.15)


@dataclass(kw_only=True)
class TrainingConfig(MaskingKeys):
    warmup_share: ClassVar[float] = 0.05  # of the run, unless warmup_steps is given
    validates_each_epoch: ClassVar[bool] = False  # unless valid_steps is given
    keeps_best: ClassVar[bool] = False  # whether the run stands for its best checkpoint
    given = Given({}, ())  # set on loading; it has no annotation, as it is no key

    output_dir: str = key("the run folder", neutral=True)
    model_config: str = key("tiny, tiny-deep, small, base, large or a file (the checkpoint's)", "")
    checkpoint: str | None = key("initial weights: .pt file, checkpoint or text encoder", None)
    tokenizer: str | None = key("for data that names no tokenizer", None)
    train_datasets: Datasets = key("JSON list of {name, db, img, tasks, mix_ratio}")
    val_datasets: Datasets = key("the same without mix_ratio", factory=list, neutral=True)
    plugins: Strings = key(
        "Python files that register tasks or model changes", factory=list, neutral=True
    )
    model_changes: Names = key("registered changes to make to the network", factory=list)

    train_batch_size: Count = key("tokens in a batch, padding included", 10240)
    val_batch_size: Count = key("tokens in a validation batch", 10240, neutral=True)
    gradient_accumulation_steps: Count = key("batches per process in an update", 1)
    batches_per_update: Count | None = key(
        "batches in an update, shared among any number of ranks", None
    )
    num_train_steps: Count = key("updates in the run", 200000)
    num_train_epochs: Epochs | None = key("in place of num_train_steps", None, neutral=True)
    warmup_steps: Annotated[int, Field(ge=0)] | None = key("default: 5% of the run", None)
    valid_steps: Count = key("updates between validations", 5000, neutral=True)
    save_steps: Count | None = key("default: valid_steps", None, neutral=True)
    log_steps: Count = key("updates between log lines", 100, neutral=True)
    report_to: Trackers = key(
        "any of tensorboard (the default), wandb and mlflow; or none",
        factory=lambda: ["tensorboard"],
        neutral=True,
    )
    profile_step: Count | None = key("trace three updates from this one on", None, neutral=True)
    keep_checkpoints: int = key("newest checkpoints to keep; -1: all", 3, neutral=True)
    keep_every: Count | None = key("also keep the weights of every Nth update", None, neutral=True)

    optim: Annotated[OptimizerName, AnyCase] = key("the optimizer", "adamw")
    learning_rate: NonNegative = key("the peak learning rate", 5e-5)
    decay: Annotated[Decay, AnyCase] = key("after warm-up: linear, cosine, wsd, constant", "linear")
    decay_share: Probability = key("under wsd, the share of the run that decays", 0.2)
    branch_from: str | None = key("under wsd, another run's checkpoint to decay from", None)
    muon_precision: Annotated[Literal["auto", "fp32", "bf16"], AnyCase] = key(
        "of Muon's orthogonalising", "auto"
    )
    betas: tuple[BelowOne, BelowOne] = key("Adam's betas", (0.9, 0.98))
    lr_mul: NonNegative = key("multiplies the rate of a task's own head", 1.0)
    embedding_lr_mul: NonNegative = key("multiplies the rate of the word embeddings", 1.0)
    freeze: Strings = key("patterns of parameters that are not trained", factory=list)
    lora_rank: Annotated[int, Field(ge=1, le=4096)] | None = key(
        "train only low-rank adapters and the heads", None
    )
    early_stopping: Count | None = key("stop after so many validations without a gain", None)
    weight_decay: NonNegative = key("not applied to biases or LayerNorm", 0.01)
    grad_norm: float = key("clip gradients to this norm; -1: never", 5.0)
    dropout: BelowOne = key("overrides the model config's", 0.1)
    local_init: bool = key("from scratch, start by attending to neighbouring words", False)
    word_init: bool = key("from scratch, start word vectors from counts in the captions", False)
    region_init: bool = key("from scratch, start words close to the images they describe", False)
    pool_unseen_tokens: bool = key("train tokens absent from the data as one class", False)

    itm_neg_prob: Probability = key("share of mismatched pairs in itm", 0.5)
    itm_ot_lambda: NonNegative = key("weight of word-region alignment", 0.1)
    val_mlm_prob: Probability = key("mlm_prob in validation", 0.15, neutral=True)
    val_mrm_prob: Probability = key("mrm_prob in validation", 0.15, neutral=True)
    val_itm_neg_prob: Probability = key("itm_neg_prob in validation", 0.5, neutral=True)
    match_sighted_batches: bool = key("a blind task with img gets a sighted run's batches", True)

    allow_validation_overlap: bool = key(
        "validate on examples that are trained on", False, neutral=True
    )
    allow_mixed_extractors: bool = key("take features of several extractors", False, neutral=True)
    allow_partial_checkpoint: bool = key("load those initial weights that fit", False, neutral=True)

    max_txt_len: int | None = key(
        "longer training captions are left out; -1: none; default: what the model takes", None
    )
    conf_th: float = key("region confidence threshold; -1: use num_bb", 0.2)
    max_bb: Count = key("most regions of an image", 100)
    min_bb: Annotated[int, Field(ge=0)] = key("fewest regions of an image", 10)
    num_bb: Count = key("regions of an image when conf_th is -1", 36)
    compressed_db: bool = key("use the _compressed image database", False, neutral=True)

    seed: int = key("fixes every random draw", 42)
    fp16: bool = key("allow mixed precision on a GPU", True, neutral=True)
    precision: Annotated[Precision, AnyCase] = key("outranks fp16", "auto")
    fp16_allreduce: bool = key("exchange gradients as float16", False)
    compile: bool = key("torch.compile the layers; implies static_shapes", False)
    static_shapes: bool = key("one shape for each task; on a GPU, CUDA graphs", False)
    activation_checkpointing: bool = key("trade time for memory", False, neutral=True)
    n_workers: Annotated[int, Field(ge=0)] = key("loader processes per rank", 4, neutral=True)
    pin_mem: bool = key("pin batches for copying to a GPU", True, neutral=True)

    @property
    def pads_to_static_shapes(self) -> bool:
        return self.static_shapes or self.compile

    @property
    def usual_warmup(self) -> int:
        return round(self.warmup_share * self.num_train_steps)

    def batches_in_an_update(self, world_size: int) -> int:
        return self.batches_per_update or world_size * self.gradient_accumulation_steps

    def replaced(self, **keys: Any) -> Self:
        """A copy with other values, which remembers what the user gave."""
        changed = replace(self, **keys)
        changed.given = self.given
        return changed
