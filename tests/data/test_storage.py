import gc
import io
import json
import pickle
import shutil

import lmdb
import lz4.frame
import msgpack
import msgpack_numpy
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays_of
from torch.utils.data import DataLoader

from tests.support import (
    PLAIN_VOCABULARY,
    image_arrays,
    read_json,
    truncate,
    writable_copy,
    write_captions,
    write_images,
    write_json,
)
from uniter_data import (
    DetectFeatLmdb,
    ImageLmdbGroup,
    InputError,
    MlmEvalDataset,
    RegionRule,
    TxtTokLmdb,
    TxtTokLmdbWriter,
    mlm_eval_collate,
)
from uniter_data.storage.array_records import decode_msgpack, encode_msgpack
from uniter_data.storage.string_table import StringTable

pytestmark = pytest.mark.slow


def put_records(folder, records):
    """Writes an LMDB as UNITER's scripts do, without our writer."""
    folder.mkdir(parents=True)
    with lmdb.open(str(folder)) as env, env.begin(write=True) as txn:
        for key, value in records.items():
            txn.put(key.encode(), value)


def with_conf(confident, rows):
    conf = np.where(np.arange(rows) < confident, 0.9, 0.1).astype(np.float16)[:, None]
    return {**image_arrays(rows), "conf": conf}


def test_released_databases_open_without_being_written_to(flickr, tmp_path):
    copy = writable_copy(flickr, tmp_path / "copy")
    before = sorted(copy.rglob("*"))
    txt_db, img_db = TxtTokLmdb(copy / "txt_db"), DetectFeatLmdb(copy / "img_db")
    assert (txt_db.cls_, txt_db.sep, txt_db.mask, txt_db.v_range) == (101, 102, 103, [106, 28996])
    assert txt_db["0"]["input_ids"][:3] == [1960, 1685, 3713]
    assert txt_db.combine_inputs([7], [8, 9]).tolist() == [101, 7, 102, 8, 9, 102]
    features, boxes = img_db["flickr30k_000010002456.npz"]
    assert (features.shape, boxes.shape, features.dtype) == ((13, 2048), (13, 6), torch.float32)
    assert img_db.get_dump("flickr30k_000010002456.npz")["soft_labels"].shape == (13, 1601)
    assert (len(img_db), len(img_db.name2nbb)) == (10, 31783)
    assert sorted(copy.rglob("*")) == before


def test_long_captions_are_left_out_not_cut(flickr):
    lengths = read_json(flickr / "txt_db" / "id2len.json")
    assert TxtTokLmdb(flickr / "txt_db", 10).id2len == {i: n for i, n in lengths.items() if n <= 10}
    assert list(TxtTokLmdb(flickr / "txt_db", -1).id2len.items()) == list(lengths.items())


def test_side_files_may_be_missing_or_in_another_order(flickr, tmp_path):
    def images(folder):
        keys, image_of = TxtTokLmdb(folder, 12).image_index
        return [keys[number] for number in image_of]

    original = TxtTokLmdb(flickr / "txt_db", 12)
    expected = [original[id_]["img_fname"] for id_ in original.id2len]
    copy = writable_copy(flickr / "txt_db", tmp_path / "db")
    write_json(copy / "txt2img.json", dict(reversed(original.txt2img.items())))
    (copy / "img2txts.json").unlink()
    assert images(copy) == expected
    (copy / "txt2img.json").unlink()
    assert images(copy) == expected
    found = TxtTokLmdb(copy).img2txts
    assert {k: sorted(v) for k, v in found.items()} == {
        k: sorted(v) for k, v in original.img2txts.items()
    }


@pytest.mark.parametrize("key", ["bert", "toker", "tokenizer"])
def test_any_of_the_three_tokenizer_keys_is_read(flickr, tmp_path, key):
    copy = writable_copy(flickr / "txt_db", tmp_path / "db")
    meta = read_json(copy / "meta.json")
    meta[key] = meta.pop("bert")
    write_json(copy / "meta.json", meta)
    assert TxtTokLmdb(copy).vocabulary.name == "bert-base-cased"


