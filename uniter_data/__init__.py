"""UNITER's databases, datasets, collators and batching."""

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
from uniter_data.datasets.generation.captioning import (
    CaptionDataset,
    RegionCaptionDataset,
    caption_collate,
    region_caption_collate,
)
from uniter_data.datasets.generation.nli import (
    NliBlocks,
    NliDataset,
    nli_collate,
    nli_label,
    nli_prompt,
)
from uniter_data.datasets.generation.prefix import prefix_row
from uniter_data.datasets.generation.text_pairs import Seq2SeqDataset, seq2seq_collate
from uniter_data.datasets.pretraining.bert_shards import BertShardDataset, FixedBatches, fit_length
from uniter_data.datasets.pretraining.itm import ItmDataset, itm_collate, itm_ot_collate
from uniter_data.datasets.pretraining.masked_regions import (
    MrcDataset,
    MrfrDataset,
    mrc_collate,
    mrfr_collate,
)
from uniter_data.datasets.pretraining.masking import (
    eval_gather_inds,
    eval_mask,
    random_word,
)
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
from uniter_data.storage.image_db import DetectFeatLmdb, ImageLmdbGroup
from uniter_data.storage.image_layout import RegionRule
from uniter_data.storage.image_records import Regions
from uniter_data.storage.image_writer import DetectFeatLmdbWriter
from uniter_data.storage.task_dbs import ReTxtTokLmdb, VcrTxtTokLmdb
from uniter_data.storage.text_db import TxtTokLmdb
from uniter_data.storage.text_writer import TxtTokLmdbWriter
from uniter_data.vocabulary import Vocabulary
