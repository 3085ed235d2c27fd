"""The task that a model predicts with: its own, or a prompt with labels that it never saw."""

import json
from collections.abc import Mapping
from typing import Any

from uniter.checkpoints.restore import RestoredModel
from uniter.tasks import DownstreamTask
from uniter.tasks.downstream.label_kinds import THRESHOLDS
from uniter.tasks.downstream.promptable import PROMPT_KEYS, PromptableTask, prompt_settings
from uniter.tasks.registry import task_with_settings
from uniter_data import InputError

_ASKING = (*PROMPT_KEYS, "labels")


def predicting_task(
    restored: RestoredModel, name: str | None, options: Mapping[str, Any]
) -> DownstreamTask:
    """As `restored.predicting_task`, where `options` may also hold a prompt and its labels."""
    asked = {key: options[key] for key in _ASKING if options.get(key) is not None}
    others = {key: value for key, value in options.items() if key not in _ASKING}
    if not asked:
        return restored.predicting_task(name, others)
    trained = _trained_with_a_prompt(restored, name)
    task = task_with_settings(name or (trained.name if trained else "classify"), {})
    if not (isinstance(task, PromptableTask) and "prompt" in task.options):
        raise InputError(f"The task {task.name} takes no prompt. Pass --task classify or vqa.")
    untrained: dict[str, Any] = {"blind": not restored.sees_regions}
    settings = dict(trained.head_settings) if trained else untrained
    settings.pop(THRESHOLDS, None)  # they were tuned for another way of asking
    words = dict(settings.get("label_words", {}))
    if "labels" in asked:
        labels = _checked_labels(asked["labels"])
        words = {label: own for label, own in words.items() if label in labels}
        kept = {key: settings[key] for key in ("blind", "prompt", "kind") if key in settings}
        settings = task.settings_of_labels(labels) | kept
    elif trained is None:
        raise InputError("A prompt needs the labels to choose from. Pass --labels a,b.")
    if "prompt" not in settings | asked:
        raise InputError(f"{restored.path} has no prompt to score labels in. Pass --prompt too.")
    prompted = prompt_settings({"prompt": settings.get("prompt")} | asked)
    task.head_settings = settings | prompted | {"label_words": words | prompted["label_words"]}
    if trained and not _words_of(task) <= _words_of(trained):
        restored.require_masks()
    for option in others.keys() - set(task.traits.predicting_options):
        raise InputError(f"The task {task.name} takes no --{option}. Leave it out.")
    if others:
        task.use_options(others)
    return task


def _trained_with_a_prompt(restored: RestoredModel, name: str | None) -> PromptableTask | None:
    """Also checks that the word head is of use, which it is not after training another head."""
    tuned = [task for task in restored.tasks.values() if isinstance(task, DownstreamTask)]
    prompted = [task for task in tuned if isinstance(task, PromptableTask) and task.has_prompt]
    if not prompted:
        restored.require_masks()
        if tuned and not any("cls" in task.heads for task in restored.tasks.values()):
            raise InputError(
                f"{restored.path} was fine-tuned without a prompt, so its word head is stale. "
                "Leave out --prompt and --labels, or use the checkpoint that it started from."
            )
    return next((task for task in prompted if name in (None, task.name)), None)


def _words_of(task: PromptableTask) -> set[str]:
    return {task.head_settings["label_words"].get(label, label) for label in task.label_names()}


def _checked_labels(given: Any) -> list[str]:
    """One text is a JSON list, or labels with commas between them."""
    if isinstance(given, str):
        try:
            given = json.loads(given) if given.lstrip().startswith("[") else given.split(",")
        except ValueError:
            raise InputError(f"--labels {given} is no JSON list. Write --labels cat dog.") from None
    if len(labels := list(filter(None, (str(label).strip() for label in given)))) < 2:
        raise InputError(f"--labels is {labels}. Give at least two, as in --labels cat,dog.")
    return labels