def test_what_we_write_is_read_by_the_libraries_that_uniter_uses(tmp_path):
    arrays = image_arrays(12)
    write_images(tmp_path / "img", {"a.npz": arrays})
    write_captions(tmp_path / "txt", [([7, 8], "a.npz")])
    with lmdb.open(str(tmp_path / "img/feat_th0.2_max100_min10"), readonly=True) as env:
        record = msgpack.unpackb(env.begin().get(b"a.npz"), object_hook=msgpack_numpy.decode)
        assert json.loads(env.begin().get(b"__keys__")) == ["a.npz"]
    np.testing.assert_array_equal(record["features"], arrays["features"])
    assert read_json(tmp_path / "img/nbb_th0.2_max100_min10.json") == {"a.npz": 12}
    with lmdb.open(str(tmp_path / "txt"), readonly=True) as env:
        record = msgpack.unpackb(lz4.frame.decompress(env.begin().get(b"0")))
    assert record == {"input_ids": [7, 8], "img_fname": "a.npz"}
    meta = read_json(tmp_path / "txt/meta.json")
    assert meta["bert"] == meta["toker"] == meta["tokenizer"] == "plain"
    assert (tmp_path / "txt/data.mdb").stat().st_size < 100_000


@pytest.mark.parametrize("compress", [False, True])
@pytest.mark.parametrize(
    ("options", "folder", "counts"),
    [
        ({}, "feat_th0.2_max100_min10", [10, 15, 4]),
        ({"rule": RegionRule(0.5, 12, 2)}, "feat_th0.5_max12_min2", [3, 12, 2]),
        ({"rule": RegionRule(-1, num_bb=6)}, "feat_numbb6", [6, 6, 4]),
        ({"keep_all": True}, "all", [10, 15, 4]),
    ],
)
def test_every_layout_round_trips(tmp_path, options, folder, counts, compress):
    images = {"a": with_conf(3, 20), "b": with_conf(15, 20), "c": with_conf(1, 4)}
    write_images(tmp_path / "db", images, compress=compress, **options)
    assert (tmp_path / "db" / (folder + "_compressed" * compress) / "data.mdb").exists()
    db = DetectFeatLmdb(tmp_path / "db")
    for (key, arrays), count in zip(images.items(), counts):
        assert db.name2nbb[key] == count
        np.testing.assert_array_equal(db[key][0], arrays["features"][:count])


def test_the_all_layout_follows_the_callers_rule(tmp_path):
    put_records(
        tmp_path / "all", {"a": msgpack.packb(with_conf(7, 30), default=msgpack_numpy.encode)}
    )
    assert DetectFeatLmdb(tmp_path, min_bb=2).name2nbb == {"a": 7}
    assert DetectFeatLmdb(tmp_path, conf_th=0.05, max_bb=25).name2nbb == {"a": 25}
    assert len(DetectFeatLmdb(tmp_path, conf_th=-1, num_bb=9)["a"][0]) == 9


def test_a_count_above_the_record_gives_what_the_record_has(tmp_path):
    write_images(tmp_path / "db", {"a": image_arrays(4)})
    write_json(tmp_path / "db/nbb_th0.2_max100_min10.json", {"a": 10})
    assert len(DetectFeatLmdb(tmp_path / "db")["a"][0]) == 4


def test_a_layout_that_was_asked_for_must_exist(tmp_path):
    write_images(tmp_path / "db", {"a": image_arrays(4)})
    with pytest.raises(InputError, match="but not feat_numbb36"):
        DetectFeatLmdb(tmp_path / "db", conf_th=-1)


class Bomb:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_pickles_in_records_are_never_loaded(tmp_path):
    bombs = np.array([Bomb(tmp_path / "ran")], dtype=object)
    stray, hostile = io.BytesIO(), io.BytesIO()
    np.savez(stray, **image_arrays(3), extra=bombs.reshape(()))
    np.savez(hostile, **{**image_arrays(1), "features": bombs})
    put_records(tmp_path / "a/feat_numbb3_compressed", {"ok": stray.getvalue()})
    put_records(tmp_path / "b/all_compressed", {"x": hostile.getvalue()})
    put_records(
        tmp_path / "c/all", {"x": msgpack.packb({"features": bombs}, default=msgpack_numpy.encode)}
    )
    assert DetectFeatLmdb(tmp_path / "a").get_dump("ok").keys() == {"features", "norm_bb"}
    for name in "bc":
        with pytest.raises(InputError, match="'x' is damaged"):
            DetectFeatLmdb(tmp_path / name)["x"]
    assert not (tmp_path / "ran").exists()


