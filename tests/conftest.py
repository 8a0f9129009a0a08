import os
import signal
import subprocess
import sys

import pytest

from hw5lib.data.phrases import phrases
from hw5lib.data.tables import write_pairs

SMALL = {"width": 32, "hidden": 32, "encoder_layers": 1, "decoder_layers": 1, "max_tokens": 512, "held_out": 12}
SET_SMALL = ["--set", *(f"{name}={value}" for name, value in SMALL.items())]
HW5 = [sys.executable, "-m", "hw5lib.cli"]


def hw5(*arguments, stdin="", status=0, launcher=HW5, **options):
    done = subprocess.run(
        [*launcher, *map(str, arguments)], input=stdin, capture_output=True, encoding="utf-8", timeout=600, **options
    )
    assert done.returncode == status, done.stderr
    return done


def restore_sigint_handler():
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # a shell's background job starts with it ignored


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["HW5_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    path = tmp_path_factory.mktemp("corpus") / "pairs.tsv"
    write_pairs(path, phrases(300), "en", "zh")
    return path
