"""The rows that measure translating."""

import json
import shutil
import subprocess
import sys
import time
from itertools import islice

import torch
from harness import (
    HW5,
    PEAK,
    STRONG,
    WORK,
    count_weights_per_token,
    measure_matrix_rate,
    report,
    run_interleaved,
    run_worker,
    save_job,
    time_call,
    time_command,
)

from hw5lib.data.batches import translation_dls
from hw5lib.data.corpus import open_corpus
from hw5lib.models.self_attention import build_positional_encoding
from hw5lib.score import score
from hw5lib.storage.ctranslate2 import export_ctranslate2
from hw5lib.train.learner import translation_learner
from hw5lib.train.run import train
from hw5lib.translate import Translator


def get_trained_run(name, preset="transformer-tiny", **changes):
    if not (WORK / name / "model.safetensors").exists():
        train("tatoeba", WORK / name, preset, resume=True, epochs=3, **changes)
    return WORK / name


def convert_weights_to_fairseq(model):
    """hw5lib's Transformer under fairseq's names, with the position table as learned positions."""
    names = {
        "self_attention": "self_attn",
        "cross_attention": "encoder_attn",
        "self_attention_norm": "self_attn_layer_norm",
        "cross_attention_norm": "encoder_attn_layer_norm",
        "feed_forward_norm": "final_layer_norm",
        "linear1": "fc1",
        "linear2": "fc2",
        "encoder": "encoder.layers",
        "decoder": "decoder.layers",
        "encoder_norm": "encoder.layer_norm",
        "decoder_norm": "decoder.layer_norm",
        "output": "decoder.output_projection",
        "embedding": "encoder.embed_tokens",
    }
    weights = {}
    for name, tensor in model.state_dict().items():
        name = ".".join(names.get(part, part) for part in name.split(".") if part != "feed_forward")
        if "kv_proj" in name:
            weights[name.replace("kv_proj", "k_proj")], weights[name.replace("kv_proj", "v_proj")] = tensor.chunk(2)
        else:
            weights[name] = tensor
    positions = torch.arange(-1, 1024)  # fairseq's first position follows its padding id
    encodings = build_positional_encoding(positions, model.d_model)
    weights["encoder.embed_positions.weight"] = weights["decoder.embed_positions.weight"] = encodings
    return weights | {"decoder.embed_tokens.weight": weights["encoder.embed_tokens.weight"]}


def search(args):
    """Beam 5 on the validation and test sources, with the same weights, each peer at its best batch."""
    run, exported = args.run or get_trained_run("strong", lr=4e-3, **STRONG), WORK / "exported"
    translator = Translator.load(run, "cpu")
    model, tokenizer = translator.model, translator.tokenizer
    dls = translation_dls(args.data, translator.settings, tokenizer=tokenizer, device="cpu")
    sources, references = zip(*dls.held_out["valid"], *dls.held_out["test"])
    ids, valid = tokenizer.encode(sources), len(dls.held_out["valid"])
    job = save_job(dls, [], run=str(run), sources=ids, weights=convert_weights_to_fairseq(model))
    shutil.rmtree(exported, ignore_errors=True)
    export_ctranslate2(run, exported)
    (WORK / "pieces.json").write_text(json.dumps([tokenizer.pieces(row) for row in ids]))
    sides = {
        "hw5lib": lambda: run_worker("hw5lib", "translate", job),
        "hw5lib, no pruning": lambda: run_worker("hw5lib", "translate", job, "inf"),
    }
    for peer, inputs in ("fairseq", ["translate", job]), ("ctranslate2", [exported, WORK / "pieces.json"]):
        rows = min((32, 64, 128), key=lambda rows, p=peer, i=inputs: run_worker(p, *i, rows)["seconds"])
        sides[f"{peer}, {rows} a batch"] = lambda p=peer, i=inputs, rows=rows: run_worker(p, *i, rows)
    piece_ids = {piece: number for number, piece in enumerate(tokenizer.pieces(range(len(tokenizer))))}
    source_weight_count, target_weight_count = count_weights_per_token(model)
    for side, result in run_interleaved(sides, args.repeats).items():
        output_ids = result.get("ids") or [[piece_ids[piece] for piece in row] for row in result["pieces"]]
        lines, seconds = tokenizer.decode(output_ids), result["seconds"]
        bleus = [score(lines[part], references[part])["bleu"] for part in (slice(valid), slice(valid, None))]
        figures = "{:.2f} s, validation BLEU {:.2f}, test BLEU {:.2f}".format(seconds, *bleus)
        if "hypothesis_count" in result:
            source_token_count = sum(map(len, ids)) + len(ids)
            flops = 2 * (source_weight_count * source_token_count + target_weight_count * result["hypothesis_count"])
            figures += f", {flops / seconds / measure_matrix_rate(torch.float32):.0%} of the matrix rate"
        report("search", side, figures)


