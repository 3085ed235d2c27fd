"""UNITER's databases, datasets, collators and batching."""

import re
import sys

from uniter_data.batching.gather import get_gather_index
from uniter_data.batching.general import FixedSizeCollator, pad_collate
from uniter_data.batching.packing import Batch, Row, pack_rows
from uniter_data.batching.padding import expand_tensors, pad_tensors, stack_pad_tensors
from uniter_data.batching.sampler import TokenBucketSampler
from uniter_data.datasets.base import (
    ConcatDatasetWithLens,
    DetectFeatTxtTokDataset,
    RowDataset,
    TxtTokDataset,
    get_ids_and_lens,
)
from uniter_data.datasets.downstream.nlvr2 import (
    Nlvr2PairedDataset,
    Nlvr2PairedEvalDataset,
    Nlvr2TripletDataset,
    Nlvr2TripletEvalDataset,
    nlvr2_paired_collate,
    nlvr2_paired_eval_collate,
    nlvr2_triplet_collate,
    nlvr2_triplet_eval_collate,
)
from uniter_data.datasets.downstream.referring import (
    ReDataset,
    ReEvalDataset,
    re_collate,
    re_eval_collate,
)
from uniter_data.datasets.downstream.retrieval import (
    ItmEvalDataset,
    ItmRankDataset,
    ItmRankDatasetHardNegFromImage,
    ItmRankDatasetHardNegFromText,
    ItmValDataset,
    itm_eval_collate,
    itm_rank_collate,
    itm_rank_hn_collate,
    itm_val_collate,
)
from uniter_data.datasets.downstream.vcr import (
    VcrDataset,
    VcrEvalDataset,
    vcr_collate,
    vcr_eval_collate,
)
from uniter_data.datasets.downstream.vqa import (
    VeDataset,
    VeEvalDataset,
    VqaDataset,
    VqaEvalDataset,
    ve_collate,
    ve_eval_collate,
    vqa_collate,
    vqa_eval_collate,
)
from uniter_data.datasets.generation.captioning import CaptionDataset, caption_collate
from uniter_data.datasets.generation.nli import (
    NliBlocks,
    NliDataset,
    nli_collate,
    nli_label,
    nli_prompt,
)
from uniter_data.datasets.generation.prefix import prefix_row
from uniter_data.datasets.generation.region_captions import (
    RegionCaptionDataset,
    region_caption_collate,
)
from uniter_data.datasets.generation.text_pairs import Seq2SeqDataset, seq2seq_collate
from uniter_data.datasets.pretraining.bert_shards import BertShardDataset, FixedBatches, fit_length
from uniter_data.datasets.pretraining.itm import ItmDataset, itm_collate, itm_ot_collate
from uniter_data.datasets.pretraining.masked_regions import (
    MrcDataset,
    MrfrDataset,
    mrc_collate,
    mrfr_collate,
)
from uniter_data.datasets.pretraining.masking import eval_gather_inds, eval_mask, random_word
from uniter_data.datasets.pretraining.mlm import (
    BlindMlmDataset,
    MlmDataset,
    mlm_blind_collate,
    mlm_collate,
)
from uniter_data.datasets.pretraining.mlm_eval import (
    BlindMlmEvalDataset,
    MlmEvalDataset,
    mlm_blind_eval_collate,
    mlm_eval_collate,
)
from uniter_data.errors import InputError
from uniter_data.storage.image_db import DetectFeatLmdb, ImageLmdbGroup, Regions
from uniter_data.storage.image_layout import RegionRule
from uniter_data.storage.image_writer import DetectFeatLmdbWriter
from uniter_data.storage.task_dbs import ReTxtTokLmdb, VcrTxtTokLmdb
from uniter_data.storage.text_db import TxtTokLmdb
from uniter_data.storage.text_writer import TxtTokLmdbWriter
from uniter_data.vocabulary import Vocabulary

__all__ = [
    "Batch",
    "BertShardDataset",
    "BlindMlmDataset",
    "BlindMlmEvalDataset",
    "CaptionDataset",
    "ConcatDatasetWithLens",
    "DetectFeatLmdb",
    "DetectFeatLmdbWriter",
    "DetectFeatTxtTokDataset",
    "FixedBatches",
    "FixedSizeCollator",
    "ImageLmdbGroup",
    "InputError",
    "ItmDataset",
    "ItmEvalDataset",
    "ItmRankDataset",
    "ItmRankDatasetHardNegFromImage",
    "ItmRankDatasetHardNegFromText",
    "ItmValDataset",
    "MlmDataset",
    "MlmEvalDataset",
    "MrcDataset",
    "MrfrDataset",
    "NliBlocks",
    "NliDataset",
    "Nlvr2PairedDataset",
    "Nlvr2PairedEvalDataset",
    "Nlvr2TripletDataset",
    "Nlvr2TripletEvalDataset",
    "ReDataset",
    "ReEvalDataset",
    "ReTxtTokLmdb",
    "RegionCaptionDataset",
    "RegionRule",
    "Regions",
    "Row",
    "RowDataset",
    "Seq2SeqDataset",
    "TokenBucketSampler",
    "TxtTokDataset",
    "TxtTokLmdb",
    "TxtTokLmdbWriter",
    "VcrDataset",
    "VcrEvalDataset",
    "VcrTxtTokLmdb",
    "VeDataset",
    "VeEvalDataset",
    "Vocabulary",
    "VqaDataset",
    "VqaEvalDataset",
    "caption_collate",
    "eval_gather_inds",
    "eval_mask",
    "expand_tensors",
    "fit_length",
    "get_gather_index",
    "get_ids_and_lens",
    "itm_collate",
    "itm_eval_collate",
    "itm_ot_collate",
    "itm_rank_collate",
    "itm_rank_hn_collate",
    "itm_val_collate",
    "mlm_blind_collate",
    "mlm_blind_eval_collate",
    "mlm_collate",
    "mlm_eval_collate",
    "mrc_collate",
    "mrfr_collate",
    "nli_collate",
    "nli_label",
    "nli_prompt",
    "nlvr2_paired_collate",
    "nlvr2_paired_eval_collate",
    "nlvr2_triplet_collate",
    "nlvr2_triplet_eval_collate",
    "pack_rows",
    "pad_collate",
    "pad_tensors",
    "prefix_row",
    "random_word",
    "re_collate",
    "re_eval_collate",
    "region_caption_collate",
    "seq2seq_collate",
    "stack_pad_tensors",
    "vcr_collate",
    "vcr_eval_collate",
    "ve_collate",
    "ve_eval_collate",
    "vqa_collate",
    "vqa_eval_collate",
]

# These are also importable under their released names, as in `uniter_data.datasets.mlm`.
for _name, _module in list(sys.modules.items()):
    if _match := re.fullmatch(r"(uniter_data\.datasets)\.(?:pretraining|generation)\.(\w+)", _name):
        sys.modules[f"{_match[1]}.{_match[2]}"] = _module
        setattr(sys.modules[_match[1]], _match[2], _module)
