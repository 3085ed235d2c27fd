"""Reading UNITER's padded batches as the packed ones that the encoder runs on."""

from typing import Any

import torch
from torch import Tensor

Batch = dict[str, Any]


def pack_inputs(
    input_ids: Tensor | None,
    position_ids: Tensor | None,
    img_feat: Tensor | None,
    img_pos_feat: Tensor | None,
    attention_mask: Tensor,
    gather_index: Tensor | None = None,
    img_masks: Tensor | None = None,
    txt_type_ids: Tensor | None = None,
    img_type_ids: Tensor | None = None,
) -> Batch:
    """input_ids, txt_type_ids: (B, L). position_ids: (1 or B, L). img_feat: (B, R, d).

    img_pos_feat: (B, R, 7). img_masks, img_type_ids: (B, R).
    attention_mask, gather_index: (B, S).
    Either modality may be None.
    """
    keep = attention_mask.bool()
    rows, columns = keep.nonzero(as_tuple=True)
    if gather_index is not None and input_ids is not None and img_feat is not None:
        columns = gather_index[keep]
    text_width = 0 if input_ids is None else input_ids.size(1)
    is_text = columns < text_width
    text = rows[is_text], columns[is_text]
    regions = rows[~is_text], columns[~is_text] - text_width

    batch: Batch = {"row_lens": keep.sum(1), "max_row_len": keep.size(1)}
    batch["txt_lens"] = torch.bincount(text[0], minlength=len(keep))
    batch["max_txt_len"] = text_width
    batch["token_source"] = torch.where(
        is_text, is_text.cumsum(0), len(text[0]) + (~is_text).cumsum(0)
    ).sub_(1)
    if input_ids is not None:
        batch["token_ids"] = input_ids[text]
        batch["token_positions"] = (
            text[1] if position_ids is None else position_ids.expand_as(input_ids)[text]
        )
        if txt_type_ids is not None:
            batch["token_types"] = txt_type_ids[text]
    if img_feat is not None and img_pos_feat is not None:
        batch["region_features"], batch["region_boxes"] = img_feat[regions], img_pos_feat[regions]
        batch["max_num_bb"] = img_feat.size(1)
        if img_masks is not None:
            batch["region_mask"] = img_masks[regions].bool()
        if img_type_ids is not None:
            batch["region_types"] = img_type_ids[regions]
    return batch


def pack_model_inputs(padded: Batch) -> Batch:
    """What the encoder reads of a collator's batch."""
    names = "input_ids position_ids img_feat img_pos_feat attn_masks gather_index img_masks"
    return pack_inputs(*map(padded.get, [*names.split(), "txt_type_ids", "img_type_ids"]))  # type: ignore[arg-type]


def pack_batch(padded: Batch) -> tuple[Batch, Tensor | None]:
    """A collator's batch, packed. For evaluation batches, also the order (N,) of their tokens."""
    attn_masks = padded["attn_masks"]
    batch = pack_model_inputs(padded)
    flat_index = attn_masks.bool().flatten().cumsum(0).view_as(attn_masks) - 1
    order = None
    if "txt_labels" in padded:
        rows, columns = (padded["txt_labels"] != -1).nonzero(as_tuple=True)
        targets = padded["txt_labels"][rows, columns]
        if "gather_tgt" in padded:
            outputs, sorting = flat_index[padded["gather_tgt"][rows, columns], columns + 1].sort()
            targets, order = targets[sorting], sorting.argsort()
        else:
            outputs = flat_index[rows, columns]
        batch.update(outputs=outputs, targets=targets, max_outputs=padded["txt_labels"].size(1))
    elif "img_mask_tgt" in padded:
        batch["outputs"] = flat_index[padded["img_mask_tgt"].bool()]
        batch["targets"] = padded.get("feat_targets", padded.get("label_targets"))
        batch["max_outputs"] = batch["max_num_bb"]
    else:
        batch["targets"] = padded.get("targets")
        if padded.get("ot_inputs") is None:
            batch.update(outputs=flat_index[:, 0].contiguous(), max_outputs=1)
    return batch, order
