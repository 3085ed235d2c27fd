import pytest
import torch
import transformers

import uniter
from tests.support import assert_near, write_json
from uniter_data import DetectFeatLmdb

pytestmark = pytest.mark.slow

TEXTS = ["A dog runs through the snow.", "Zwei Kinder spielen, 二人の子供が遊んでいる。"]
CAPTIONS = ["赤い円が青い四角の上にある。", "緑の三角形が左にあります", "黄色い星と白い丸"]
XLM_R = "FacebookAI/xlm-roberta-base"


@pytest.mark.parametrize(
    "name",
    [
        "FacebookAI/roberta-base",
        pytest.param(XLM_R, marks=pytest.mark.long),
        "distilbert/distilbert-base-uncased",
    ],
)
@torch.no_grad()
def test_on_text_alone_a_start_equals_its_source(name):
    ours, source = (
        uniter.load(name, device="cpu"),
        transformers.AutoModelForMaskedLM.from_pretrained(name),
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    inputs = tokenizer(TEXTS, padding=True, return_tensors="pt")
    expected = source(**inputs, output_hidden_states=True)
    for row, found in enumerate(ours.embed(TEXTS)):
        tokens, is_real = torch.tensor(found.tokens), inputs["attention_mask"][row].bool()
        assert (tokens - expected.hidden_states[-1][row, is_real]).abs().max() < 1e-4
        assert_near(ours.network.word_head(tokens), expected.logits[row, is_real], 1e-3)
    masked = tokenizer(f"A dog runs through the {tokenizer.mask_token}.", return_tensors="pt")
    best = source(**masked).logits[masked["input_ids"] == tokenizer.mask_token_id].argmax()
    assert ours.fill_mask("A dog runs through the [MASK].")[0][0].id == best


def test_a_small_xlm_r_trains_and_resumes_on_japanese_captions(cli, refused, corpus, tmp_path):
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.AutoConfig.from_pretrained(XLM_R, intermediate_size=8, **sizes)
    transformers.XLMRobertaModel(config).save_pretrained(tmp_path / "start")
    rows = (f"{k},{CAPTIONS[n % 3]}\n" for n, k in enumerate(DetectFeatLmdb(corpus / "img_db")))
    (tmp_path / "ja.csv").write_text("image,caption\n" + "".join(rows), encoding="utf-8")
    prepare = ["prepare-text", tmp_path / "ja.csv", "--img_db", corpus / "img_db", "--output_dir"]
    assert "--tokenizer" in refused(*prepare, tmp_path / "english")
    assert "warning" not in cli(*prepare, tmp_path / "txt", "--tokenizer", XLM_R)
    keys = {
        "checkpoint": tmp_path / "start",
        "output_dir": tmp_path / "run",
        "train_datasets": {"db": tmp_path / "txt", "img": corpus / "img_db", "tasks": "mlm"},
        **{"train_batch_size": 256, "learning_rate": 0.03, "log_steps": 5, "n_workers": 0},
    }
    uniter.pretrain(keys, num_train_steps=5)
    run = uniter.pretrain(keys, num_train_steps=15)
    assert run.history[-1]["loss"] < run.history[0]["loss"] - 1
    trained = run.model.network.config
    assert (trained.norm_eps, trained.max_position_embeddings) == (1e-5, 512)
    assert "epsilon" in cli("export", "--checkpoint", run.path, "--output_dir", tmp_path / "pt")


def test_another_kind_of_model_is_refused(refused, trained, tmp_path):
    write_json(tmp_path / "config.json", {"model_type": "gpt2"})
    (tmp_path / "model.safetensors").touch()
    assert "is a gpt2 model" in refused("fill-mask", "--checkpoint", tmp_path, "a [MASK]")
