"""Other tools' feature files, each with its right reading."""

import base64
import gzip
import json
import sys

import h5py
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.prepare.support import BOXES, CASES, PIXEL_BOXES, assert_images, features_of, write
from uniter_data import InputError
from uniter_data.prepare.feature_tsv import tsv_source
from uniter_data.readers.lines import TextFile


@pytest.mark.parametrize(
    ("name", "said"),
    [
        ("bad_boxes_a/f.tsv", "Read 3: 2 used + 1 left out (headers: 1)"),
        ("cut_row_a/f.tsv", "line 3: "),
        ("features_bua_npz/feats", "1.npz: 3 regions, 8 wide; last box 0.10, 0.10, 0.20, 0.20"),
        ("features_vinvl/feature.tsv", "VinVL"),
        ("features_extra_column/f.tsv", "Read 2: 2 used"),
    ],
)
def test_the_right_features_and_boxes(preparing, name, said):
    images = preparing.images(CASES / name)
    assert_images(images, [1, 2])
    assert said in preparing.printed
    if "extra" in name:
        assert images["2.npz"]["soft_labels"].tolist() == [[0.25] * 4] * 3


def tsv_row(number, features=None, size=(640, 240)):
    arrays = (PIXEL_BOXES.astype("<f4"), features_of(number) if features is None else features)
    payloads = (base64.b64encode(array.tobytes()).decode() for array in arrays)
    return "\t".join(map(str, [number, *size, 3, *payloads])) + "\n"


def test_several_files_and_a_first_row_that_is_cut_to_whole_regions(preparing, tmp_path):
    rows = "Features of May\n" + tsv_row(9, features_of(9)[:, :4]) + tsv_row(1)
    files = (
        write(tmp_path / "a.tsv", rows),
        write(tmp_path / "b", gzip.compress(tsv_row(2).encode())),
    )
    assert_images(preparing.images(*files), [1, 2])
    assert "2 left out (titles: 1, broken: 1)" in preparing.printed
    assert "Two of the inputs" in preparing.images_refused(files[0], write(files[1], tsv_row(1)))


def test_boxes_that_are_no_fractions_are_an_error(preparing, tmp_path):
    assert "norm_bb" in preparing.images_refused(CASES / "bad_boxes_b/feats")
    swapped = write(tmp_path / "f.tsv", tsv_row(1, size=(240, 640)))
    assert "a header row settles" in preparing.images_refused(swapped)


def test_the_most_confident_regions_are_kept_wherever_they_stand(preparing):
    (image,) = preparing.images(CASES / "unsorted_conf_a/feats").values()
    assert image["features"][:, 0].tolist() == list(range(2, 12)) and image["conf"].min() > 0.89


def test_float16_payloads_are_read_by_a_flag_that_is_named(preparing, tmp_path):
    assert "--feature_dtype float16" in preparing.images_refused(CASES / "float_type_a/f.tsv")
    (image,) = preparing.images(CASES / "float_type_a/f.tsv", "--feature_dtype", "float16").values()
    np.testing.assert_array_equal(image["features"], features_of(0))
    large = write(tmp_path / "f.tsv", tsv_row(1, features_of(100).astype("<f2")))
    message = preparing.images_refused(large)
    assert "--feature_dtype" in message


@given(
    st.sampled_from(["float16", "float32", "float64"]),
    st.sampled_from(["normal", "relu", "uniform", "from float16"]),
    st.floats(0.05, 30),
    st.integers(0, 1000),
)
def test_the_type_of_a_tsvs_features_is_told_by_their_bits(tmp_path, dtype, kind, scale, seed):
    generator = np.random.default_rng(seed)
    values = scale * (generator.random if kind == "uniform" else generator.standard_normal)((3, 64))
    values = {"relu": values.clip(0), "from float16": values.astype("f2")}.get(kind, values)
    file = TextFile(write(tmp_path / "f.tsv", tsv_row(1, values.astype(dtype))))
    if dtype == "float32":
        assert "float32, 64 wide" in tsv_source(file).description
    else:
        with pytest.raises(InputError, match=f"Pass --feature_dtype {dtype}"):
            tsv_source(file)


def test_pickled_boxes_are_refused_by_the_layouts_name(preparing, tmp_path):
    np.save(tmp_path / "1.npy", features_of(1))
    np.save(tmp_path / "1_info.npy", {"bbox": PIXEL_BOXES})
    assert "MMF" in preparing.images_refused(tmp_path)


STACKED = np.stack([features_of(1), features_of(2)])
HDF5_LAYOUTS = {
    "groups": {
        f"{n}/{name}": value
        for n in (1, 2)
        for name, value in [
            ("features", features_of(n)),
            ("boxes", PIXEL_BOXES),
            ("image_h", 240),
            ("image_w", 640),
        ]
    },
    "suffixes": {f"{n}_features": features_of(n) for n in (1, 2)}
    | {f"{n}_boxes": BOXES[:, :4] for n in (1, 2)},
    "padded": {
        "image_ids": [b"1", b"2"],
        "features": np.pad(STACKED, [(0, 0), (0, 2), (0, 0)]),
        "spatial_features": np.pad([BOXES] * 2, [(0, 0), (0, 2), (0, 0)]),
        "num_boxes": [3, 3],
    },
    "spans": {
        "image_features": STACKED.reshape(6, 8),
        "image_bb": np.tile(PIXEL_BOXES, (2, 1)),
        "spatial_features": np.tile(BOXES, (2, 1)),
        "pos_boxes": [[0, 3], [3, 6]],
    },
}


@pytest.mark.parametrize("layout", HDF5_LAYOUTS)
def test_hdf5(preparing, tmp_path, layout):
    path, flags = tmp_path / "f.h5", []
    with h5py.File(path, "w") as file:
        file.update(HDF5_LAYOUTS[layout])
    if layout == "spans":
        assert "--image_ids" in preparing.images_refused(path)
        flags = ["--image_ids", write(tmp_path / "ids", "1\n")]
        assert "names 1 of them" in preparing.images_refused(path, *flags)
        write(tmp_path / "ids", json.dumps({"2": 1, "1": 0}))
    assert_images(preparing.images(path, *flags), [1, 2])


@pytest.mark.parametrize(("module", "start"), [("h5py", b"\x89HDF"), ("pyarrow", b"PAR1\x15")])
def test_a_missing_extra_is_one_message(preparing, tmp_path, monkeypatch, module, start):
    monkeypatch.setitem(sys.modules, module, None)
    assert f"pip install {module}" in preparing.images_refused(write(tmp_path / "f", start))
