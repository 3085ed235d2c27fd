"""Writing a model as a folder that transformers loads, and uploading it."""

import re
import shutil
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from safetensors.torch import save_file
from transformers import logging

from uniter.checkpoints.folder import CONFIG, EXTRACTOR_LIST, WEIGHTS
from uniter.checkpoints.head_names import as_stored
from uniter.checkpoints.hub import modeling_uniter
from uniter.checkpoints.hub.bundling import standalone_source
from uniter.checkpoints.hub.contents import EXTRACTOR_FILES, Contents, bundle_extractor
from uniter.checkpoints.hub.model_card import model_card
from uniter.checkpoints.hub.onnx_file import in_onnx_runtime, write_onnx
from uniter.checkpoints.hub.processing_uniter import (
    PROCESSOR_CODE,
    PROCESSOR_CONFIG,
    UniterProcessor,
)
from uniter.checkpoints.hub.self_check import check_difference, largest_difference, sample_batches
from uniter.checkpoints.restore import REGION_LAYERS, WORD_HEAD, RestoredModel
from uniter.errors import RunError
from uniter_data import InputError
from uniter_data.errors import first_line
from uniter_data.storage.json_files import read_json_map, write_json
from uniter_data.storage.ownership import TOKENIZER_FILES, FolderKind
from uniter_data.storage.staging import staged_folder
from uniter_model.weights import standalone_weights, without_parts

_CODE = Path(modeling_uniter.__file__)
_SECOND_NAMES = ("cls.predictions.decoder.weight", "feat_regress.weight")  # of tied weights
_NAMES = map(
    re.escape, (WEIGHTS, CONFIG, "README.md", _CODE.name, PROCESSOR_CODE, PROCESSOR_CONFIG)
)
_FILES = "|".join([*_NAMES, r"model\.onnx(\.data)?", EXTRACTOR_FILES, TOKENIZER_FILES])
_EXPORT = FolderKind("a model for transformers", _FILES, stamped=CONFIG, required=_CODE.name)
_PROCESSOR = {"AutoProcessor": f"{Path(PROCESSOR_CODE).stem}.{UniterProcessor.__name__}"}
_ABOUT_THE_PROCESSOR = (
    "Text and photographs as inputs of the model in this folder, for AutoProcessor."
)


@dataclass
class Exported:
    classes: list[str]  # the Auto classes that load it
    why_no_classifier: str | None
    onnx_difference: float | None = None  # of its logits from ours


def export_for_transformers(
    restored: RestoredModel,
    output_dir: Path,
    overwrite: bool = False,
    hub_name: str | None = None,
    task: str | None = None,
    with_onnx: bool = False,
) -> Exported:
    """The folder is also our checkpoint, with each trained head."""
    restored.require_plain_network("ONNX Runtime" if with_onnx else "transformers")
    for problem in restored.unbuilt.values():  # or its head would be lost
        raise InputError(problem)
    contents = Contents(restored, task)
    if with_onnx:
        _require_logits(contents)
    classes, extractor = _classes(contents), contents.local_extractor()
    exported = Exported([*list(classes)[1:], *_PROCESSOR], contents.why_no_classifier)
    public = replace(restored, description=restored.description.for_export())
    with staged_folder(output_dir, overwrite, _EXPORT, [restored.path, extractor]) as stage:
        settings = _write_processor(contents, public, extractor, stage)
        _write_model(contents, public, classes, settings[EXTRACTOR_LIST], stage)
        card = model_card(
            public, hub_name or output_dir.resolve().name, contents, settings, with_onnx
        )
        (stage / "README.md").write_text(card, encoding="utf-8")
        if contents.classifier or with_onnx:
            logging.disable_progress_bar()
            network = getattr(modeling_uniter, list(classes.values())[-1]).from_pretrained(stage)
            processor = UniterProcessor(contents.vocabulary.tokenizer, settings)
            difference = largest_difference(contents, processor, lambda x: network(**x).logits)
            check_difference(difference, restored.path, "transformers")
        if with_onnx:
            write_onnx(network, next(sample_batches(processor)), stage)
            exported.onnx_difference = largest_difference(
                contents, processor, in_onnx_runtime(stage)
            )
            check_difference(exported.onnx_difference, restored.path, "ONNX Runtime")
    return exported


