"""How near generated texts are to their references."""

from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np

from uniter_data.datasets.generation.nli import nli_label

Results = Iterable[tuple[str, list[str]]]


def text_metrics(results: Results) -> dict[str, float]:
    """sacrebleu's corpus BLEU at its defaults, CIDEr, and the exact matches, spaces aside."""
    from sacrebleu import BLEU

    texts, references = zip(*results)
    streams = [
        [own[n] if n < len(own) else None for own in references]
        for n in range(max(map(len, references)))
    ]
    exact = [
        text.replace(" ", "") in ("".join(r.split()) for r in own)
        for text, own in zip(texts, references)
    ]
    bleu = BLEU(force=True).corpus_score(texts, streams)  # type: ignore[arg-type]
    cider = _cider(texts, references)
    return {"bleu": bleu.score, "cider": cider, "exact_match": float(np.mean(exact))}


def _cider(texts: Sequence[str], references: Sequence[list[str]]) -> float:
    """COCO's CIDEr-D, times 100. Its own tokenizer needs Java, so words are split as for BLEU."""
    from pycocoevalcap.cider.cider import Cider
    from sacrebleu.tokenizers.tokenizer_13a import Tokenizer13a

    split = Tokenizer13a()

    def words(text: str) -> str:
        return " ".join(w for w in split(text.lower()).split() if any(map(str.isalnum, w)))

    truth = {number: list(map(words, own)) for number, own in enumerate(references)}
    if not any(map(any, truth.values())):
        return 0.0
    found = {number: [words(text)] for number, text in enumerate(texts)}
    return 100 * float(Cider().compute_score(truth, found)[0])


def nli_metrics(results: Results) -> dict[str, float]:
    found, true = np.array([(nli_label(text), nli_label(own[0])) for text, own in results]).T
    return {
        "accuracy": float((found == true).mean()),
        "valid_labels": float((found >= 0).mean()),
        "majority_class": max(Counter(true.tolist()).values()) / len(true),
    }
