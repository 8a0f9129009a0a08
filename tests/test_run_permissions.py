"""A run directory is no more readable than its inputs."""

import os
import stat
import tempfile
from pathlib import Path

import pytest
from conftest import SMALL

from hw5lib.data.phrases import phrases
from hw5lib.data.tables import write_pairs
from hw5lib.storage.permissions import compute_mode_mask
from hw5lib.train import run as runs
from hw5lib.train.run import train
from hw5lib.translate import Translator

QUICK = SMALL | {"epochs": 1, "beam": 1}


@pytest.fixture
def public_directory():
    "A directory that every account can enter, unlike pytest's, under a umask that hides nothing."
    previous_umask = os.umask(0)
    with tempfile.TemporaryDirectory(dir="/tmp") as name:
        Path(name).chmod(0o755)
        yield Path(name)
    os.umask(previous_umask)


def write_corpus(path, mode, seed=0):
    write_pairs(path, phrases(60, seed=seed), "en", "zh")
    path.chmod(mode)
    return path


def read_modes(directory):
    paths = [directory, *(path for path in directory.rglob("*") if path.name != ".lock")]
    return {stat.S_IMODE(path.stat().st_mode) for path in paths}


@pytest.mark.parametrize("file_mode, directory_mode, is_same_group, expected", [
    (0o644, 0o755, True, 0o755), (0o664, 0o755, True, 0o775), (0o640, 0o755, True, 0o750), (0o600, 0o755, True, 0o700),
    (0o644, 0o700, True, 0o700), (0o644, 0o750, True, 0o750), (0o640, 0o755, False, 0o700), (0o604, 0o755, True, 0o705),
], ids=oct)
def test_the_mask_follows_who_can_really_read(file_mode, directory_mode, is_same_group, expected, public_directory):
    (public_directory / "data").mkdir(directory_mode)
    (path := public_directory / "data" / "pairs.tsv").touch(file_mode)
    (link := public_directory / "link.tsv").symlink_to(path)
    assert compute_mode_mask([link], path.stat().st_gid + (not is_same_group)) == expected


def test_a_run_follows_its_corpus_and_a_saved_model_does_not(public_directory):
    corpus, run = write_corpus(public_directory / "pairs.tsv", 0o644), public_directory / "run"
    train(corpus, run, **QUICK)
    assert read_modes(run) == {0o755, 0o644}
    corpus.chmod(0o600)
    train(corpus, run, resume=True, epochs=2)
    assert read_modes(run) == {0o700, 0o600}
    train(write_corpus(public_directory / "new.tsv", 0o644), public_directory / "tuned", init=run, epochs=1)
    assert read_modes(public_directory / "tuned") == {0o700, 0o600}
    Translator.load(public_directory / "tuned").save(saved := public_directory / "saved")
    assert read_modes(saved) == {0o777, 0o666} and str(run) not in (saved / "settings.json").read_text()


def test_a_run_is_private_before_anything_is_written(public_directory, monkeypatch):
    def interrupt(directory, *_, **__):
        assert stat.S_IMODE(directory.stat().st_mode) == expected
        raise KeyboardInterrupt

    monkeypatch.setattr(runs, "write_settings", interrupt)
    public, private = (write_corpus(public_directory / f"{mode}.tsv", mode) for mode in (0o644, 0o600))
    (parallel := public_directory / "parallel").mkdir(0o755)
    write_corpus(parallel / "train.tsv", 0o644)
    (parallel / "mono.zh").touch(0o600)
    for index, (data, changes, expected) in enumerate([  # noqa: B007 (`interrupt` reads it)
        (private, {}, 0o700), (phrases(60), {}, 0o700), (parallel, {}, 0o700), (public, {"extra": private}, 0o700),
        (public, {}, 0o755), ("phrases", {}, 0o777),
    ]):
        with pytest.raises(KeyboardInterrupt):
            train(data, public_directory / f"run-{index}", **changes)