@given(
    st.dictionaries(
        st.sampled_from(["features", "norm_bb", "conf", "größe", "a name"]),
        arrays_of.arrays(
            st.sampled_from(["<f2", "<f4", "<i8", "u1"]), arrays_of.array_shapes(max_side=20)
        ),
    )
)
def test_array_records_agree_with_msgpack_numpy(arrays):
    theirs = msgpack.packb(arrays, default=msgpack_numpy.encode)
    assert encode_msgpack(arrays) == theirs
    decoded = decode_msgpack(memoryview(theirs))
    assert decoded.keys() == arrays.keys()
    for name, array in arrays.items():
        np.testing.assert_array_equal(decoded[name], array, strict=True)


@given(st.lists(st.text()))
def test_a_string_table_is_its_list(strings):
    table = StringTable(strings)
    assert list(table) == [table[n] for n in range(len(table))] == strings


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_loader_workers_read_what_the_parent_reads(flickr, start):
    dataset = MlmEvalDataset(TxtTokLmdb(flickr / "txt_db"), DetectFeatLmdb(flickr / "img_db"))
    expected = list(DataLoader(dataset, 10, collate_fn=mlm_eval_collate))
    loader = DataLoader(
        dataset, 10, collate_fn=mlm_eval_collate, num_workers=1, multiprocessing_context=start
    )
    torch.testing.assert_close(list(loader), expected)
    assert dataset[0][0].shape == (7, 21)


def test_a_database_opens_twice_however_it_is_spelled(flickr, tmp_path):
    (tmp_path / "link").symlink_to(flickr / "txt_db")
    first, second = TxtTokLmdb(flickr / "txt_db"), TxtTokLmdb(f"{tmp_path}/link/")
    third = pickle.loads(pickle.dumps(first))
    record = first["3"]
    del first
    assert second["3"] == third["3"] == record
    group = ImageLmdbGroup(0.2, 100, 10, 36, False)
    assert group[flickr / "img_db"] is group[f"{flickr}/txt_db/../img_db"]


def test_a_replaced_database_is_read_anew(tmp_path):
    old = TxtTokLmdb(write_captions(tmp_path / "db", [([5], "a")]))
    assert old["0"]["input_ids"] == [5]
    shutil.rmtree(tmp_path / "db")
    assert TxtTokLmdb(write_captions(tmp_path / "db", [([6], "a")]))["0"]["input_ids"] == [6]


@pytest.mark.parametrize("keep", [0, 0.01, 0.5, 0.95])
def test_a_truncated_database_is_refused(flickr, tmp_path, keep):
    copy = writable_copy(flickr / "txt_db", tmp_path / "db")
    truncate(copy / "data.mdb", keep)
    with pytest.raises(InputError, match=r"data\.mdb.*Copy it again"):
        TxtTokLmdb(copy)


def test_a_failed_write_leaves_nothing_and_keeps_the_old_database(tmp_path):
    write_captions(tmp_path / "db", [([5], "a")])
    with pytest.raises(InputError, match="exists already"):
        write_captions(tmp_path / "db", [([6], "a")])
    with (
        pytest.raises(InputError, match="two captions"),
        TxtTokLmdbWriter(tmp_path / "db", PLAIN_VOCABULARY, overwrite=True) as writer,
    ):
        writer.add("x", [6], "a")
        writer.add("x", [7], "a")
    assert [entry.name for entry in tmp_path.iterdir()] == ["db"]
    assert TxtTokLmdb(tmp_path / "db")["0"]["input_ids"] == [5]


def test_a_newer_format_is_refused(tmp_path):
    meta = write_captions(tmp_path / "db", [([5], "a")]) / "meta.json"
    write_json(meta, {**read_json(meta), "format_version": 99})
    with pytest.raises(InputError, match="Upgrade"):
        TxtTokLmdb(tmp_path / "db")


def test_regions_outlive_their_database_object(tmp_path):
    arrays = image_arrays(3)
    regions = DetectFeatLmdb(write_images(tmp_path / "img", {"a.npz": arrays})).regions("a.npz")
    gc.collect()
    assert (regions.features == arrays["features"]).all()
