"""A start for training from scratch in which a word already lies close to the images it describes.

From random weights, words and regions first have to find each other, which takes most of a short
run. This is a canonical correlation analysis of the two, with the words taken as independent.
"""

import torch
from torch import Tensor

from uniter_model.backbone import UniterModel
from uniter_model.word_init import first_word_column

_RIDGE = 0.3  # of the features' mean variance, or faint directions would be amplified
_PRIOR_CAPTIONS = 20  # a rarer word's vector is shrunk towards zero
_SHARE, _LONGEST = 0.7, 2.0  # of a word's usual size, and the most that the new part may have
_PROJECTION_SIZE, _BOX_SHARE = 0.04, 0.5


@torch.no_grad()
def start_regions_beside_words(
    model: UniterModel, images: Tensor, words: Tensor, image_of: Tensor
) -> None:
    """Move the words' vectors and the projection of features into one space.

    images: (I, d), a feature for each. words, image_of: (N,), a token and its caption's image.
    """
    embeddings, regions = model.embeddings.word_embeddings.weight, model.img_embeddings
    width, mean = model.config.hidden_size, images.mean(0)
    variances, axes = torch.linalg.eigh((images - mean).T @ (images - mean) / len(images))
    whitening = axes * (variances + _RIDGE * variances.mean()).clamp(min=1e-12).rsqrt()

    ids, numbers, counts = words.unique(return_inverse=True, return_counts=True)
    places, size = torch.stack([numbers, image_of]), (len(ids), len(images))
    together = torch.sparse_coo_tensor(places, torch.ones(len(words)), size, check_invariants=True)
    weights = (counts + _PRIOR_CAPTIONS)[:, None]
    looks = together @ ((images - mean) @ whitening) / weights  # each word's mean image
    directions = torch.linalg.eigh(looks.T @ (looks * weights))[1].flip(1)
    # With few features or few words, some columns stay as they are.
    first = first_word_column(width)
    directions = directions[:, : min(len(ids), width - first)]
    columns = slice(first, first + directions.size(1))

    vectors = looks @ directions
    usual = (vectors[numbers] ** 2).mean().sqrt()
    if not usual > 0:  # all images are alike
        return
    vectors *= _SHARE / usual
    vectors /= (1 + (vectors**2).mean(1, keepdim=True) / _LONGEST**2).sqrt()
    embeddings[ids, columns] = _SHARE * embeddings[ids, columns] + vectors * width**-0.5

    projection = (whitening @ directions).T
    projection *= _PROJECTION_SIZE / projection.square().mean().sqrt()
    regions.img_linear.weight *= 0.1
    regions.img_linear.weight[columns] = projection
    regions.img_linear.bias[columns] = -projection @ mean
    regions.pos_layer_norm.weight.fill_(_BOX_SHARE)
