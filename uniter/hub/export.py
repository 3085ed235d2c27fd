"""Writing a model as a folder that transformers loads, and uploading it."""

import re
import shutil
from pathlib import Path

from safetensors.torch import save_file

from uniter.checkpoints.folder import CONFIG, WEIGHTS
from uniter.checkpoints.head_names import as_stored
from uniter.checkpoints.restore import RestoredModel
from uniter.errors import RunError
from uniter.hub.model_card import model_card
from uniter_data import InputError
from uniter_data.storage.json_files import read_json_map, write_json
from uniter_data.storage.ownership import TOKENIZER_FILES, FolderKind
from uniter_data.storage.staging import staged_folder
from uniter_model.weights import standalone_weights

_CODE = Path(__file__).with_name("modeling_uniter.py")
_CLASSES = {
    "AutoConfig": "UniterConfig",
    "AutoModel": "UniterModel",
    "AutoModelForMaskedLM": "UniterForMaskedLM",
}
_SECOND_NAMES = ("cls.predictions.decoder.weight", "feat_regress.weight")  # of tied weights
_FILES = rf"model\.safetensors|config\.json|README\.md|{re.escape(_CODE.name)}|{TOKENIZER_FILES}"
_EXPORT = FolderKind("a model for transformers", _FILES, stamped=CONFIG, required=_CODE.name)


def export_for_transformers(
    restored: RestoredModel, output_dir: Path, overwrite: bool = False, hub_name: str | None = None
) -> None:
    """The folder is also a checkpoint of ours, with every head."""
    vocabulary = restored.description.vocabulary
    if vocabulary is None or vocabulary.tokenizer is None:
        raise InputError(f"{restored.path} has no tokenizer within reach. Pass --tokenizer.")
    for problem in restored.unbuilt.values():  # or its head would be lost
        raise InputError(problem)
    weights = as_stored(standalone_weights(restored.model))
    with staged_folder(output_dir, overwrite, _EXPORT, [restored.path]) as stage:
        kept = {name: w for name, w in weights.items() if name not in _SECOND_NAMES}
        save_file(kept, stage / WEIGHTS, {"format": "pt"})
        restored.description.write(stage, restored.model)
        for_transformers = {
            "model_type": "uniter",
            "architectures": [_CLASSES["AutoModelForMaskedLM"]],
            "auto_map": {auto: f"{_CODE.stem}.{name}" for auto, name in _CLASSES.items()},
            "norm_eps": restored.model.config.norm_eps,
            "pad_token_id": vocabulary.pad,
            "dtype": "float32",
        }
        write_json(stage / CONFIG, read_json_map(stage / CONFIG) | for_transformers)
        shutil.copymode(stage / CONFIG, stage / WEIGHTS)  # safetensors makes its files private
        shutil.copyfile(_CODE, stage / _CODE.name)
        card = model_card(restored, hub_name or output_dir.resolve().name)
        (stage / "README.md").write_text(card, encoding="utf-8")


def check_hub_name(name: str) -> None:
    from huggingface_hub.utils import validate_repo_id

    try:
        validate_repo_id(name)
    except ValueError:
        raise InputError(
            f"--push_to_hub {name} is no name for the Hub. Write USER/MODEL."
        ) from None


def push_to_hub(folder: Path, name: str, private: bool = True) -> str:
    """Returns the repository's address. One that exists keeps its visibility and other files."""
    from huggingface_hub import HfApi

    api = HfApi()
    try:
        repository = api.create_repo(name, private=private, exist_ok=True)
        api.upload_folder(repo_id=repository.repo_id, folder_path=folder)
    except Exception as error:  # the client's failures share no base class
        cause = str(error).strip().partition("\n")[0]
        raise RunError(
            f"{folder} is written, but its upload as {name} failed ({cause}). Check the network, "
            "run `hf auth login`, and repeat this with --overwrite."
        ) from None
    return str(repository)
