"""The cache of prepared corpora: its permissions, its size, and files that change while they are read."""

import errno
import gc
import os
import shutil
import stat
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pandas as pd
import pytest
from conftest import SMALL
from filelock import FileLock

from hw5lib.data import prepare as prepare_module
from hw5lib.data.cache import get_entry_path, load_entry
from hw5lib.data.corpus import Corpus, Split, open_corpus
from hw5lib.data.io.consistent import ConsistentFile
from hw5lib.data.phrases import phrases
from hw5lib.data.prepare import prepare
from hw5lib.data.subwords import SubwordTokenizer
from hw5lib.data.tables import write_pairs
from hw5lib.errors import UserError
from hw5lib.settings import Settings
from hw5lib.train.run import train

PAIRS = phrases(100)
SETTINGS = Settings(placeholder_ratio=0)
ENTRY_FILES = ["train.ids", "train.lengths", "valid.ids", "valid.lengths", "tokenizer.model", "summary.json"]
needs_posix = pytest.mark.skipif(os.name == "nt", reason="needs POSIX permissions")
needs_root = pytest.mark.skipif(os.name == "nt" or os.geteuid() != 0, reason="needs chown")


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("HW5_CACHE", str(tmp_path / "cache"))
    monkeypatch.delenv("HW5_CACHE_GB", raising=False)
    return tmp_path / "cache"


def list_entries(cache):
    return sorted(cache.glob("hw5lib-*/*"))


def get_mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def write_entry(entry, names=ENTRY_FILES):
    "Write 1,000 bytes into each of the files `names` of `entry`."
    entry.mkdir(parents=True, exist_ok=True)
    for name in names:
        (entry / name).write_bytes(bytes(1000))
    return entry


def request_entry(key, last_use=None):
    entry = get_entry_path(key.encode())
    load_entry(entry, lambda path: path if (path / "summary.json").exists() else None, write_entry)
    if last_use:
        os.utime(entry, (last_use, last_use))
    return entry


def write_legacy_entry(cache, digit, names=ENTRY_FILES):
    entry = write_entry(cache / (digit * 24), names)
    entry.chmod(0o755)
    entry.with_suffix(".lock").touch()
    return entry


@needs_posix
@pytest.mark.parametrize("umask", [0, 0o022, 0o077])
def test_the_cache_is_private_under_any_umask(cache, umask):
    previous_umask = os.umask(umask)
    try:
        prepare(PAIRS, SETTINGS)
    finally:
        os.umask(previous_umask)
    assert sorted(map(get_mode, [cache, *cache.rglob("*")])) == [0o600] * 6 + [0o700] * 3


@needs_posix
def test_existing_entries_become_private(cache):
    entry, legacy_entry = request_entry("a"), write_legacy_entry(cache, "1")
    entry.parent.chmod(0o755)
    request_entry("b")
    assert get_mode(entry.parent) == get_mode(legacy_entry) == 0o700
    assert [get_mode(legacy_entry / name) for name in ENTRY_FILES] == [0o600] * 6


@needs_posix
def test_other_files_in_the_cache_directory_are_untouched(cache, tmp_path, monkeypatch):
    monkeypatch.setenv("HW5_CACHE_GB", "0")
    write_entry(cache / "copy-of-an-entry")
    write_entry(cache / ("a" * 24), ["photo.jpg"])
    write_entry(cache / ("b" * 24), ["train.ids", "notes.txt"])
    write_entry(cache, ["c" * 24, "d" * 24 + ".lock", "poetry.lock"])
    (cache / ("e" * 24)).mkdir()
    (cache / ("f" * 24)).symlink_to(write_entry(tmp_path / "elsewhere"))
    cache.chmod(0o1777)
    expected = {path: get_mode(path) for path in tmp_path.rglob("*")}
    request_entry("a")
    assert {path: get_mode(path) for path in expected} == expected


@needs_root
def test_entries_of_another_account_are_neither_used_nor_changed(cache, monkeypatch):
    monkeypatch.setenv("HW5_CACHE_GB", "0")
    legacy_entry = write_legacy_entry(cache, "1")
    os.chown(legacy_entry, 12345, 12345)
    entry = request_entry("a")
    assert get_mode(legacy_entry) == 0o755 and len(os.listdir(legacy_entry)) == 6
    for path in entry, entry.parent:
        os.chown(path, 12345, 12345)
        with pytest.raises(UserError, match=f"{path.name} .*belongs to another account: set HW5_CACHE"):
            request_entry("a")
        assert len(os.listdir(entry)) == 6


@needs_posix
def test_a_link_in_place_of_the_private_directory_is_refused(cache, tmp_path):
    cache.mkdir()
    get_entry_path(b"a").parent.symlink_to(write_entry(tmp_path / "elsewhere"))
    with pytest.raises(UserError, match="is a link"):
        request_entry("a")


