"""Score a Multi30k run on test2016 as the papers do: python benchmarks/multi30k.py RUN. Needs sacremoses."""

import sys

from sacrebleu.metrics import BLEU
from sacremoses import MosesPunctNormalizer, MosesTokenizer

from hw5lib.data.corpus import open_corpus
from hw5lib.score import score
from hw5lib.translate import Translator


def as_published(lines):
    """Lower-cased, normalised and tokenised, like the data set's own `.lc.norm.tok` files."""
    normaliser, tokenizer = MosesPunctNormalizer("de"), MosesTokenizer("de")
    return [tokenizer.tokenize(normaliser.normalize(line.lower()), return_str=True) for line in lines]


if __name__ == "__main__":
    sources, references = zip(*open_corpus("multi30k").pairs("test"))
    translations = Translator.load(sys.argv[1]).translate(sources)
    published = BLEU(tokenize="none", force=True).corpus_score(as_published(translations), [as_published(references)])
    print(f"lower-cased and tokenised: BLEU {published.score:.2f}")
    print("cased, raw: BLEU {bleu:.2f}, chrF {chrf:.2f}, {signature}".format(**score(translations, references)))
