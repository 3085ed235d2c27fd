"""Writing a model as a folder that transformers loads, and uploading it."""

import re
import shutil
from dataclasses import replace
from pathlib import Path

from safetensors.torch import save_file

from uniter.checkpoints.folder import CONFIG, WEIGHTS
from uniter.checkpoints.head_names import as_stored
from uniter.checkpoints.hub.model_card import model_card
from uniter.checkpoints.restore import REGION_LAYERS, WORD_HEAD, RestoredModel
from uniter.errors import RunError
from uniter_data import InputError
from uniter_data.errors import first_line
from uniter_data.storage.json_files import read_json_map, write_json
from uniter_data.storage.ownership import TOKENIZER_FILES, FolderKind
from uniter_data.storage.staging import staged_folder
from uniter_model.weights import standalone_weights, without_parts

_CODE = Path(__file__).with_name("modeling_uniter.py")
_CLASSES = {"AutoConfig": "UniterConfig", "AutoModel": "UniterModel"}
_WITH_WORD_HEAD = {"AutoModelForMaskedLM": "UniterForMaskedLM"}
_SECOND_NAMES = ("cls.predictions.decoder.weight", "feat_regress.weight")  # of tied weights
_FILES = rf"model\.safetensors|config\.json|README\.md|{re.escape(_CODE.name)}|{TOKENIZER_FILES}"
_EXPORT = FolderKind("a model for transformers", _FILES, stamped=CONFIG, required=_CODE.name)


def export_for_transformers(
    restored: RestoredModel, output_dir: Path, overwrite: bool = False, hub_name: str | None = None
) -> list[str]:
    """Returns the Auto classes that load it. It is also our checkpoint, with each trained head."""
    restored.require_plain_network("transformers")
    vocabulary = restored.description.vocabulary
    if vocabulary is None or vocabulary.tokenizer is None:
        raise InputError(f"{restored.path} has no tokenizer within reach. Pass --tokenizer.")
    for problem in restored.unbuilt.values():  # or its head would be lost
        raise InputError(problem)
    restored = replace(restored, description=restored.description.for_export())
    untrained = set(restored.description.untrained)
    weights = without_parts(
        as_stored(standalone_weights(restored.model)), untrained - {REGION_LAYERS}
    )
    classes = _CLASSES if WORD_HEAD in untrained else _CLASSES | _WITH_WORD_HEAD
    with staged_folder(output_dir, overwrite, _EXPORT, [restored.path]) as stage:
        kept = {name: w for name, w in weights.items() if name not in _SECOND_NAMES}
        save_file(kept, stage / WEIGHTS, {"format": "pt"})
        restored.description.write(stage, restored.model)
        for_transformers = {
            "model_type": "uniter",
            "architectures": list(classes.values())[-1:],
            "auto_map": {auto: f"{_CODE.stem}.{name}" for auto, name in classes.items()},
            "norm_eps": restored.model.config.norm_eps,
            "pad_token_id": vocabulary.pad,
            "dtype": "float32",
        }
        write_json(stage / CONFIG, read_json_map(stage / CONFIG) | for_transformers)
        shutil.copymode(stage / CONFIG, stage / WEIGHTS)  # safetensors makes its files private
        shutil.copyfile(_CODE, stage / _CODE.name)
        card = model_card(restored, hub_name or output_dir.resolve().name)
        (stage / "README.md").write_text(card, encoding="utf-8")
    return list(classes)[1:]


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
