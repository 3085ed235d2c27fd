"""Our own reading of LMDB's tree, and what it asks of the disk."""

import json
import mmap
import os
import pickle
import shutil

import lmdb
import msgpack
import msgpack_numpy
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.data.test_storage import put_records
from tests.support import image_arrays, truncate, write_captions, write_images
from uniter_data import (
    CaptionDataset,
    DetectFeatLmdb,
    InputError,
    ItmDataset,
    ItmRankDataset,
    MlmDataset,
    MlmEvalDataset,
    MrcDataset,
    RegionRule,
    TxtTokLmdb,
)
from uniter_data.storage import json_files
from uniter_data.storage.mapped_lmdb import MappedLmdb

pytestmark = pytest.mark.slow

FORMATS = [{}, {"lib_version": 1}] if int(lmdb.__version__.split(".")[0]) >= 3 else [{}]
KEYS = st.text(min_size=1, max_size=100)


@pytest.mark.parametrize("file_format", FORMATS, ids=str)
@given(st.dictionaries(KEYS, st.integers(1, 9000)), st.lists(KEYS), st.sampled_from([0, 400]))
def test_records_are_found_where_py_lmdb_put_them(
    tmp_path_factory, file_format, sizes, others, more
):
    """Long keys make a deep tree, and a second transaction leaves dead pages in it."""
    folder, generator = tmp_path_factory.mktemp("db"), np.random.default_rng(0)
    sizes |= {f"{n:0{300 + n % 2}}": 5 for n in range(more)}
    records = {key: generator.bytes(size) for key, size in sizes.items()}
    with lmdb.open(str(folder), map_size=1 << 28, sync=False, **file_format) as env:
        with env.begin(write=True) as txn:
            txn.cursor().putmulti((key.encode(), b"old") for key in [*records, *others])
        with env.begin(write=True) as txn:
            txn.cursor().putmulti((key.encode(), value) for key, value in records.items())
            for key in set(others) - records.keys():
                txn.delete(key.encode())
    store, asked = MappedLmdb(folder), [*others, *records, ""]
    assert list(store) == sorted(records, key=str.encode) and len(store) == len(records)
    assert [store.get(key) for key in asked] == [records.get(key) for key in asked]
    found = [bytes(store.at(*place)) for place in store.locate_all(asked).tolist()]
    assert found == [records.get(key, b"") for key in asked]


@pytest.mark.parametrize("harm", ["empty", "cut", "meta", "tree"])
def test_a_damaged_image_database_gets_one_message(tmp_path, harm):
    write_images(tmp_path / "db", {str(n): image_arrays(3) for n in range(50)})
    (file,) = tmp_path.glob("db/*/data.mdb")
    content = file.read_bytes()
    if harm in ("empty", "cut"):
        truncate(file, 0.6 * (harm == "cut"))
    else:
        kept = 2 * mmap.PAGESIZE * (harm == "tree")
        file.write_bytes(content[:kept] + b"\xff" * (len(content) - kept))
    with pytest.raises(InputError, match=r"data\.mdb.*Copy it again"):
        DetectFeatLmdb(tmp_path / "db").regions("7")


@pytest.fixture
def requests(monkeypatch):
    """For each call that asks the disk, its places."""
    made, real = [], MappedLmdb.request

    def request(store, places):
        made.append(list(places))
        real(store, made[-1])

    monkeypatch.setattr(MappedLmdb, "request", request)
    return made


@pytest.mark.parametrize("order", [1, -1], ids=["features first", "labels first"])
@pytest.mark.parametrize(
    "make",
    [MlmDataset, MlmEvalDataset, ItmDataset, ItmRankDataset, CaptionDataset, MrcDataset],
    ids=lambda make: make.__name__,
)
def test_a_batch_asks_once_for_what_it_reads_and_little_else(tmp_path, requests, make, order):
    """In UNITER's `all` layout, where a record has more regions than are used."""
    images = {str(n): image_arrays(60 + n, 2048, n, classes=1601) for n in range(8)}
    records = {
        key: msgpack.packb(dict(list(arrays.items())[::order]), default=msgpack_numpy.encode)
        for key, arrays in images.items()
    }
    (tmp_path / "img").mkdir()
    put_records(tmp_path / "img/all", records)
    img_db = DetectFeatLmdb(tmp_path / "img", conf_th=-1, num_bb=40)
    txt_db = TxtTokLmdb(write_captions(tmp_path / "txt", [([7, 8], key) for key in images]))
    dataset = make(0.15, txt_db, img_db) if make is MrcDataset else make(txt_db, img_db)
    dataset.rows(np.arange(8), 0)
    requests.clear()
    rows = dataset.rows(np.arange(8), 1)
    (places,) = requests
    is_asked = np.zeros((img_db.store.folder / "data.mdb").stat().st_size, bool)
    for start, size in places:
        is_asked[start : start + size] = True
    base, is_read = np.frombuffer(img_db.store.at(0, 1), "u1").ctypes.data, np.zeros_like(is_asked)
    for regions in (row.regions for row in rows):
        for array in (regions.features, regions.boxes, regions.soft_labels):
            if array is not None:
                is_read[array.ctypes.data - base :][: array.nbytes] = True
    assert is_asked[is_read].all() and is_asked.sum() < 1.02 * is_read.sum()


def test_the_tasks_of_a_database_look_its_images_up_once(flickr, monkeypatch):
    txt_db, img_db = TxtTokLmdb(flickr / "txt_db"), DetectFeatLmdb(flickr / "img_db")
    first = MlmDataset(txt_db, img_db)
    monkeypatch.delattr(MappedLmdb, "locate_all")
    assert ItmDataset(txt_db, img_db).region_counts.tolist() == first.region_counts.tolist()


def test_regions_that_are_kept_survive_a_fork(tmp_path):
    arrays = image_arrays(300, 64)
    images = write_images(tmp_path / "img", {"a": arrays}, rule=RegionRule(max_bb=300))
    regions = DetectFeatLmdb(images).regions("a")
    if not (child := os.fork()):
        os._exit(0 if (regions.features == arrays["features"]).all() else 1)
    assert os.waitpid(child, 0)[1] == 0


def test_places_are_never_used_on_another_file(tmp_path):
    old = DetectFeatLmdb(write_images(tmp_path / "img", {"a": image_arrays(3)}))
    count, pickled = old.count("a"), pickle.dumps(old)
    shutil.rmtree(tmp_path / "img")
    write_images(tmp_path / "img", {"0": image_arrays(99), "a": image_arrays(5)})
    assert len(old.regions("a")) == count == 3
    with pytest.raises(InputError, match="has been replaced"):
        pickle.loads(pickled)


TRICKY = st.text('a",:{}[] \\é', max_size=6)
VALUES = st.recursive(st.integers() | TRICKY, lambda v: st.lists(v) | st.dictionaries(TRICKY, v))


@given(st.dictionaries(TRICKY, VALUES), st.integers(1, 40), st.sampled_from([None, 2]))
def test_a_json_object_is_the_same_in_any_chunks(tmp_path, monkeypatch, entries, size, indent):
    monkeypatch.setattr(json_files, "_CHUNK_SIZE", size)
    file = tmp_path / "map.json"
    file.write_text(json.dumps(entries, indent=indent, ensure_ascii=False), encoding="utf-8")
    chunks = json_files.json_map_chunks(file)
    assert [entry for chunk in chunks for entry in chunk.items()] == list(entries.items())
    json_files.write_json_map(file, entries.items())
    assert file.read_text() == json.dumps(entries) + "\n"
