"""CPU time and peak memory from raw files to the first batch, as a synthetic corpus grows.

    python benchmarks/scale.py [PAIRS ...]

Each size runs in a new process with an empty cache. Needs Linux or macOS, and 1.5 GB of temporary disk.
"""

import json
import os
import random
import resource
import subprocess
import sys
import tempfile
import time
from itertools import accumulate
from pathlib import Path
from string import ascii_lowercase


def write_corpus(directory: Path, count: int) -> None:
    "Pairs of 4 to 24 words, drawn by Zipf's law from 50,000 made-up words and their made-up Chinese."
    rng = random.Random(0)
    characters = [chr(0x4E00 + i) for i in range(5000)]
    english = ["".join(rng.choices(ascii_lowercase, k=rng.randint(2, 8))) for _ in range(50_000)]
    weights = list(accumulate(1 / rank for rank in range(1, len(english) + 1)))
    chinese = ["".join(rng.choices(characters, cum_weights=weights[:5000], k=rng.randint(1, 2))) for _ in english]
    directory.mkdir()
    with (
        open(directory / "train.en", "w", encoding="utf-8") as en,
        open(directory / "train.zh", "w", encoding="utf-8") as zh,
    ):
        for _ in range(count):
            words = rng.choices(range(len(english)), cum_weights=weights, k=rng.randint(4, 24))
            en.write(" ".join([english[i] for i in words]) + ".\n")
            zh.write("".join([chinese[i] for i in words]) + "。\n")


def measure(directory: str) -> None:
    "Print the CPU seconds to the first batch, imports apart, and the process's peak memory after a whole epoch."
    from hw5lib.data.batches import translation_dls

    start = time.process_time()
    dls = translation_dls(directory, device="cpu")
    dls.one_batch()
    seconds = time.process_time() - start
    assert sum(len(source) for source, _, _ in dls.train) >= dls.report.kept["train"]  # with placeholder pairs
    unit = 1 if sys.platform == "darwin" else 1024
    print(json.dumps([seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e9]))


def main(sizes: list[int]) -> None:
    print(f"{'pairs':>10} {'CPU seconds':>12} {'µs a pair':>10} {'peak GB':>8}")
    for count in sizes:
        with tempfile.TemporaryDirectory() as scratch:
            write_corpus(Path(scratch, "corpus"), count)
            command = [sys.executable, __file__, "--measure", str(Path(scratch, "corpus"))]
            output = subprocess.check_output(command, env=os.environ | {"HW5_CACHE": str(Path(scratch, "cache"))})
        seconds, peak = json.loads(output)
        print(f"{count:>10,} {seconds:>12.1f} {1e6 * seconds / count:>10.1f} {peak:>8.2f}", flush=True)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--measure"]:
        measure(sys.argv[2])
    else:
        main([int(size) for size in sys.argv[1:]] or [400_000, 4_000_000])
