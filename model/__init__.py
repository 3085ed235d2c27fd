"""The UNITER encoder, its heads and objectives, and the loading of its weights."""

from uniter_model.backbone import UniterModel
from uniter_model.config import UniterConfig
from uniter_model.downstream.models import (
    UniterForImageTextRetrieval,
    UniterForImageTextRetrievalHardNeg,
    UniterForNlvr2Paired,
    UniterForNlvr2PairedAttn,
    UniterForNlvr2Triplet,
    UniterForReferringExpressionComprehension,
    UniterForVisualCommonsenseReasoning,
    UniterForVisualEntailment,
    UniterForVisualQuestionAnswering,
)
from uniter_model.errors import ModelError
from uniter_model.pretraining import UniterForPretraining
from uniter_model.weights import LoadReport, load_weights, read_weights

__all__ = [
    "LoadReport",
    "ModelError",
    "UniterConfig",
    "UniterForImageTextRetrieval",
    "UniterForImageTextRetrievalHardNeg",
    "UniterForNlvr2Paired",
    "UniterForNlvr2PairedAttn",
    "UniterForNlvr2Triplet",
    "UniterForPretraining",
    "UniterForReferringExpressionComprehension",
    "UniterForVisualCommonsenseReasoning",
    "UniterForVisualEntailment",
    "UniterForVisualQuestionAnswering",
    "UniterModel",
    "load_weights",
    "read_weights",
]
