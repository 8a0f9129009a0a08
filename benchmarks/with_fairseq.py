"""fairseq's side of the benchmarks. Runs in fairseq's own environment; the last line printed is JSON."""

import dataclasses
import importlib.machinery
import json
import sys
import time

import torch


def import_fairseq() -> None:
    """fairseq uses config objects as dataclass defaults, which Python 3.11 allows only if they can be hashed."""
    plain = dataclasses.dataclass

    def hashable(cls=None, **options):
        if cls is None:
            return lambda cls: hashable(cls, **options)
        made = plain(cls, **options)
        made.__hash__ = made.__hash__ or object.__hash__
        return made

    finder = importlib.machinery.FileFinder
    finder.find_module = lambda self, name: self.find_spec(name).loader  # hydra 1.0 calls it; Python 3.12 removed it
    dataclasses.dataclass = hashable
    import fairseq  # noqa: F401

    dataclasses.dataclass = plain


def build(job, *flags):
    """fairseq's Transformer of the job's size, on a dictionary with hw5lib's ids."""
    from fairseq import options
    from fairseq.data import Dictionary
    from fairseq.dataclass.utils import convert_namespace_to_omegaconf
    from fairseq.tasks.translation import TranslationTask

    size = job["settings"]
    words = [".", "--arch=transformer", "--share-all-embeddings", f"--dropout={size['dropout']}"]
    for side in "encoder", "decoder":
        words += [f"--{side}-normalize-before", f"--{side}-layers={size[side + '_layers']}"]
        words += [f"--{side}-embed-dim={size['width']}", f"--{side}-ffn-embed-dim={size['hidden']}"]
        words += [f"--{side}-attention-heads={size['heads']}"]
    words += ["--optimizer=adam", "--adam-betas=(0.9,0.98)", "--weight-decay=1e-4", "--clip-norm=1"]
    words += ["--criterion=label_smoothed_cross_entropy", "--label-smoothing=0.1", "--max-tokens=99999"]
    words += ["--lr-scheduler=inverse_sqrt", "--warmup-updates=500"]
    config = convert_namespace_to_omegaconf(
        options.parse_args_and_arch(options.get_training_parser(), [*words, *flags])
    )
    dictionary = Dictionary()
    for number in range(4, job["vocab_size"]):
        dictionary.add_symbol(str(number))
    dictionary.pad_index, dictionary.unk_index, dictionary.bos_index, dictionary.eos_index = range(4)
    task = TranslationTask(config.task, dictionary, dictionary)
    return config, task, task.build_model(config.model)


def search(task, model, sources, beam, rows, penalty=1.0):
    from fairseq.sequence_generator import SequenceGenerator

    options = {"beam_size": beam, "max_len_a": 2, "max_len_b": 10, "len_penalty": penalty}
    generator = SequenceGenerator([model], task.target_dictionary, **options)
    order, translations = sorted(range(len(sources)), key=lambda i: len(sources[i])), {}
    for start in range(0, len(order), rows):
        batch = order[start : start + rows]
        tokens = torch.nn.utils.rnn.pad_sequence([torch.tensor([*sources[i], 3]) for i in batch], batch_first=True)
        tokens = tokens.to(next(model.parameters()).device)
        sample = {"net_input": {"src_tokens": tokens, "src_lengths": (tokens != 0).sum(1)}}
        hypotheses = generator(sample, bos_token=2)
        translations.update(zip(batch, (best[0]["tokens"][:-1].tolist() for best in hypotheses)))
    return [translations[i] for i in range(len(sources))]


def build_trainer(job, precision, lr):
    from fairseq.trainer import Trainer

    flags = ["--cpu"] * (job["device"] == "cpu") + ["--fp16"] * (precision == "fp16")
    config, task, model = build(job, f"--lr={lr}", *flags)
    config.common.bf16 = precision == "bf16"  # its --bf16 flag demands a TPU, but the trainer works on a CPU
    return task, model, Trainer(config, task, model, task.build_criterion(config.criterion))


def build_sample(source, decoder_input_ids, target):
    inputs = {"src_tokens": source, "src_lengths": (source != 0).sum(1), "prev_output_tokens": decoder_input_ids}
    return {"net_input": inputs, "target": target, "ntokens": int((target != 0).sum())}


def time_epochs(job, precision, epoch_count):
    """The seconds of each of `epoch_count` passes over the job's batches."""
    trainer, durations = build_trainer(job, precision, 1e-4)[2], []
    samples = [build_sample(*batch) for batch in job["batches"]]
    for _ in range(int(epoch_count)):
        start = time.perf_counter()
        for sample in samples:
            trainer.train_step([sample])
        next(trainer.model.parameters()).sum().item()  # waits for the device
        durations.append(time.perf_counter() - start)
    return {"durations": durations}


def train(job, precision, lr):
    """Train on the job's batches, the first few of them untimed, then translate its sources."""
    task, model, trainer = build_trainer(job, precision, lr)
    for number, batch in enumerate(job["batches"]):
        if number == job["untimed"]:
            start = time.perf_counter()
        trainer.train_step([build_sample(*batch)])
    result = {"seconds": time.perf_counter() - start}
    return result | {"ids": search(task, model.float(), job["sources"], 5, 64, job["settings"]["length_penalty"])}


def translate(job, *row_counts):
    """Beam 5 with hw5lib's weights, in float16 on a GPU. Returns the fastest of the batch sizes `row_counts`."""
    _, task, model = build(job, "--encoder-learned-pos", "--decoder-learned-pos", "--cpu")
    missing, unexpected = torch.nn.Module.load_state_dict(model, job["weights"], strict=False)
    assert not unexpected and all(name.endswith("version") for name in missing), (missing, unexpected)
    model, results = model.half().cuda() if job["device"] == "cuda" else model, []
    search(task, model, job["sources"][:20], 5, 20)
    for row_count in map(int, row_counts):
        start = time.perf_counter()
        ids = search(task, model, job["sources"], 5, row_count)
        results.append({"seconds": time.perf_counter() - start, "ids": ids, "row_count": row_count})
    return min(results, key=lambda result: result["seconds"])


if __name__ == "__main__":
    import_fairseq()
    action = sys.argv.pop(1)
    if action == "preprocess":
        from fairseq_cli.preprocess import cli_main

        cli_main()
        print("{}")
    else:
        torch.backends.cuda.enable_cudnn_sdp(False)  # it would build a plan for each new shape
        actions = {"train": train, "time_epochs": time_epochs, "translate": translate}
        print(json.dumps(actions[action](torch.load(sys.argv[1]), *sys.argv[2:])))
