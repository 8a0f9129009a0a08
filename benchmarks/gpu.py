"""The `gpu` row: parts that run in order, need no network, and continue where the last invocation stopped."""

import json
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import torch
from gpu_speed import measure_search, measure_throughput
from harness import HERE, HW5, WORK, report

from hw5lib.data.corpus import open_corpus
from hw5lib.data.phrases import phrases
from hw5lib.score import score
from hw5lib.settings import find_inactive_fields, get_settings

REHEARSAL_SETTINGS = {
    "width": 16, "hidden": 16, "heads": 2, "encoder_layers": 1, "decoder_layers": 1, "max_tokens": 256,
    "epochs": 3, "accumulate": 1, "lr": 0.02, "warmup": 20,
}
EXECUTE_NOTEBOOK = "import sys; from execnb.shell import CaptureShell; CaptureShell().execute(sys.argv[1])"


def run_until_deadline(args, *command, **options):
    """Run `command` and return the completed process. Raises TimeoutExpired at `args.deadline`."""
    timeout = max(0, args.deadline - time.monotonic())
    return subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=timeout, **options)


def run_gpu_check(args):
    process = run_until_deadline(args, *HW5, "gpu-check")
    if process.returncode:
        sys.exit(process.stdout + process.stderr)
    for line in process.stdout.splitlines():
        yield "hw5 gpu-check", line


def run_lessons(args):
    def execute_lesson(path):
        """Return the error output of the lesson at `path`, or None if it passes or has passed before."""
        marker_path = args.results / f"{path.stem}.passed"
        if not marker_path.exists():
            command, environment = [sys.executable, "-c", EXECUTE_NOTEBOOK, path], os.environ | {"OMP_NUM_THREADS": "1"}
            process = run_until_deadline(args, *command, cwd=path.parent, env=environment)
            if process.returncode:
                return f"{path.name}: {process.stderr[-1500:]}"
            marker_path.touch()

    paths = sorted(HERE.parent.glob("nbs/[0-9]_*/*.ipynb"), reverse=True)  # the longest first
    paths = paths[-1:] if args.rehearse else paths
    with ThreadPoolExecutor(args.threads) as pool:
        if failures := list(filter(None, pool.map(execute_lesson, paths))):
            sys.exit("\n".join(failures))
    yield "top to bottom", f"{len(paths)} of {len(paths)} pass"


def train_recipe(name, preset, overrides, args):
    """Time `hw5 train` as a whole process, summed over invocations, and score it as the homework does."""
    run_directory, seconds_path = args.results / name, args.results / f"{name}.seconds"
    user_changes = dict(item.split("=", 1) for item in args.set)
    inactive_fields = find_inactive_fields(vars(get_settings(preset)) | user_changes)
    size = {key: value for key, value in args.size.items() if key not in inactive_fields}
    changes = overrides | size | user_changes
    command = [*HW5, "train", args.ted, "--out", run_directory, "--preset", preset, "--resume"]
    command += [word for key, value in changes.items() for word in ("--set", f"{key}={value}")]
    start = time.monotonic() - (float(seconds_path.read_text()) if seconds_path.exists() else 0)
    try:
        process = run_until_deadline(args, *command, env=os.environ | {"HW5_CACHE": str(args.results / "cache")})
    finally:
        seconds_path.write_text(str(seconds := time.monotonic() - start))
    if process.returncode:
        sys.exit(process.stderr)
    hypotheses = (run_directory / "predictions.txt").read_text("utf-8").split("\n")[:-1]
    scores = score(hypotheses, (target for _, target in open_corpus(args.ted).pairs("test")), course=True)
    settings, valid_bleu = get_settings(preset, **changes), json.loads(process.stdout)["valid"]["bleu"]
    yield f"{preset}, {settings.epochs} epochs, compile={settings.compile}", (
        f"test BLEU {scores['bleu']:.2f}, chrF {scores['chrf']:.2f}; validation BLEU {valid_bleu:.2f}; {seconds:.0f} s"
    )


PARTS = {
    "check": run_gpu_check,
    "lessons": run_lessons,
    "throughput-strong": partial(measure_throughput, "strong"),
    "throughput-base": partial(measure_throughput, "boss"),
    **{preset: partial(train_recipe, preset, preset, {}) for preset in ("simple", "medium", "strong", "boss")},
    "backtranslation": partial(train_recipe, "backtranslation", "transformer-small", {"backtranslate": True}),
    "search": measure_search,
}


def write_rehearsal_corpus(directory):
    directory.mkdir(exist_ok=True)
    pairs = phrases(260)
    for split, rows in {"train": pairs[:200], "valid": pairs[200:220], "test": pairs[220:240]}.items():
        for language, lines in zip(("en", "zh"), zip(*rows)):
            (directory / f"{split}.{language}").write_text("\n".join(lines), "utf-8")
    (directory / "mono.zh").write_text("\n".join(target for _, target in pairs[240:]), "utf-8")
    return directory


def gpu(args):
    """Report each of `args.parts`, running those that `args.results` has no result for."""
    if not (args.rehearse or torch.cuda.is_available()):
        return report("gpu", "every part", "not measured: no CUDA GPU")
    row = "rehearsal" if args.rehearse else "gpu"
    args.results, args.deadline = (args.results or WORK / row).resolve(), time.monotonic() + 60 * args.minutes
    args.results.mkdir(parents=True, exist_ok=True)
    args.device, args.size = ("cpu", REHEARSAL_SETTINGS) if args.rehearse else ("cuda", {})
    if args.rehearse:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        args.ted = write_rehearsal_corpus(args.results / "corpus")
    report(row, "device", f"{'CPU' if args.rehearse else torch.cuda.get_device_name()}, torch {torch.__version__}")
    for name in args.parts:
        result_path = args.results / f"{name}.json"
        if not result_path.exists():
            try:
                if time.monotonic() >= args.deadline:
                    raise subprocess.TimeoutExpired(name, 0)
                result_path.write_text(json.dumps(list(PARTS[name](args))))
            except subprocess.TimeoutExpired:
                return report(f"{row} {name}", "unfinished", "run the same command again to continue")
        for side, figures in json.loads(result_path.read_text()):
            report(f"{row} {name}", side, figures)
