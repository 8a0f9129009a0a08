"""The rows that measure the way from raw text to batches."""

import os
import sys
import tempfile
from pathlib import Path

import sentencepiece
from harness import report, run_worker, time_call, time_command

from hw5lib.data.batches import translation_dls
from hw5lib.data.cleaning import clean
from hw5lib.data.corpus import open_corpus
from hw5lib.data.subwords import SubwordTokenizer
from hw5lib.score import score
from hw5lib.train.learner import translation_learner
from hw5lib.translate import Translator


def prepare_as_homework(data, directory):
    """The homework's steps: clean, a unigram model on everything, encode, fairseq-preprocess."""
    pairs = [(clean(en, "en", "course"), clean(zh, "zh", "course")) for en, zh in open_corpus(data).pairs()]
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=(side for pair in pairs for side in pair),
        model_prefix=directory / "spm",
        vocab_size=8000,
        character_coverage=1,
        input_sentence_size=1_000_000,
        normalization_rule_name="nmt_nfkc_cf",
        minloglevel=2,
    )
    model = sentencepiece.SentencePieceProcessor(model_file=str(directory / "spm.model"))
    for language, sentences in zip(("en", "zh"), zip(*pairs)):
        lines = map(" ".join, model.encode(list(sentences), out_type=str))
        (directory / f"train.{language}").write_text("\n".join(lines) + "\n", encoding="utf-8")
    flags = "-s", "en", "-t", "zh", "--joined-dictionary", "--workers", os.environ["OMP_NUM_THREADS"]
    run_worker("fairseq", "preprocess", "--trainpref", directory / "train", "--destdir", directory / "binary", *flags)


def prepare(args):
    program = "import sys, hw5lib.data.batches as b; b.translation_dls(sys.argv[1], vocab_size=8000).one_batch()"
    with tempfile.TemporaryDirectory() as directory:
        for side in "hw5lib", "hw5lib, second time":
            environment = os.environ | {"HW5_CACHE": directory}
            seconds = time_command(sys.executable, "-c", program, args.ted, env=environment)["seconds"]
            report("prepare", side, f"{seconds:.1f} s")
        seconds = time_call(lambda: prepare_as_homework(args.ted, Path(directory)))["seconds"]
        report("prepare", "the course", f"{seconds:.1f} s")


def subwords(args):
    """What quick preparation does to BLEU: the same training on our text and pieces, and on the course's."""
    pairs = ((clean(en, "en", "course"), clean(zh, "zh", "course")) for en, zh in open_corpus(args.ted).pairs())
    everything = SubwordTokenizer.train((side for pair in pairs for side in pair), 8000, "unigram")
    sources, references = zip(*open_corpus(args.ted).pairs("valid"), *open_corpus(args.ted).pairs("test"))
    for side, options in ("hw5lib", {}), ("the course", {"cleaning": "course", "tokenizer": everything}):
        learn = translation_learner(translation_dls(args.ted, vocab_size=8000, **options))
        with learn.no_bar(), learn.no_logging():
            learn.fit_preset(2)
        scores = score(Translator.from_learner(learn).translate(sources), references, course=True)
        report("subwords", side, "BLEU {bleu:.2f}, chrF {chrf:.2f}".format(**scores))
