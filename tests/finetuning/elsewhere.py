"""Predicts tables with exports, where none of our packages can be imported.

Arguments: the photographs' folder, then pairs of an export and a table. Each result is saved
beside its table.
"""

import csv
import os
import re
import sys
from pathlib import Path

OURS = ["uniter", "uniter_model", "uniter_data", "uniter_config", "lmdb", "msgpack", "toolz"]
sys.modules.update(dict.fromkeys(OURS))

import numpy as np  # noqa: E402
import torch  # noqa: E402
from PIL import Image  # noqa: E402
from transformers import AutoModelForSequenceClassification, AutoProcessor  # noqa: E402

photos, *pairs = map(Path, sys.argv[1:])
for folder, table in zip(pairs[::2], pairs[1::2]):
    AutoProcessor.from_pretrained(folder, trust_remote_code=True).save_pretrained(f"{folder}-again")
    processor = AutoProcessor.from_pretrained(f"{folder}-again", trust_remote_code=True)
    model, report = AutoModelForSequenceClassification.from_pretrained(
        folder, trust_remote_code=True, output_loading_info=True
    )
    assert not any(report.values()), report
    with table.open(newline="") as file:
        rows = list(csv.DictReader(file))
    found = {"transformers": []}
    if (folder / "model.onnx").exists():
        from onnxruntime import InferenceSession

        session, found["onnx"] = InferenceSession(folder / "model.onnx"), []
    for batch in (rows[:1], rows[1:3], rows[3:-1], rows[-1:]):
        texts = [row if processor.settings["prompt"] else row["text"] for row in batch]
        images = [[Image.open(photos / n) for n in row["image"].split(";") if n] for row in batch]
        with torch.no_grad():
            found["transformers"] += model(**processor(text=texts, images=images)).logits.tolist()
        assert all(image.size == (320, 240) for own in images for image in own)
        if "onnx" in found:
            inputs = processor(text=texts, images=images, return_tensors="np")
            found["onnx"] += session.run(["logits"], dict(inputs))[0].tolist()
    np.savez(table.with_suffix(".npz"), **found)
    os.chdir(folder.parent)
    exec("\n".join(re.findall(r"```python\n(.*?)```", (folder / "README.md").read_text(), re.S)))
