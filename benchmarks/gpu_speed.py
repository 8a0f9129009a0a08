"""The parts of the `gpu` row that time training and search beside the peers."""

import gc
import statistics
import sys
import time
from functools import partial
from importlib.util import find_spec

import torch
from fastai.callback.core import Callback, CancelValidException
from fastai.callback.fp16 import MixedPrecision
from fastai.learner import Learner
from fastai.losses import CrossEntropyLossFlat
from fastai.optimizer import Adam
from harness import count_training_work, measure_matrix_rate, run_worker, save_job
from translating import convert_weights_to_fairseq

from hw5lib.data.batches import translation_dls
from hw5lib.performance.process import configure_process, get_training_dtype
from hw5lib.score import score
from hw5lib.search import search_all
from hw5lib.settings import get_settings
from hw5lib.train.compiled import Graphed
from hw5lib.train.learner import translation_learner
from hw5lib.translate import Translator

HAS_FAIRSEQ = find_spec("fairseq") is not None  # the CPU rows' environment is installed over the network
NO_FAIRSEQ = "fairseq", "not measured: fairseq is not installed"


class StockTransformer(torch.nn.Module):
    """`nn.Transformer` of the size that `settings` give, with learned positions and a tied output layer."""

    def __init__(self, vocab_size, settings):
        super().__init__()
        self.embedding, self.positions = (torch.nn.Embedding(n, settings.width) for n in (vocab_size, 2048))
        layer_counts = settings.encoder_layers, settings.decoder_layers
        self.transformer = torch.nn.Transformer(
            settings.width, settings.heads, *layer_counts, settings.hidden, settings.dropout,
            batch_first=True, norm_first=True,
        )

    def forward(self, source, decoder_input_ids):
        inputs = [self.embedding(ids) + self.positions.weight[: ids.shape[1]] for ids in (source, decoder_input_ids)]
        causal_mask = self.transformer.generate_square_subsequent_mask(decoder_input_ids.shape[1], source.device)
        masks = {"src_key_padding_mask": source == 0, "memory_key_padding_mask": source == 0, "tgt_mask": causal_mask}
        return self.transformer(*inputs, tgt_is_causal=True, **masks) @ self.embedding.weight.T


class EpochTimer(Callback):
    """Repeat the first epoch's batches, time each pass over them, and skip validation."""

    order = 99

    def before_fit(self):
        self.durations = []

    def read_clock(self):
        next(self.model.parameters()).sum().item()  # waits for the device
        return time.perf_counter()

    def before_train(self):
        self.dl.epoch, self.start_time = 0, self.read_clock()

    def after_train(self):
        self.durations.append(self.read_clock() - self.start_time)

    def before_validate(self):
        raise CancelValidException


def time_learner(learn, epoch_count):
    timer = EpochTimer()
    with learn.no_bar(), learn.no_logging(), configure_process(learn.dls.device):  # for a stock Learner too
        learn.fit(epoch_count, 1e-4, cbs=timer)
    return timer.durations


def measure_throughput(preset, args):
    """Target tokens a second, on the same batches: the median of `args.repeats` passes after the warm-up passes."""
    dls = translation_dls(args.ted, get_settings(preset, **args.size | {"accumulate": 1}), device=args.device)
    sampler, batch_count = dls.train.batch_sampler, 2 if args.rehearse else 32
    slices = sampler.batch_slices  # in order of length, so an even sample has the corpus's mix of lengths
    sampler.batch_slices = [slices[(2 * i + 1) * len(slices) // (2 * batch_count)] for i in range(batch_count)]
    batches = [[tensor.cpu() for tensor in batch] for batch in dls.train]
    token_count, flops = count_training_work(translation_learner(dls).model, batches)
    dtype = get_training_dtype("auto", torch.device(args.device))
    peak_flops = measure_matrix_rate(dtype, args.device)
    yield "matrix product", f"{peak_flops / 1e12:.0f} TFLOP/s in {dtype}"

    def time_hw5lib(mode):
        warm_up_count = 1 + Graphed.eager_pass_count * (mode in ("replay", "graphs"))
        return time_learner(translation_learner(dls, compile=mode), warm_up_count + args.repeats)

    def time_stock(opt_func):
        loss_func = CrossEntropyLossFlat(ignore_index=0, label_smoothing=0.1)
        callbacks = [] if args.rehearse else [MixedPrecision("bf16" if dtype == torch.bfloat16 else "fp16")]
        model = StockTransformer(len(dls.tokenizer), dls.settings).to(args.device)
        return time_learner(Learner(dls, model, loss_func, opt_func, cbs=callbacks), 1 + args.repeats)

    def time_fairseq():
        precision = "fp32" if args.rehearse else "fp16"
        return run_worker("fairseq", "time_epochs", save_job(dls, batches), precision, 1 + args.repeats)["durations"]

    modes = ["off", "replay"] if args.rehearse else ["off", "replay", "graphs"]
    sides = {f"hw5lib, compile={mode}": partial(time_hw5lib, mode) for mode in modes}
    sides["stock Learner"] = partial(time_stock, Adam)
    sides["stock Learner, fused AdamW"] = partial(time_stock, partial(torch.optim.AdamW, fused=True))
    for side, measure in (sides | ({"fairseq": time_fairseq} if HAS_FAIRSEQ else {})).items():
        durations = measure()
        seconds, warm_up = statistics.median(durations[-args.repeats :]), durations[: -args.repeats]
        yield side, (
            f"{token_count / seconds:,.0f} tokens/s, {flops / seconds / peak_flops:.1%} of the matrix rate, "
            f"{1000 * seconds / len(batches):.1f} ms a batch, {sum(warm_up) - len(warm_up) * seconds:.1f} s of start-up"
        )
        gc.collect()
        torch.cuda.empty_cache()
    if not HAS_FAIRSEQ:
        yield NO_FAIRSEQ


def measure_search(args):
    """Beam 5 on the validation and test sources, with the weights of the `strong` part on both sides."""
    if not (args.results / "strong.json").exists():
        sys.exit("the search part needs the model that the strong part trains: run that part first")
    translator = Translator.load(args.results / "strong", args.device)
    model, tokenizer = translator.model, translator.tokenizer
    dls = translation_dls(args.ted, translator.settings, tokenizer=tokenizer, device=args.device)
    sources, references = zip(*dls.held_out["valid"], *dls.held_out["test"])
    source_ids, durations = tokenizer.encode(sources), []

    def describe_result(seconds, ids):
        bleu = score(tokenizer.decode(ids), references)["bleu"]
        return f"{seconds:.2f} s for {len(sources):,} sentences, BLEU {bleu:.2f}"

    for _ in range(1 + args.repeats):
        start = time.perf_counter()
        ids = [hypotheses[0].ids for hypotheses in search_all(model, source_ids)]
        durations.append(time.perf_counter() - start)
    yield "hw5lib", describe_result(statistics.median(durations[1:]), ids)
    if not HAS_FAIRSEQ:
        yield NO_FAIRSEQ
        return
    job = save_job(dls, [], sources=source_ids, weights=convert_weights_to_fairseq(model.cpu()))
    result = run_worker("fairseq", "translate", job, 256, 1024, 4096)
    yield f"fairseq, {result['row_count']} a batch", describe_result(result["seconds"], result["ids"])
