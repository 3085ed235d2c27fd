"""Visual question answering, and visual entailment, which is VQA with three answers."""

import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import numpy as np
from torch import Tensor, nn

from uniter.tasks import uniter_heads
from uniter.tasks.base import sum_over_rows
from uniter.tasks.downstream.classifier import MULTI_LABEL, Classifier
from uniter.tasks.downstream.promptable import PROMPT_KEYS, PromptableTask, prompt_settings
from uniter.tasks.downstream.published import PublishedTask, task_keys, with_labels
from uniter.tasks.downstream.report_hooks import Outputs
from uniter.tasks.downstream.submission_hooks import Stage
from uniter.tasks.registry import register_task
from uniter.tasks.source import Source
from uniter.tasks.traits import Traits
from uniter_data import Batch, InputError, RowDataset, VqaDataset
from uniter_data.datasets.downstream.vqa import VE_LABELS, AnswerTargets, BlindVqaDataset
from uniter_data.prepare.downstream.answers import ANSWERS_FILE, read_answers
from uniter_data.storage.json_files import write_json
from uniter_model import UniterConfig, UniterForPretraining
from uniter_model.downstream.heads import VqaHead
from uniter_model.downstream.label_words import log_odds
from uniter_model.losses import answer_losses

UNITERS_ANSWERS = 3129
_SHOWN_ANSWERS = 5


class _ScoredAnswers(PromptableTask, PublishedTask):  # type: ignore[override]
    """Its settings: `answers`, or None where only their number, `width`, is known."""

    submission = "predictions.json"

    def needs_regions(self, options: Mapping[str, Any]) -> bool:
        return not options.get("blind", False)

    def _answer_list(self, sources: Sequence[Source]) -> Sequence[str] | None:
        raise NotImplementedError

    def fit_head_settings(self, sources: Sequence[Source]) -> Mapping[str, Any]:
        answers = self._answer_list(sources)
        targets = AnswerTargets(self.own_text_db(sources[0]))
        totals = np.bincount(targets.labels.clip(0, 10**6), targets.scores, minlength=1)
        return {
            "answers": answers,
            "width": len(answers) if answers else UNITERS_ANSWERS,
            "commonest": int(totals.argmax()),
            "blind": not self.needs_regions(sources[0].options),
            **prompt_settings(sources[0].options),
        }

    @staticmethod
    def settings_of_labels(labels: Sequence[str]) -> dict[str, Any]:
        return {"answers": list(labels), "width": len(labels)}

    def dataset(self, source: Source) -> RowDataset:
        width, txt_db = self.head_settings["width"], self.own_text_db(source)
        answers = self._other_numbering(source)
        if self.needs_regions(self.head_settings):
            dataset = with_labels(source, lambda: VqaDataset(width, txt_db, source.img_db, answers))
        else:
            dataset = with_labels(source, lambda: BlindVqaDataset(width, txt_db, answers=answers))
        if self.has_prompt and "commonest" not in self.head_settings:
            _note_missed_answers(cast(BlindVqaDataset, dataset))
        return self._asked(dataset, source)

    def _other_numbering(self, source: Source) -> Sequence[str] | None:
        """The model's answers, if the database was made with another list."""
        own, answers = source.db / ANSWERS_FILE, self.head_settings["answers"]
        return answers if own.is_file() and read_answers(own) != answers else None

    def build_head(self, config: UniterConfig) -> nn.Module | None:
        return None if self.has_prompt else VqaHead(config, self.head_settings["width"])

    def scores(self, model: UniterForPretraining, batch: Batch) -> Tensor:
        if self.has_prompt:
            return log_odds(self._word_scores(model, batch))
        return super().scores(model, batch)

    def loss(self, model: UniterForPretraining, batch: Batch) -> dict[str, Tensor]:
        values = _judged(self.scores(model, batch), batch["answer_scores"])
        return {name: sum_over_rows(v, self._first_rows(batch)) for name, v in values.items()}

    def outputs(self, model: UniterForPretraining, batch: Batch) -> dict[str, Tensor]:
        scores = self.scores(model, batch)
        top_scores, top = scores.topk(min(_SHOWN_ANSWERS, scores.size(1)))
        outputs = {"answer": scores.argmax(1), "top": top, "probabilities": top_scores.sigmoid()}
        if self.head_settings.get("save_logits"):
            outputs["logits"] = scores.half()
        if (targets := batch.get("answer_scores")) is None:
            return outputs
        outputs |= _judged(scores, targets) | {"labelled": batch["labelled"]}
        if "commonest" in self.head_settings:
            outputs["baseline_acc"] = targets[:, self.head_settings["commonest"]]
        best, truth = targets.max(1)
        is_wrong = (outputs["acc"] == 0) & (best > 0)
        return outputs | {"truth": truth, "mistake": top_scores[:, 0].sigmoid() * is_wrong}

    def label_names(self) -> Sequence[str]:
        if self.head_settings["answers"] is None:
            raise InputError(
                f"This model has {self.head_settings['width']:,} answers, but not their text. Pass "
                f"the {ANSWERS_FILE} that it was trained with as --answers (in Python, answers=)."
            )
        return self.head_settings["answers"]

    def as_classifier(self) -> Classifier:
        return Classifier(self.label_names(), MULTI_LABEL, self.scores, "log_odds")

    def prediction(self, output: Mapping[str, Any]) -> dict[str, Any]:
        names = self.label_names()
        likeliest = zip(output["top"].tolist(), output["probabilities"].tolist())
        return {
            "answer": names[output["answer"]],
            "probabilities": {names[number]: probability for number, probability in likeliest},
        }

    def explanation(self, output: Mapping[str, Any]) -> str:
        said, truth = (self.label_names()[output[name]] for name in ("answer", "truth"))
        return f"said {said!r} ({output['probabilities'][0]:.0%}), but it is {truth!r}"


