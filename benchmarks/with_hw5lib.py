"""hw5lib's side of the benchmarks, and the stock Learner as a baseline. The last line printed is JSON."""

import json
import sys
import time

import torch


def train(job, precision, kind="hw5lib"):
    """Train on the job's batches, the first few of them untimed. `kind` is "hw5lib" or "stock"."""
    from fastai.callback.core import Callback, CancelFitException
    from fastai.learner import Learner
    from fastai.losses import CrossEntropyLossFlat

    from hw5lib.data.batches import translation_dls
    from hw5lib.performance.process import configure_process
    from hw5lib.settings import Settings
    from hw5lib.train.learner import translation_learner

    class Clock(Callback):
        def before_batch(self):
            if self.iter == job["untimed"]:
                self.start_time = time.perf_counter()

        def after_batch(self):
            if self.iter + 1 == len(job["batches"]):  # the job's batches are this loader's first
                self.seconds = time.perf_counter() - self.start_time
                raise CancelFitException

    dls = translation_dls(job["data"], Settings(**job["settings"]), precision=precision, device=job["device"])
    learn, clock = translation_learner(dls), Clock()
    if kind == "stock":
        learn = Learner(dls, learn.model, loss_func=CrossEntropyLossFlat(ignore_index=0, label_smoothing=0.1))
    with learn.no_bar(), learn.no_logging(), configure_process(dls.device):  # for a stock Learner too
        learn.fit(1, 1e-4, cbs=clock)
    return {"seconds": clock.seconds}


def translate(job, pruning_threshold=None):
    from hw5lib.search import CachedDecoder, search_all
    from hw5lib.storage.directory import read_model

    model, row_counts, compute_log_probs = read_model(job["run"])[0], [], CachedDecoder.compute_log_probs
    options = {"pruning_threshold": float(pruning_threshold)} if pruning_threshold else {}

    def count_rows(decoder, prefix_ids):
        row_counts.append(len(prefix_ids))
        return compute_log_probs(decoder, prefix_ids)

    search_all(model, job["sources"][:20], **options)
    CachedDecoder.compute_log_probs = count_rows  # a hook on the model would turn the search's fast paths off
    start = time.perf_counter()
    ids = [hypotheses[0].ids for hypotheses in search_all(model, job["sources"], **options)]
    return {"seconds": time.perf_counter() - start, "ids": ids, "hypothesis_count": sum(row_counts)}


if __name__ == "__main__":
    print(json.dumps({"train": train, "translate": translate}[sys.argv[1]](torch.load(sys.argv[2]), *sys.argv[3:])))
