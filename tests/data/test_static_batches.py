import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.data import caption_lengths, region_counts
from benchmarks.shapes import epoch_figures
from tests.support import assert_near
from uniter.config.files import parse_config
from uniter_data import Regions, Row, RowDataset, pack_rows
from uniter_data.batching.capacities import Survey, shape_for, survey
from uniter_data.batching.plan import plan_epoch
from uniter_data.batching.static import StaticBatch, token_count
from uniter_model import UniterConfig, UniterModel

SIZES = st.lists(st.tuples(st.integers(1, 6), st.integers(1, 5)), min_size=1, max_size=6)


def random_row(generator, words, regions):
    outputs = np.flatnonzero(generator.random(words) < 0.3)
    image = Regions(*(generator.random((regions, width), np.float32) for width in (2, 6)))
    return Row(generator.integers(9, size=words), image, outputs, outputs + 1)


def packed(sizes):
    generator = np.random.default_rng(0)
    return pack_rows([random_row(generator, *size) for size in sizes])


@given(SIZES, SIZES)
def test_fillers_change_no_output_and_leave_nothing_behind(first, second):
    batches = packed(first), packed(second)
    shape = shape_for([Survey(1, 1, 1, [], {})], batches)
    static, fresh = (StaticBatch(shape, torch.device("cpu")) for _ in range(2))
    model = UniterModel(UniterConfig(9, 8, 2, 2, 8, initializer_range=0.5), 2).eval()
    for batch in batches:
        assert shape.holds(batch)
        static.fill(batch)
        is_real = static.batch["target_is_real"]
        assert torch.equal(static.batch["targets"][is_real], batch["targets"])
        assert (static.batch["targets"][~is_real] == -100).all()
        assert_near(model.encode(static.batch)[is_real], model.encode(batch))
    fresh.fill(batches[1])
    assert_near(static.batch, fresh.batch, 0)


def test_a_shape_holds_no_batch_beyond_any_capacity():
    batch = packed([(5, 3)] * 4)
    shape = shape_for([Survey(1, 1, 1, [], {})], [batch])
    assert shape.holds(batch)
    for other in (
        packed([(5, 3)] * 5),  # no filler token is left
        packed([(1, 1)] * 9),
        packed([(6, 3)]),
        batch | {"region_features": batch["region_features"].half()},
        batch | {"more": batch["targets"]},
    ):
        assert not shape.holds(other)


class LikeFlickr(RowDataset):
    words, regions = caption_lengths(40_000) + 2, region_counts(40_000)

    def sizes(self, seed):
        return self.words + self.regions

    def row(self, index, seed):
        return random_row(
            np.random.default_rng([seed, index]), self.words[index], self.regions[index]
        )


def test_one_shape_holds_an_epoch_with_few_fillers():
    dataset = LikeFlickr()
    found = survey(dataset, 10240)
    shape = shape_for([found], [pack_rows(dataset.rows(*sample)) for sample in found.samples])
    epoch = [pack_rows(dataset.rows(part, 7)) for part in plan_epoch(dataset.sizes(7), 10240, 7)]
    assert np.mean(list(map(shape.holds, epoch))) > 0.99
    assert np.mean(list(map(token_count, epoch))) > 0.94 * shape.tokens


@pytest.mark.parametrize("budget", [1024, 10240])
def test_one_shape_holds_uniters_flickr30k(flickr, reference, budget):
    tasks = ["itm", "mlm", "mrfr", "mrckl", "caption", "blind_mlm"]
    dataset = {"db": str(flickr / "txt_db"), "img": str(flickr / "img_db"), "tasks": tasks}
    values = {"output_dir": "unused", "model_config": str(reference / "model.json")}
    config = parse_config(values | {"train_datasets": dataset, "train_batch_size": budget})
    for figures in epoch_figures(config, least_batches=101):
        assert figures.plain < 0.01 * figures.batches, figures
