"""Damaged input gets one message. It never gives a traceback, or a shorter table."""

import gzip
import io
import json

import h5py
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.prepare.support import BOXES, features_of, jpeg, write, write_tar

ROWS = [{"image": f"{n}.jpg", "caption": f"kite number {n} " * 8} for n in range(600)]
DAMAGES = {
    "second half of zeros": lambda data: data[: len(data) // 2].ljust(len(data), b"\0"),
    "a hole": lambda data: (
        data[: len(data) // 4].ljust(len(data) // 2, b"\0") + data[len(data) // 2 :]
    ),
    "cut": lambda data: data[: len(data) // 2],
}


def _arrow(open_writer):
    sink, table = io.BytesIO(), pa.Table.from_pylist(ROWS)
    with open_writer(sink, table.schema) as writer:
        for batch in table.to_batches(100):
            writer.write_batch(batch)
    return sink.getvalue()


def _tar(folder):
    members = {
        f"{n}.{end}": jpeg(n) if end == "jpg" else "a kite"
        for n in range(20)
        for end in ("jpg", "txt")
    }
    return write_tar(folder / "whole.tar", members).read_bytes()


FORMS = {
    "tar": _tar,
    "arrow stream": lambda _: _arrow(pa.ipc.new_stream),
    "arrow file": lambda _: _arrow(pa.ipc.new_file),
    "parquet": lambda _: _arrow(pq.ParquetWriter),
    "json": lambda _: json.dumps(ROWS).encode(),
    "gzip": lambda _: gzip.compress("\n".join(map(json.dumps, ROWS)).encode()),
}


@pytest.mark.parametrize("damage", DAMAGES)
@pytest.mark.parametrize("form", FORMS)
def test_a_damaged_table_is_refused(preparing, tmp_path, form, damage):
    file = write(tmp_path / "in", DAMAGES[damage](FORMS[form](tmp_path)))
    message = preparing.text_refused(file)
    assert str(file) in message and "opy it again" in message
    assert not preparing.txt_db.exists()


def test_a_stream_that_is_cut_between_batches_is_refused(preparing, tmp_path):
    assert "damaged" in preparing.text_refused(
        write(tmp_path / "in", _arrow(pa.ipc.new_stream)[:-8])
    )


def test_a_tar_may_be_padded_to_a_large_record(preparing, tmp_path):
    assert (
        len(preparing.text(write(tmp_path / "in.tar", _tar(tmp_path).ljust(1 << 20, b"\0")))) == 20
    )


def test_hdf5_whose_structure_is_damaged_anywhere(refused, tmp_path):
    with h5py.File(tmp_path / "whole.h5", "w") as file:
        for number in range(3):
            file[f"{number}/features"], file[f"{number}/norm_bb"] = features_of(number), BOXES
    data = (tmp_path / "whole.h5").read_bytes()
    for signature in (b"HEAP", b"TREE", b"SNOD"):
        for place in (data.find(signature), data.rfind(signature)):
            file = write(tmp_path / "in.h5", data[:place] + bytes(4) + data[place + 4 :])
            assert "damaged" in refused("prepare-images", file, "--output_dir", tmp_path / "img")