def _require_logits(contents: Contents) -> None:
    """An ONNX file gives a classifier's logits, or those of masked words."""
    fix = "--format transformers exports its encoder."
    if why := contents.why_no_classifier:
        raise InputError(f"{contents.restored.path} cannot go to ONNX, as {why}. {fix}")
    if contents.classifier is None:
        contents.restored.require(WORD_HEAD, f"So it has no logits to give in ONNX. {fix}")


def _classes(contents: Contents) -> dict[str, str]:
    """Our class for each Auto class. The last is what the model is for."""
    classes = {"AutoConfig": "UniterConfig", "AutoModel": "UniterModel"}
    if WORD_HEAD not in contents.restored.description.untrained:
        classes["AutoModelForMaskedLM"] = "UniterForMaskedLM"
    if contents.classifier:
        classes["AutoModelForSequenceClassification"] = "UniterForSequenceClassification"
    return classes


def _write_model(
    contents: Contents,
    public: RestoredModel,
    classes: dict[str, str],
    extractor_files: list[str],
    folder: Path,
) -> None:
    left_out = set(public.description.untrained) - {REGION_LAYERS}
    weights = without_parts(as_stored(standalone_weights(public.model)), left_out)
    kept = {name: weight for name, weight in weights.items() if name not in _SECOND_NAMES}
    save_file(kept, folder / WEIGHTS, {"format": "pt"})
    public.description.write(folder, public.model)
    for_transformers = {
        "model_type": "uniter",
        "architectures": list(classes.values())[-1:],
        "auto_map": {auto: f"{_CODE.stem}.{name}" for auto, name in classes.items()} | _PROCESSOR,
        "norm_eps": public.model.config.norm_eps,
        "pad_token_id": contents.vocabulary.pad,
        "dtype": "float32",
        EXTRACTOR_LIST: extractor_files,
        **contents.classifier_config(weights),
    }
    write_json(folder / CONFIG, read_json_map(folder / CONFIG) | for_transformers)
    shutil.copymode(folder / CONFIG, folder / WEIGHTS)  # safetensors makes its files private
    shutil.copyfile(_CODE, folder / _CODE.name)


def _write_processor(
    contents: Contents, public: RestoredModel, local_extractor: Path | None, folder: Path
) -> dict[str, Any]:
    """Returns the processor's settings."""
    extractor, files = public.description.extractor, []
    if extractor and local_extractor:
        files = bundle_extractor(local_extractor, folder, extractor["name"])
    elif extractor and "weights" in extractor:  # a local one, which cannot be had by its name
        extractor = None
    settings = contents.processor_config(extractor, files)
    settings |= {"processor_class": UniterProcessor.__name__, "auto_map": _PROCESSOR}
    write_json(folder / PROCESSOR_CONFIG, settings)
    source = standalone_source(UniterProcessor, _ABOUT_THE_PROCESSOR)
    (folder / PROCESSOR_CODE).write_text(source, encoding="utf-8")
    return settings


def check_destination(name: str, may_be_public: bool) -> None:
    from huggingface_hub import HfApi
    from huggingface_hub.errors import RepositoryNotFoundError
    from huggingface_hub.utils import validate_repo_id

    try:
        validate_repo_id(name)
    except ValueError:
        raise InputError(
            f"--push_to_hub {name} is no name for the Hub. Write USER/MODEL."
        ) from None
    if "/" not in name:  # or another repository would be looked at than the one written
        raise InputError(f"--push_to_hub {name} names no owner. Write USER/MODEL.")
    try:
        is_exposed = not may_be_public and not HfApi().model_info(name).private
    except RepositoryNotFoundError:
        return
    except Exception as error:  # the client's failures share no base class
        raise RunError(
            f"The Hub does not say whether {name} is public ({first_line(error)}). Check the "
            "network, and run `hf auth login`."
        ) from None
    if is_exposed:
        raise InputError(f"{name} exists and is public. Pass --public, or name another repository.")


def push_to_hub(folder: Path, name: str, private: bool = True) -> str:
    """Returns the repository's address. One that exists keeps its visibility and other files."""
    from huggingface_hub import HfApi

    api = HfApi()
    try:
        repository = api.create_repo(name, private=private, exist_ok=True)
        api.upload_folder(repo_id=repository.repo_id, folder_path=folder)
    except Exception as error:  # the client's failures share no base class
        cause = first_line(error)
        raise RunError(
            f"{folder} is written, but its upload as {name} failed ({cause}). Check the network, "
            "run `hf auth login`, and repeat this with --overwrite."
        ) from None
    return str(repository)
