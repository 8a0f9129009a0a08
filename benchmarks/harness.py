"""Run the sides of a benchmark in turn, each in its own process, and report."""

import json
import statistics
import subprocess
import sys
import time
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path

import torch

from hw5lib.performance.kernels import FastKernels
from hw5lib.performance.process import get_training_dtype

HERE = Path(__file__).resolve().parent
WORK = HERE / ".work"
HW5 = [sys.executable, "-m", "hw5lib.cli"]
INTERPRETERS = {"fairseq": "python3.11"}  # fairseq 0.12.2 and its pinned dependencies predate Python 3.12
ENVIRONMENTS = {
    "fairseq": [["pip==24.0"], ["torch==2.13.0", "numpy<2"], ["fairseq==0.12.2", "torch==2.13.0", "numpy<2"]],
    "ctranslate2": [["ctranslate2==4.9.6"]],
    "hw5lib-cpu": [["torch==2.13.0", "--editable", HERE.parent]],  # hw5lib on the same torch as fairseq
}
# A child starts with its parent's peak memory, so a small process stands between this one and the one measured.
PEAK = (
    "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True);"
    "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
)
STRONG = {"width": 256, "hidden": 1024, "encoder_layers": 4, "decoder_layers": 4, "vocab_size": 8000}
PRECISIONS = ["fp32", "bf16"] if get_training_dtype("auto", torch.device("cpu")) == torch.bfloat16 else ["fp32"]


def run_worker(name, *arguments):
    """Run one side in its own process. A peer that this Python lacks gets its own environment on first use."""
    python, home = sys.executable, WORK / name
    if name in ENVIRONMENTS and not find_spec(name):
        python = home / "bin" / "python"
        if not (home / "ready").exists():
            subprocess.run([INTERPRETERS.get(name, sys.executable), "-m", "venv", home], check=True)
            for packages in ENVIRONMENTS[name]:
                subprocess.run([python, "-m", "pip", "install", "-q", *packages], check=True, stdout=sys.stderr)
            (home / "ready").touch()
    words = [sys.executable, "-c", PEAK, python, HERE / f"with_{name.removesuffix('-cpu')}.py", *arguments]
    done = subprocess.run(list(map(str, words)), capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    *_, result, peak = done.stdout.splitlines()
    return json.loads(result) | {"mb": int(peak) / 1024}


def time_call(action):
    start = time.perf_counter()
    action()
    return {"seconds": time.perf_counter() - start}


def time_command(*words, **options):
    return time_call(lambda: subprocess.run(list(map(str, words)), check=True, capture_output=True, **options))


def run_interleaved(sides, repeats):
    """Run the sides in turn, `repeats` times over. Gives each side's last result, with its median time."""
    rounds = [{name: side() for name, side in sides.items()} for _ in range(repeats)]
    return {
        name: rounds[-1][name] | {"seconds": statistics.median(r[name]["seconds"] for r in rounds)} for name in sides
    }


def report(row, side, figures):
    print(f"| {row} | {side} | {figures} |", flush=True)


def save_job(dls, batches, untimed=2, **more):
    job = {"settings": asdict(dls.settings), "vocab_size": len(dls.tokenizer), "device": dls.device.type, "sources": []}
    torch.save(job | {"batches": batches, "untimed": untimed} | more, WORK / "job.pt")
    return WORK / "job.pt"


def measure_matrix_rate(dtype, device="cpu"):
    """The best FLOP/s of a large product, through the quicker of torch's libraries."""
    size = 1024 if device == "cpu" else 8192
    layer = torch.nn.Linear(size, size, device=device, dtype=dtype)
    x = torch.randn(4096, size, device=device, dtype=dtype)
    product_count = 1 if device == "cpu" else 10  # on a GPU, enough to hide the launch and the synchronisation

    def multiply():
        [layer(x) for _ in range(product_count)][-1][0, 0].item()

    with torch.inference_mode(), FastKernels(inference=True):
        return product_count * 2 * 4096 * size**2 / min(time_call(multiply)["seconds"] for _ in range(10))


def count_weights_per_token(model):
    """How many weights a source token is multiplied by, and how many a target token is."""
    matrices = {name: p.numel() for name, p in model.named_parameters() if p.dim() == 2 and "embedding" not in name}
    source_names = [name for name in matrices if name.startswith("encoder") or "cross_attention.kv_proj" in name]
    source_weight_count = sum(matrices[name] for name in source_names)
    return source_weight_count, sum(matrices.values()) - source_weight_count + model.output.weight.numel()


def count_training_work(model, batches):
    """The non-padding target tokens in `batches`, and the FLOPs of the weight matrices for training on them."""
    source_count, _, target_count = (sum(int((batch[i] != 0).sum()) for batch in batches) for i in range(3))
    source_weights, target_weights = count_weights_per_token(model)
    return target_count, 6 * (source_count * source_weights + target_count * target_weights)
