import pickletools
import zipfile

import pytest
import torch
from transformers import BertConfig, BertForMaskedLM, BertForPreTraining, BertTokenizer

from tests.support import (
    assert_near,
    final_weights,
    largest_difference,
    read_json,
    truncate,
    writable_copy,
    write_captions,
)
from uniter.checkpoints.restore import restore_model
from uniter_data import TxtTokLmdb, Vocabulary
from uniter_model import UniterForPretraining


@torch.no_grad()
def test_blind_logits_equal_those_of_bert(bert_vocabulary):
    restored = restore_model("bert-base-cased")
    inputs = bert_vocabulary.tokenizer(
        ["A [MASK] dog runs.", "Hi"], padding=True, return_tensors="pt"
    )
    real = inputs["attention_mask"].bool()
    batch = {
        "input_ids": inputs["input_ids"],
        "position_ids": torch.arange(real.size(1))[None],
        "attn_masks": inputs["attention_mask"],
        "txt_labels": torch.where(real, 0, -1),
    }
    expected = BertForMaskedLM.from_pretrained("bert-base-cased")(**inputs).logits[real]
    assert_near(restored.model(batch, "mlm", compute_loss=False), expected)
    assert not restored.sees_regions and restored.description.vocabulary.matches(bert_vocabulary)


def test_a_bert_folder_starts_a_run_and_the_report_is_calm(cli, make_config, corpus, tmp_path):
    bert = BertForPreTraining(BertConfig(**read_json(corpus / "micro.json")))
    bert.save_pretrained(tmp_path / "bert")
    TxtTokLmdb(corpus / "train_db").vocabulary.save_tokenizer(tmp_path / "bert")
    printed = cli(
        "pretrain", "--config", make_config(checkpoint=str(tmp_path / "bert"), learning_rate=0)
    )
    assert "Harmless: not in the file, so new" in printed and "uniter.img_embeddings" in printed
    assert "left out: cls.seq_relationship" in printed and "only in part" not in printed
    name = "encoder.layer.1.output.dense.weight"
    assert torch.equal(
        final_weights(tmp_path / "run")[f"uniter.{name}"], bert.bert.state_dict()[name]
    )


def test_layers_with_no_place_are_not_called_harmless(cli, make_config, trained, corpus, tmp_path):
    shallow = tmp_path / "shallow.json"
    shallow.write_text((corpus / "micro.json").read_text().replace('layers": 2', 'layers": 1'))
    config = make_config(checkpoint=str(trained), model_config=str(shallow), num_train_steps=1)
    assert "only in part: 16 weights, such as uniter.encoder.layer.1" in cli(
        "pretrain", "--config", config, "--allow_partial_checkpoint"
    )


def test_another_tokenizer_of_the_same_size_is_an_error(
    refused, make_config, trained, corpus, tmp_path
):
    ids = TxtTokLmdb(corpus / "train_db").vocabulary.tokenizer.get_vocab()
    ids["red"], ids["blue"] = ids["blue"], ids["red"]
    other = Vocabulary.from_tokenizer(BertTokenizer(vocab=ids), "uniter-demo")
    dataset = {
        "db": [str(write_captions(tmp_path / "txt", [([7], "a")], other))],
        "tasks": ["blind_mlm"],
    }
    config = make_config(checkpoint=str(trained), train_datasets=[dataset], val_datasets=[])
    assert "different tokenizers" in refused("pretrain", "--config", config)


class Bomb:
    def __reduce__(self):
        return exec, ("raise SystemExit(99)",)


@pytest.mark.parametrize("fault", ["truncated", "code", "other names", "not weights"])
def test_a_bad_checkpoint_never_means_random_weights(
    refused, make_config, trained, tmp_path, fault
):
    weights, path = final_weights(trained), tmp_path / "start.pt"
    contents = {
        "truncated": weights,
        "code": {**weights, "extra": Bomb()},
        "other names": {name.replace("layer", "block"): value for name, value in weights.items()},
        "not weights": [1, 2],
    }
    torch.save(contents[fault], path)
    if fault == "truncated":
        truncate(path)
    assert "start.pt" in refused("pretrain", "--config", make_config(checkpoint=str(path)))
    assert not (tmp_path / "run").exists()


def test_a_truncated_checkpoint_folder_is_refused(refused, make_config, trained, tmp_path):
    copy = writable_copy(trained / "checkpoints/step_500", tmp_path / "copy")
    truncate(copy / "model.safetensors")
    assert "truncated" in refused("pretrain", "--config", make_config(checkpoint=str(copy)))


def test_export_gives_back_what_was_imported(cli, reference, tmp_path):
    source = [
        "--checkpoint",
        reference / "model_step_0.pt",
        "--model_config",
        reference / "model.json",
    ]
    cli("export", *source, "--output_dir", tmp_path / "out")
    exported = torch.load(tmp_path / "out/model.pt")
    torch.testing.assert_close(exported, torch.load(reference / "model_step_0.pt"), rtol=0, atol=0)
    assert read_json(tmp_path / "out/model.json") == read_json(reference / "model.json")
    assert not zipfile.is_zipfile(tmp_path / "out/model.pt")
    with (tmp_path / "out/model.pt").open("rb") as file:
        used = {
            arg for _ in range(4) for op, arg, _ in pickletools.genops(file) if op.name == "GLOBAL"
        }
    assert used == {
        "torch._utils _rebuild_tensor_v2",
        "torch HalfStorage",
        "collections OrderedDict",
    }


def test_a_trained_model_exports_and_loads_again(cli, trained, tmp_path):
    cli("export", "--checkpoint", trained, "--output_dir", tmp_path / "out")
    state = torch.load(tmp_path / "out/model.pt")
    model = UniterForPretraining.from_pretrained(tmp_path / "out/model.json", state)
    found = (model.state_dict(), final_weights(trained))
    assert largest_difference(*({name: each[name] for name in state} for each in found)) == 0
    assert restore_model(tmp_path / "out").description.vocabulary.name == "uniter-demo"