def _note_missed_answers(dataset: BlindVqaDataset) -> None:
    """Say so where no label of --labels can be right."""
    if len(missed := dataset.targets.unanswered()):
        answers = list(dataset.txt_db[dataset.caption_id(missed[0])].get("scored_answers", ()))
        dataset.note = (
            f"{dataset.txt_db.db_dir}: {len(missed):,} examples have no answer among --labels, so "
            f"they count as wrong. The first has {answers}."
        )


def _judged(scores: Tensor, targets: Tensor) -> dict[str, Tensor]:
    """Return each row's loss and VQA accuracy. scores, targets: (B, answers)."""
    acc = targets.gather(1, scores.argmax(1, keepdim=True))[:, 0]
    return {"loss": answer_losses(scores, targets).sum(1), "acc": acc}


@register_task("vqa")
class VqaTask(_ScoredAnswers):
    options = task_keys("answers", *PROMPT_KEYS) | {"blind": (bool,)}
    traits = Traits(
        cuts_long_text=True,
        head_keys=("width", "answers"),
        head_format=uniter_heads.VQA,
        predicting_options=("answers", "save_logits"),
        classes_of=lambda row: None if row.get("target") is None else row["target"]["labels"] or (),
    )

    def _answer_list(self, sources: Sequence[Source]) -> Sequence[str] | None:
        named = self.training_keys(sources).answers
        stored = next(filter(Path.is_file, (source.db / ANSWERS_FILE for source in sources)), None)
        lists = [read_answers(Path(file).expanduser()) for file in (named, stored) if file]
        if lists and lists[0] != lists[-1]:
            raise InputError(
                f"{named} lists {len(lists[0]):,} answers, and is not {stored} with its "
                f"{len(lists[1]):,}. Leave out --answers, or prepare the database with it."
            )
        return lists[0] if lists else None

    def use_options(self, options: Mapping[str, Any]) -> None:
        super().use_options({**options, "answers": self.head_settings["answers"]})
        if (file := options.get("answers")) is None:
            return
        answers, settings = read_answers(Path(file).expanduser()), self.head_settings
        if len(answers) != settings["width"]:
            raise InputError(
                f"{file} lists {len(answers):,} answers, but the model has {settings['width']:,}. "
                "Pass the list that it was trained with."
            )
        if settings["answers"] not in (None, answers):
            raise InputError(f"{file} is not the list that the model holds. Leave out --answers.")
        self.head_settings = {**settings, "answers": answers}

    def dataset(self, source: Source) -> RowDataset:
        if self.head_settings["answers"] is None and (source.db / ANSWERS_FILE).is_file():
            self.use_options({"answers": source.db / ANSWERS_FILE})
        if source.predicting:
            self.label_names()
        return super().dataset(source)

    def write_submission(self, stage: Stage, dataset: Any, outputs: Outputs) -> None:
        names, ids = self.label_names(), list(dataset.txt_db.caption_ids)
        lines = [
            {"answer": names[answer], "question_id": int(id_) if id_.isdecimal() else id_}
            for id_, answer in zip(ids, outputs["answer"].tolist())
        ]
        write_json(stage(self.submission), lines, indent=None)
        if "logits" in outputs:
            with zipfile.ZipFile(stage("logits.npz"), "w") as archive:
                for id_, logits in zip(ids, outputs["logits"]):
                    with archive.open(f"{id_}.npy", "w") as member:
                        np.save(member, logits)


@register_task("ve")
class VeTask(_ScoredAnswers):
    options = {"blind": (bool,)}
    traits = replace(VqaTask.traits, head_format=uniter_heads.VE, predicting_options=())

    def _answer_list(self, sources: Sequence[Source]) -> Sequence[str]:
        self.training_keys(sources)
        return VE_LABELS

    def prediction(self, output: Mapping[str, Any]) -> dict[str, Any]:
        line = super().prediction(output)
        return {"label": line["answer"]} | line

    def confusion(self, outputs: Outputs) -> tuple[list[str], np.ndarray]:
        counts = np.zeros((len(VE_LABELS),) * 2, int)
        np.add.at(counts, (outputs["truth"], outputs["answer"]), 1)
        return list(VE_LABELS), counts

    def write_submission(self, stage: Stage, dataset: Any, outputs: Outputs) -> None:
        labels = (VE_LABELS[answer] for answer in outputs["answer"].tolist())
        write_json(stage(self.submission), dict(zip(dataset.txt_db.caption_ids, labels)), None)
