"""How UNITER's own files hold each task's head, for reading them and for `export`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from uniter_data.datasets.downstream.vqa import VE_LABELS
from uniter_data.prepare.downstream.answers import ANSWERS_FILE, read_answers
from uniter_data.storage.json_files import read_json_map
from uniter_model.weights import WORD_EMBEDDINGS, State

Settings = Mapping[str, Any]


@dataclass(frozen=True)
class HeadFormat:
    parts: tuple[str, ...] = ()  # the head's names, at the top level of the weights
    name_in_bert: str | None = None
    starts_from: str | None = None  # the pretraining head that `adapt_model` copies into it
    # The head_settings that a bare file's weights show, or None if the head is another task's.
    settings_in: Callable[[State, Path], Settings | None] = lambda weights, file: {}
    # Adjusts exported weights in place, and returns any further JSON files by name.
    for_export: Callable[[State, Settings], dict[str, Any]] = lambda weights, settings: {}


def _answer_count(weights: State) -> int:
    return len(weights.get("vqa_output.3.bias", ()))


def _vqa_settings(weights: State, file: Path) -> Settings | None:
    if (count := _answer_count(weights)) == len(VE_LABELS):
        return None
    listed = file.with_name(ANSWERS_FILE)
    answers = read_answers(listed) if listed.is_file() else []
    return {"answers": answers if len(answers) == count else None, "width": count}


def _vqa_files(weights: State, settings: Settings) -> dict[str, Any]:
    listed = {answer: number for number, answer in enumerate(settings["answers"] or ())}
    return {f"ckpt/{ANSWERS_FILE}": listed} if listed else {}


def _ve_settings(weights: State, file: Path) -> Settings | None:
    is_own = _answer_count(weights) == len(VE_LABELS)
    return {"answers": list(VE_LABELS), "width": len(VE_LABELS)} if is_own else None


def _nlvr2_settings(weights: State, file: Path) -> Settings | None:
    if (output := weights.get("nlvr2_output.weight")) is None or WORD_EMBEDDINGS not in weights:
        return None
    model = "paired-attn" if "fc.0.weight" in weights else "paired"
    if output.size(-1) == weights[WORD_EMBEDDINGS].size(-1):
        model = "triplet"
    saved = file.absolute().parent.parent / "log" / "hps.json"  # in UNITER's run folder
    config = read_json_map(saved) if saved.is_file() else {}
    return {"model": model, "use_img_type": config.get("use_img_type", True)}


def _referring_settings(weights: State, file: Path) -> Settings:
    return {"mlp": 1 if "re_output.weight" in weights else 2}


def _retrieval_files(weights: State, settings: Settings) -> dict[str, Any]:
    """UNITER's code replaces `rank_output` with this row before it predicts."""
    for kind in ("weight", "bias"):
        weights[f"itm_output.{kind}"][1:] = weights[f"rank_output.{kind}"]
    return {}


NEXT_SENTENCE = HeadFormat(name_in_bert="cls.seq_relationship")
VQA = HeadFormat(("vqa_output",), settings_in=_vqa_settings, for_export=_vqa_files)
VE = HeadFormat(("vqa_output",), settings_in=_ve_settings)
NLVR2 = HeadFormat(
    ("nlvr2_output", "attn1", "attn2", "fc", "attn_pool"), settings_in=_nlvr2_settings
)
REFERRING = HeadFormat(("re_output",), settings_in=_referring_settings)
RETRIEVAL = HeadFormat(("rank_output",), starts_from="itm_output", for_export=_retrieval_files)
VCR = HeadFormat(("vcr_output",))
