"""Every key of a training config, with its type, default and meaning."""

from dataclasses import MISSING, dataclass, field
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field


def _as_list(value: Any) -> Any:
    return [] if value is None else value if isinstance(value, list | tuple) else [value]


def _as_names(value: Any) -> Any:
    """As people list them: `"a, b"`, `"a b"` or `["a", "b"]`."""
    return " ".join(map(str, _as_list(value))).replace(",", " ").split()


def _lower(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


Count = Annotated[int, Field(ge=1)]
NonNegative = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Probability = Annotated[float, Field(ge=0, le=1)]
BelowOne = Annotated[float, Field(ge=0, lt=1)]
Strings = Annotated[list[str], BeforeValidator(_as_list)]
AnyCase = BeforeValidator(_lower)
Precision = Literal["auto", "fp32", "bf16", "fp16"]
OptimizerName = Literal["adamw", "adam", "adamax", "muon", "fused_adam", "fused_lamb"]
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


@dataclass(kw_only=True)
class TrainingConfig:
    warmup_share: ClassVar[float] = 0.05  # of the run, unless warmup_steps is given
    keeps_best: ClassVar[bool] = False  # whether the run stands for its best checkpoint

    output_dir: str = key("the run folder", neutral=True)
    model_config: str = key("tiny, tiny-deep, small, base, large or a file (the checkpoint's)", "")
    checkpoint: str | None = key("initial weights: .pt file, checkpoint or text encoder", None)
    tokenizer: str | None = key("for data that names no tokenizer", None)
    train_datasets: Datasets = key("JSON list of {name, db, img, tasks, mix_ratio}")
    val_datasets: Datasets = key("the same without mix_ratio", factory=list, neutral=True)
    plugins: Strings = key("Python files that register tasks", factory=list, neutral=True)

    train_batch_size: Count = key("tokens in a batch, padding included", 10240)
    val_batch_size: Count = key("tokens in a validation batch", 10240, neutral=True)
    gradient_accumulation_steps: Count = key("batches per process in an update", 1)
    batches_per_update: Count | None = key(
        "batches in an update, shared among any number of ranks", None
    )
    num_train_steps: Count = key("updates in the run", 200000)
    warmup_steps: Annotated[int, Field(ge=0)] | None = key("default: 5% of the run", None)
    valid_steps: Count = key("updates between validations", 5000, neutral=True)
    save_steps: Count | None = key("default: valid_steps", None, neutral=True)
    log_steps: Count = key("updates between log lines", 100, neutral=True)
    report_to: Trackers = key(
        "any of tensorboard (the default), wandb and mlflow; or none",
        factory=lambda: ["tensorboard"],
        neutral=True,
    )
    keep_checkpoints: int = key("newest checkpoints to keep; -1: all", 3, neutral=True)

    optim: Annotated[OptimizerName, AnyCase] = key("the optimizer", "adamw")
    learning_rate: NonNegative = key("the peak learning rate", 5e-5)
    decay: Annotated[Decay, AnyCase] = key("after warm-up: linear, cosine, wsd, constant", "linear")
    decay_share: Probability = key("under wsd, the share of the run that decays", 0.2)
    branch_from: str | None = key("under wsd, another run's checkpoint to decay from", None)
    muon_precision: Annotated[Literal["fp32", "bf16"], AnyCase] = key(
        "of Muon's orthogonalising", "fp32"
    )
    betas: tuple[BelowOne, BelowOne] = key("Adam's betas", (0.9, 0.98))
    lr_mul: NonNegative = key("multiplies the rate of a task's own head", 1.0)
    embedding_lr_mul: NonNegative = key("multiplies the rate of the word embeddings", 1.0)
    freeze: Strings = key("patterns of parameters that are not trained", factory=list)
    early_stopping: Count | None = key("stop after so many validations without a gain", None)
    weight_decay: NonNegative = key("not applied to biases or LayerNorm", 0.01)
    grad_norm: float = key("clip gradients to this norm; -1: never", 5.0)
    dropout: BelowOne = key("overrides the model config's", 0.1)
    local_init: bool = key("from scratch, start by attending to neighbouring words", False)
    word_init: bool = key("from scratch, start word vectors from counts in the captions", False)
    pool_unseen_tokens: bool = key("train tokens absent from the data as one class", False)

    mlm_prob: Probability = key("share of tokens masked", 0.15)
    mrm_prob: Probability = key("share of regions masked", 0.15)
    itm_neg_prob: Probability = key("share of mismatched pairs in itm", 0.5)
    itm_ot_lambda: NonNegative = key("weight of word-region alignment", 0.1)

    max_txt_len: int = key("longer training captions are left out; -1: none", 60)
    conf_th: float = key("region confidence threshold; -1: use num_bb", 0.2)
    max_bb: Count = key("most regions of an image", 100)
    min_bb: Annotated[int, Field(ge=0)] = key("fewest regions of an image", 10)
    num_bb: Count = key("regions of an image when conf_th is -1", 36)
    compressed_db: bool = key("use the _compressed image database", False, neutral=True)

    seed: int = key("fixes every random draw", 42)
    fp16: bool = key("allow mixed precision on a GPU", True, neutral=True)
    precision: Annotated[Precision, AnyCase] = key("outranks fp16", "auto")
    fp16_allreduce: bool = key("exchange gradients as float16", False)
    compile: bool = key("compile the encoder's layers with torch.compile", False)
    static_shapes: bool = key("one shape for each task; on a GPU, CUDA graphs", False)
    activation_checkpointing: bool = key("trade time for memory", False, neutral=True)
    n_workers: Annotated[int, Field(ge=0)] = key("loader processes per rank", 4, neutral=True)
    pin_mem: bool = key("pin batches for copying to a GPU", True, neutral=True)
