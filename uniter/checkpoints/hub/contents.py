"""What an export holds beside the weights: its classifier, its processor and its extractor."""

import shutil
from dataclasses import asdict
from pathlib import Path
from typing import Any

from uniter.checkpoints.folder import EXTRACTOR
from uniter.checkpoints.restore import RestoredModel, is_built_in
from uniter.privacy import public_name, public_settings
from uniter.tasks import DownstreamTask
from uniter.tasks.downstream.classifier import Classifier
from uniter.tasks.downstream.promptable import PromptableTask
from uniter.terminal import warn
from uniter_data import InputError, Vocabulary
from uniter_data.datasets.downstream.prompts import Prompt
from uniter_data.storage.json_files import read_json_map, write_json
from uniter_model.heads import AnswerHead
from uniter_model.pretraining import TASK_HEADS
from uniter_model.weights import State

_EXTRACTOR_SETTINGS = ("config.json", "preprocessor_config.json", "processor_config.json")
_EXTRACTOR_WEIGHTS = ("model*.safetensors*", "pytorch_model*.bin*")  # the first that it has
EXTRACTOR_FILES = rf"{EXTRACTOR}/([^/]+/((\w+_)?config\.json|(pytorch_)?model[^/]*)?)?"


class Contents:
    """`task` chooses among several that the model was fine-tuned on."""

    def __init__(self, restored: RestoredModel, task: str | None) -> None:
        vocabulary = restored.description.vocabulary
        if vocabulary is None or vocabulary.tokenizer is None:
            raise InputError(f"{restored.path} has no tokenizer within reach. Pass --tokenizer.")
        self.restored, self.vocabulary = restored, vocabulary
        is_tuned = any(isinstance(each, DownstreamTask) for each in restored.tasks.values())
        self.task = restored.predicting_task(task) if is_tuned or task else None
        self.classifier: Classifier | None = None
        self.prompt: Prompt | None = None
        self.why_no_classifier = self._find_classifier(vocabulary)
        self.takes_regions = restored.sees_regions
        if self.task:
            self.takes_regions &= self.task.needs_regions(self.task.head_settings)

    def _find_classifier(self, vocabulary: Vocabulary) -> str | None:
        """Return why a fine-tuned model has none."""
        if (task := self.task) is None:
            return None
        if not is_built_in(task.name):
            return f"a plugin's code gives the answers of {task.name}"
        if not isinstance(task, PromptableTask):
            return f"{task.name} does not give labels to one text with its image"
        try:
            self.classifier = task.as_classifier()
        except InputError:
            return "it does not hold the text of its answers. Put ans2label.json beside it"
        self.prompt = task.read_prompt(vocabulary) if task.has_prompt else None
        return None

    def classifier_config(self, weights: State) -> dict[str, Any]:
        """Keys for config.json. `weights` are named as they are stored."""
        if (classifier := self.classifier) is None or self.task is None:
            return {}
        config: dict[str, Any] = {
            "problem_type": classifier.problem_type,
            "id2label": dict(enumerate(classifier.labels)),
            "label2id": {label: number for number, label in enumerate(classifier.labels)},
            "label_mean": classifier.mean,
            "label_deviation": classifier.deviation,
            "thresholds": classifier.thresholds,
        }
        if self.prompt:
            return config | {
                "label_token_ids": self.prompt.label_ids,
                "word_scores": classifier.word_scores,
                "mask_token_id": self.vocabulary.mask,
            }
        own = f"{TASK_HEADS}.{self.task.name}"
        modules = self.restored.model.get_submodule(own).named_modules(prefix=own)
        path = next(name for name, module in modules if isinstance(module, AnswerHead))
        is_nested = f"{path}.0.weight" in weights
        return config | {"answer_head": path if is_nested else path.removeprefix(f"{own}.")}

    def processor_config(self, extractor: Any, extractor_files: list[str]) -> dict[str, Any]:
        model, vocabulary = self.restored.model, self.vocabulary
        return {
            **{name: getattr(vocabulary, name) for name in ("cls", "sep", "mask", "pad")},
            "positions": model.config.max_position_embeddings,
            "is_classifier": self.classifier is not None,
            "prompt": self.task.head_settings["prompt"] if self.task and self.prompt else None,
            "masks": self.prompt.lengths[-1] if self.prompt else 1,
            "img_dim": model.img_dim if self.takes_regions else None,
            "region_rule": asdict(self.restored.region_rule),
            "extractor": extractor,
            "extractor_files": extractor_files,
        }

    def local_extractor(self) -> Path | None:
        """The extractor's folder, if it is not on the Hub, and is still as it was in training."""
        recorded = self.restored.description.extractor
        if not (recorded and self.takes_regions):
            return None
        if "weights" not in recorded and public_name(recorded["name"]) == recorded["name"]:
            return None
        try:
            return Path(self.restored.load_extractor().settings.name)
        except InputError:
            warn(
                f"The extractor {recorded['name']} is gone or has changed, so the processor takes "
                "regions, and no photographs. To bundle it, put it back and export again."
            )
            return None


def bundle_extractor(source: Path, export: Path, name: str) -> list[str]:
    """Copy what loading it needs, and nothing else of its folder. Returns the files' names."""
    target = export / EXTRACTOR / name
    target.mkdir(parents=True)
    for file in filter(Path.is_file, map(source.joinpath, _EXTRACTOR_SETTINGS)):
        write_json(target / file.name, public_settings(read_json_map(file)))
    for file in next(filter(None, (list(source.glob(files)) for files in _EXTRACTOR_WEIGHTS)), []):
        shutil.copyfile(file, target / file.name)
    return sorted(file.relative_to(export).as_posix() for file in target.iterdir())