def start(args):
    run = get_trained_run("tiny")
    sides = {
        "hw5 translate": lambda: time_command(*HW5, "translate", run, input=b"Where did you buy that book?\n"),
        "import torch": lambda: time_command(sys.executable, "-c", "import torch"),
    }
    for side, result in run_interleaved(sides, 3 * args.repeats).items():
        report("start", side, f"{result['seconds']:.2f} s")


def build_numbered_lines(count):
    """Different short lines, more than any corpus here has."""
    short = [source for source, _ in open_corpus("tatoeba").pairs()][:3000]
    return [f"{i // 3000}, {short[i % 3000]}" for i in range(count)]


def width(args):
    """Few and many, short and long, both architectures, from Python and from the command line."""
    short, long = ([source for source, _ in open_corpus(data).pairs()] for data in ("tatoeba", args.ted))
    inputs = {"1 line": short[5000:5001], "5,000 short lines": short[::5][:5000], "500 long lines": long[:500]}
    inputs["100,000 short lines"] = build_numbered_lines(100_000)
    for run in get_trained_run("tiny"), get_trained_run("gru", "gru-tiny"):
        translator = Translator.load(run)
        for name, lines in inputs.items():
            python = time_call(lambda t=translator, lines=lines: t.translate(lines))["seconds"]
            shell = time_command(*HW5, "translate", run, input="\n".join(lines).encode())["seconds"]
            report("width", f"{run.name}, {name}", f"Python {python:.3f} s, command line {shell:.2f} s")
        learn = translation_learner(translation_dls("tatoeba", translator.settings))
        learn.model.load_state_dict(translator.model.state_dict())
        with learn.no_bar(), learn.no_logging():
            validation = time_call(learn.validate)["seconds"]
            epoch = time_call(lambda learn=learn: learn.fit(1))["seconds"]
        report("width", f"{run.name}, validation", f"{validation:.2f} s of an epoch's {epoch:.1f} s")
    references = [target for _, target in islice(open_corpus(args.ted).pairs(), 4000)]
    (WORK / "references.txt").write_text("\n".join(references), encoding="utf-8")
    shell = time_command(*HW5, "score", WORK / "references.txt", WORK / "references.txt")["seconds"]
    python = time_call(lambda: score(references, references))["seconds"]
    report("width", "scoring 4,000 lines", f"Python {python:.2f} s, command line {shell:.2f} s")


def stream(args):
    """Peak memory of `hw5 translate` on 30,000 and on 300,000 different lines."""
    for count in 30_000, 300_000:
        (WORK / "lines.txt").write_text("\n".join(build_numbered_lines(count)), "utf-8")
        words = [*HW5, "translate", get_trained_run("tiny"), WORK / "lines.txt", "-o", WORK / "out.txt", "--beam", "1"]
        start_time = time.perf_counter()
        peak = int(subprocess.check_output([sys.executable, "-c", PEAK, *words]))
        assert (WORK / "out.txt").read_bytes().count(b"\n") == count
        report("stream", f"{count:,} lines", f"{peak / 1024:,.0f} MB, {time.perf_counter() - start_time:.0f} s")
