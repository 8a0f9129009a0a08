"""The rows that measure training."""

from functools import partial
from itertools import islice

import torch
from harness import (
    PRECISIONS,
    STRONG,
    count_training_work,
    measure_matrix_rate,
    report,
    run_interleaved,
    run_worker,
    save_job,
    time_call,
)

from hw5lib.data.batches import translation_dls
from hw5lib.performance.process import get_training_dtype
from hw5lib.score import score
from hw5lib.search import translate_sentences
from hw5lib.train.learner import translation_learner

AGAINST_FAIRSEQ = [side for p in PRECISIONS for side in (("hw5lib", p), ("fairseq", p, 1e-4))]


def report_throughput(row, data, preset, count, sides, repeats, untimed=2, **changes):
    """Target tokens a second on the same batches with AdamW, and the share of the matrix rate that they use."""
    dls = translation_dls(data, preset, optimizer="adamw", accumulate=1, device="cpu", **changes)
    batches = list(islice(dls.train, count + untimed))
    job, model = save_job(dls, batches, untimed, data=str(data)), translation_learner(dls).model
    target, flops = count_training_work(model, batches[untimed:])
    workers = {side: partial(run_worker, side[0], "train", job, *side[1:]) for side in sides}
    for side, result in run_interleaved(workers, repeats).items():
        share = flops / result["seconds"] / measure_matrix_rate(get_training_dtype(side[1], torch.device("cpu")))
        figures = f"{target / result['seconds']:,.0f} tokens/s, {share:.0%} of the matrix rate, {result['mb']:,.0f} MB"
        report(row, " ".join(map(str, side)), figures)


def tiny(args):
    report_throughput("tiny", "tatoeba", "transformer-tiny", 30, AGAINST_FAIRSEQ, args.repeats)


def strong(args):
    size = STRONG | {"max_tokens": 4096}
    report_throughput("strong", args.ted, "transformer-tiny", 5, AGAINST_FAIRSEQ, args.repeats, **size)


def memory(args):
    """torch's CUDA build takes memory even on a CPU, so hw5lib also runs on fairseq's build."""
    sides = [*AGAINST_FAIRSEQ, *(("hw5lib-cpu", precision) for precision in PRECISIONS)]
    report_throughput("memory", args.ted, "transformer-tiny", 3, sides, 1, max_tokens=8192, **STRONG)


def gru(args):
    sides = [*(("hw5lib", precision) for precision in PRECISIONS), ("hw5lib", "fp32", "stock")]
    report_throughput("gru", "tatoeba", "simple", 4, sides, args.repeats, max_tokens=4096)


def race(args):
    """fairseq's best validation BLEU after 18 epochs, then the shortest hw5lib run that matches it."""
    dls = translation_dls("tatoeba", device="cpu")
    (valid, valid_references), (test, test_references) = (zip(*dls.held_out[split]) for split in ("valid", "test"))
    batches = [batch for _ in range(18) for batch in dls.train]
    job, results = save_job(dls, batches, untimed=0, sources=dls.tokenizer.encode(valid + test)), []
    figures = "validation BLEU {:.2f}, test BLEU {:.2f}, {:.0f} s"

    def compute_bleus(lines):
        return score(lines[: len(valid)], valid_references)["bleu"], score(lines[len(valid) :], test_references)["bleu"]

    for rate in args.rates:
        result = run_worker("fairseq", "train", job, PRECISIONS[-1], rate)
        results.append((*compute_bleus(dls.tokenizer.decode(result["ids"])), result["seconds"]))
        report("race", f"fairseq {PRECISIONS[-1]}, rate {rate}", figures.format(*results[-1]))
    for epochs in args.epochs:
        learn = translation_learner(dls, dropout=0)  # a run this short has no time to overfit
        with learn.no_bar(), learn.no_logging():
            seconds = time_call(lambda learn=learn, epochs=epochs: learn.fit_preset(epochs))["seconds"]
        # learn.evaluate would split long sources into sentences, which fairseq's side does not.
        options = {"length_penalty": dls.settings.length_penalty}
        bleus = compute_bleus(translate_sentences(learn.model, dls.tokenizer, valid + test, **options))
        report("race", f"hw5lib, {epochs} epochs", figures.format(*bleus, seconds))
        if bleus[0] >= max(results)[0]:
            break
