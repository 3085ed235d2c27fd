from itertools import product

import pytest
import torch

import uniter
from tests.generation.test_prefix_model import logits, make_model, regions
from uniter.inference.text_metrics import text_metrics
from uniter_data import InputError, pack_rows, prefix_row
from uniter_model.decoding import beam_decode, drawn_tokens, greedy_decode, sample_decode

PROMPTS = [([3, 2, 3, 1], regions(2)), ([], regions(5, 1)), ([2], None), ([1, 3], regions(1, 2))]
BATCH = pack_rows([prefix_row(source, [1], image) for source, image in PROMPTS])


@pytest.mark.parametrize("positions", [128, 8])
def test_a_beam_of_one_and_the_top_token_are_greedy(positions):
    model, draws = make_model(positions=positions), torch.rand(4, 12, dtype=torch.double)
    for end in (0, greedy_decode(model, BATCH, 0, 12)[0][2]):
        greedy = greedy_decode(model, BATCH, end, 12)
        assert beam_decode(model, BATCH, end, 12, beams=1) == greedy
        assert sample_decode(model, BATCH, end, draws, top_k=1) == greedy


@pytest.mark.parametrize("penalty", [0, 1, 3])
@torch.no_grad()
def test_a_wide_beam_finds_what_trying_every_text_finds(penalty):
    model = make_model(vocabulary=4)
    texts = [[*t, 0][:3] for length in range(4) for t in product((1, 2, 3), repeat=length)]

    def score(text, source, image):
        scores = logits(model, prefix_row(source, [1, *text], image)).log_softmax(1)
        return scores[range(len(text)), text].sum() / len(text) ** penalty

    best = [max(texts, key=lambda text: score(text, *prompt)) for prompt in PROMPTS]
    assert beam_decode(model, BATCH, 0, 3, 64, penalty) == [list(filter(None, t)) for t in best]


@pytest.mark.parametrize(
    ("top_k", "top_p", "shares"),
    [
        (None, 1, [0.1, 0.5, 0.15, 0.25]),
        (2, 1, [0, 2 / 3, 0, 1 / 3]),
        (9, 0.8, [0, 5 / 9, 1 / 6, 5 / 18]),
    ],
)
def test_tokens_are_drawn_by_their_probability(top_k, top_p, shares):
    scores = torch.tensor([0.1, 0.5, 0.15, 0.25]).log().expand(1000, 4)
    drawn = drawn_tokens(scores, torch.arange(1000.0).double() / 1000, top_k, top_p)
    assert (drawn.bincount(minlength=4) / 1000).tolist() == pytest.approx(shares, abs=2e-3)


def test_a_sample_depends_on_its_seed_and_place_but_not_on_its_batch(cli, versatile, corpus):
    images = corpus / "img_db"

    def sample(batch_size, seed):
        model = uniter.load(versatile, img_db=images, batch_size=batch_size)
        return model.generate(images=["val_0000"] * 6, max_new_tokens=6, temperature=2, seed=seed)

    assert sample(1000, 1) == sample(1, 1) != sample(1000, 2)
    assert len(set(sample(1000, 1))) == 6
    flags = ["--image=val_0000", "--max_new_tokens=6", "--temperature=2", "--seed=1"]
    assert (
        cli("generate", "--checkpoint", versatile, "--img_db", images, *flags).strip()
        == sample(1, 1)[0]
    )


@pytest.mark.parametrize(
    "keys", [{"beams": 2, "top_k": 3}, {"top_p": 1.5}, {"temperature": 0}, {"length_penalty": 1}]
)
def test_settings_that_make_no_sense_are_refused(trained, keys):
    with pytest.raises(InputError):
        uniter.load(trained).generate("a red", **keys)


def test_cider_minds_words_but_not_case_or_punctuation():
    truth = ["a dog runs on grass", "two men ride red bikes", "the girl eats some cake"]
    same = [(f"{text.title()}.", [text]) for text in truth]
    assert text_metrics(same)["cider"] == pytest.approx(1000)
    assert text_metrics(zip(truth[1:] + truth[:1], ([text] for text in truth)))["cider"] == 0
