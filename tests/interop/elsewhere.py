"""Runs an exported model and its card's example where none of our packages can be imported."""

import re
import sys
from pathlib import Path

sys.modules.update(dict.fromkeys(["uniter", "uniter_model", "uniter_data", "uniter_config"]))

import torch  # noqa: E402
from transformers import AutoModel, AutoModelForMaskedLM, AutoTokenizer, pipeline  # noqa: E402

folder, exchange = map(Path, sys.argv[1:])
texts, regions = torch.load(exchange)
tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=True)
(encoder, first), (masked, second) = (
    auto.from_pretrained(folder, trust_remote_code=True, output_loading_info=True)
    for auto in (AutoModel, AutoModelForMaskedLM)
)
assert not any([*first.values(), *second.values()]), (first, second)
found = {}
with torch.no_grad():
    for side in ("right", "left"):
        words = tokenizer(texts, padding=True, padding_side=side, return_tensors="pt")
        for name, inputs in (("sighted", {**words, **regions}), ("blind", words)):
            output = encoder(**inputs)
            states = output.last_hidden_state, output.pooler_output, masked(**inputs).logits
            found[side, name] = words["attention_mask"].bool(), *states
torch.save(found, exchange)
print(pipeline("fill-mask", masked, tokenizer=tokenizer)("a [MASK] circle")[0]["sequence"])
exec(re.search(r"```python\n(.*?)```", (folder / "README.md").read_text(), re.S)[1])