@needs_posix
def test_a_mount_without_permissions_works_with_a_warning(cache, monkeypatch, caplog):
    def refuse(*_):
        raise PermissionError(errno.EPERM, "Operation not permitted")

    monkeypatch.setattr(os, "geteuid", lambda: 54321)  # the mount reports another owner for every file
    request_entry("a").parent.chmod(0o777)
    monkeypatch.setattr(Path, "chmod", refuse)
    assert request_entry("b").exists() and "does not keep mode 0700" in caplog.text


def test_the_least_recently_used_entries_are_evicted(cache, monkeypatch):
    monkeypatch.setenv("HW5_CACHE_GB", "19e-6")  # 3 entries
    legacy_entry = write_legacy_entry(cache, "1")
    os.utime(legacy_entry, (1000, 1000))
    first, second = request_entry("a", 2000), request_entry("b", 3000)
    assert legacy_entry.exists()
    third = request_entry("c", 4000)
    assert os.listdir(cache) == [first.parent.name] and list_entries(cache) == sorted([first, second, third])
    request_entry("a")
    fourth = request_entry("d")
    assert list_entries(cache) == sorted([first, third, fourth])
    monkeypatch.setenv("HW5_CACHE_GB", "0")
    assert [request_entry("c")] == list_entries(cache) and len(os.listdir(third)) == 6


@pytest.mark.parametrize("value", ["10GB", "-1", "nan"])
def test_an_invalid_limit_is_named(value, monkeypatch):
    monkeypatch.setenv("HW5_CACHE_GB", value)
    with pytest.raises(UserError, match=f"HW5_CACHE_GB is '{value}', expected a number"):
        request_entry("a")


def test_what_a_killed_process_left_is_deleted(cache):
    script = (
        "import os; from hw5lib.data.cache import *; "
        "load_entry(get_entry_path(b'killed'), lambda _: None, lambda p: [(p / 'train.ids').touch(), os._exit(9)])"
    )
    assert subprocess.run([sys.executable, "-c", script]).returncode == 9 and len(list_entries(cache)) == 2
    write_legacy_entry(cache, "1", ["train.ids"])
    write_legacy_entry(cache, "2", [])
    write_legacy_entry(cache, "3", []).rmdir()
    entry = request_entry("a")
    assert list_entries(cache) == [entry] and list(cache.iterdir()) == [entry.parent]


def test_an_entry_that_is_being_built_is_kept(cache, monkeypatch):
    monkeypatch.setenv("HW5_CACHE_GB", "0")
    entries = [write_entry(get_entry_path(b"a"), ["train.ids"]), write_legacy_entry(cache, "1", ["train.ids"])]
    with FileLock(entries[0].with_suffix(".lock")), FileLock(entries[1].with_suffix(".lock")):
        request_entry("b")
        assert all((entry / "train.ids").exists() and entry.with_suffix(".lock").exists() for entry in entries)


def test_an_entry_that_is_mapped_is_kept_until_it_is_released(cache, monkeypatch):
    monkeypatch.setenv("HW5_CACHE_GB", "0")
    ids = prepare(PAIRS, SETTINGS).valid.ids
    (mapped_entry,) = list_entries(cache)
    request_entry("a")
    assert len(os.listdir(mapped_entry)) == 6 and ids[-1] == SubwordTokenizer.eos_id
    del ids
    gc.collect()
    assert [request_entry("a")] == list_entries(cache)


def test_a_full_disk_names_the_entry(cache, monkeypatch):
    def fail(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", fail)
    with pytest.raises(UserError, match="No space left on device.*HW5_CACHE") as error:
        prepare(PAIRS, SETTINGS)
    assert str(get_entry_path(b"").parent) in str(error.value) and not list_entries(cache)


def test_an_unreadable_corpus_is_not_a_failure_of_the_cache(tmp_path):
    path = tmp_path / "pairs.tsv"
    write_pairs(path, PAIRS, "en", "zh")
    part = open_corpus(path).parts["train"]
    corpus = Corpus("en", "zh", {"train": Split("en", "zh", (tmp_path / "missing").open, part.files)})
    with pytest.raises(UserError, match="^cannot read the train split of the corpus.*missing"):
        prepare(corpus, SETTINGS)


def write_data(path, pairs):
    if path.suffix == ".xlsx":
        pd.DataFrame(pairs, columns=["en", "zh"]).to_excel(path, index=False)
    elif path.suffix in (".en", ".zh"):
        for suffix, lines in zip((".en", ".zh"), zip(*pairs)):
            path.with_suffix(suffix).write_text("\n".join(lines), encoding="utf-8")
    else:
        write_pairs(path, pairs, "en", "zh")


@pytest.mark.parametrize("is_restored", [False, True], ids=["rewritten", "restored"])
@pytest.mark.parametrize("name", ["corpus/train.en", "corpus/dev.tsv", "corpus/test.jsonl.gz", "extra.csv"])
def test_a_file_that_is_rewritten_during_preparation_stores_nothing(name, is_restored, tmp_path, cache, monkeypatch):
    contents = {
        "corpus/train.en": PAIRS[:70], "corpus/dev.tsv": PAIRS[70:80], "corpus/test.jsonl.gz": PAIRS[80:90],
        "extra.csv": PAIRS[90:],
    }
    (tmp_path / "corpus").mkdir()
    for file_name, pairs in contents.items():
        write_data(tmp_path / file_name, pairs)
    path, backup = tmp_path / name, shutil.copytree(tmp_path, tmp_path.with_name(tmp_path.name + "-backup"))
    settings, write = replace(SETTINGS, extra=str(tmp_path / "extra.csv")), prepare_module._Builder.write

    def write_during_rewrite(*arguments):
        write_data(path, contents[name][:3])
        try:
            write(*arguments)
        finally:
            if is_restored:
                shutil.copytree(backup, tmp_path, dirs_exist_ok=True)  # with the old modification times

    with monkeypatch.context() as patch, pytest.raises(UserError, match=f"{path.name} changed after it was opened"):
        patch.setattr(prepare_module._Builder, "write", write_during_rewrite)
        prepare(tmp_path / "corpus", settings)
    assert not list_entries(cache)
    shutil.copytree(backup, tmp_path, dirs_exist_ok=True)
    assert prepare(tmp_path / "corpus", settings).report.kept == {"train": 70, "valid": 10, "test": 10, "extra": 10}


@pytest.mark.parametrize("name", ["pairs.tsv", "pairs.xlsx"])
def test_a_file_that_changes_between_opening_and_preparing_is_refused(name, tmp_path, cache):
    write_data(tmp_path / name, PAIRS)
    corpus = open_corpus(tmp_path / name)
    write_data(tmp_path / name, [pair[::-1] for pair in PAIRS])
    with pytest.raises(UserError, match=f"{name} changed after it was opened"):
        prepare(corpus, SETTINGS)
    assert not list_entries(cache)


@pytest.mark.parametrize("size", [0, 2**17, 2**18 + 5])
def test_a_consistent_file_detects_appended_and_truncated_content(size, tmp_path):
    file, content = ConsistentFile(tmp_path / "data"), (b"0123456" * size)[:size]
    file.path.write_bytes(content)
    with file.open() as stream:
        assert stream.read() == content and stream.seek(-(size // 2), os.SEEK_END) == size - size // 2
        assert stream.read() == content[size - size // 2 :]
    for changed in {content + b"7", content[:-1], content[: 2**17]} - {content}:
        file.path.write_bytes(changed)
        with pytest.raises(UserError, match="changed after it was opened"), file.open() as stream:
            stream.read()


def test_a_given_tokenizer_shares_only_the_entry_that_trained_it(cache):
    other_tokenizer = SubwordTokenizer.train([source for source, _ in PAIRS], 320)
    assert prepare(PAIRS, SETTINGS, other_tokenizer).tokenizer.model == other_tokenizer.model
    first = prepare(PAIRS, SETTINGS)
    assert first.tokenizer.model != other_tokenizer.model
    assert prepare(PAIRS, SETTINGS, SubwordTokenizer(first.tokenizer.model)).fingerprint == first.fingerprint
    assert prepare(PAIRS, SETTINGS, other_tokenizer).tokenizer.model == other_tokenizer.model
    assert len(list_entries(cache)) == 2


@pytest.mark.parametrize("has_extra", [False, True])
def test_a_resumed_run_builds_no_entry(has_extra, tmp_path, cache, monkeypatch):
    write_pairs(tmp_path / "extra.tsv", phrases(20, seed=1), "en", "zh")
    train(PAIRS, tmp_path / "run", epochs=1, extra=str(tmp_path / "extra.tsv") if has_extra else "", **SMALL)
    monkeypatch.delattr(prepare_module, "_Builder")
    train(PAIRS, tmp_path / "run", resume=True, epochs=2)
    assert len(list_entries(cache)) == 1


def test_both_stages_of_a_resumed_back_translation_find_their_entries(tmp_path, cache, monkeypatch):
    def prepare_stages(tokenizer):
        tokenizer = prepare(PAIRS, SETTINGS, tokenizer).tokenizer
        return prepare(PAIRS, replace(SETTINGS, extra=str(tmp_path / "extra.jsonl")), tokenizer)

    write_pairs(tmp_path / "extra.jsonl", phrases(20, seed=1), "en", "zh")
    first = prepare_stages(None)
    monkeypatch.delattr(prepare_module, "_Builder")
    assert prepare_stages(first.tokenizer).fingerprint == first.fingerprint and len(list_entries(cache)) == 2
