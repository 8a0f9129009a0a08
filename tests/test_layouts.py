"""Which files of a directory or archive are read, left out or refused."""

import json
import logging
import os
import shutil
from collections import Counter

import pytest

from hw5lib.data import corpus as corpus_module
from hw5lib.data.corpus import open_corpus
from hw5lib.data.io import listing
from hw5lib.data.phrases import phrases
from hw5lib.errors import UserError
from hw5lib.settings import Settings

PAIRS = phrases(60)
TRAIN, VALID, TEST = PAIRS[:40], PAIRS[40:50], PAIRS[50:]


def write_text(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding="utf-8")


def write_corpus(directory, contents):
    "Write each name in `contents`: as text, as a table of pairs, or as two files if it has {} for the language."
    for name, content in contents.items():
        if isinstance(content, str):
            write_text(directory / name, content)
        elif "{}" in name:
            for language, lines in zip(("en", "zh"), zip(*content)):
                write_text(directory / name.format(language), "\n".join(lines))
        elif name.endswith(".json"):
            write_text(directory / name, json.dumps([{"en": source, "zh": target} for source, target in content]))
        else:
            write_text(directory / name, "\n".join(map("\t".join, content)))
    return directory


def read_splits(data, **settings):
    corpus = open_corpus(data, Settings(**settings))
    return {split: list(corpus.pairs(split)) for split in corpus.splits}


@pytest.fixture(params=["directory", "zip"])
def build_corpus(request, tmp_path):
    def build(contents):
        directory = write_corpus(tmp_path / "corpus", contents)
        return directory if request.param == "directory" else shutil.make_archive(directory, "zip", tmp_path, "corpus")

    return build


@pytest.mark.parametrize(
    "names",
    [
        "train/news.{} dev/news.{} test/news.{}",
        "Training/{}.txt dev_set/{}.txt test2016/{}.txt",
        "train/data.tsv validation/data.tsv testing/data.tsv",
        "train.{} eval.{} test.{}",
        "train.{} dev.{} eval.{}",
        "news.{} development.{} tst2013.{}",
        "train.{} newsdev2019.{} newstest2019.{}",
        "{}.train {}.dev {}.test.txt",
        "train.{} eval.tsv test_set.tsv",
        "train.json eval.json test.json",
    ],
)
def test_splits_are_found_by_name(names, build_corpus):
    data = build_corpus(dict(zip(names.split(), [TRAIN, VALID, TEST])))
    assert read_splits(data) == {"train": TRAIN, "valid": VALID, "test": TEST}


def test_an_archive_that_is_named_for_a_split_is_read(tmp_path):
    directory = write_corpus(tmp_path / "corpus", {"train.{}": TRAIN})
    shutil.make_archive(directory / "dev", "gztar", write_corpus(tmp_path / "other", {"news.{}": VALID}))
    assert read_splits(directory) == {"train": TRAIN, "valid": VALID}
    assert read_splits(directory, cleaning_version=1) == {"train": TRAIN}


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("news.{}", "news.en.* and .*news.zh.*: these pairs are not named for a split"),
        ("sustainable_development.{}", "development.zh.*: these pairs are not named for a split"),
        ("more.tsv", "more.tsv.*: these pairs are not named for a split"),
        ("train2.{}", "train2.zh.*: these pairs would be a second train split"),
        ("test_2017.{}", "test_2017.zh.*: these pairs would be a second test split"),
        ("eval.{}", "eval.zh.*: these pairs would be a second eval split"),
        ("more.json", "more.json.*: these pairs are not named for a split"),
    ],
)
def test_pairs_that_would_be_left_out_are_refused(name, cause, build_corpus):
    data = build_corpus({"train.{}": TRAIN, "dev.{}": VALID, "test.{}": TEST, name: PAIRS})
    with pytest.raises(UserError, match=f"{cause}.*; join the pairs .* out of the directory"):
        open_corpus(data)
    assert read_splits(data, cleaning_version=1) == {"train": TRAIN, "valid": VALID, "test": TEST}


@pytest.mark.parametrize("name", ["news/train.{}", "other/dev/a.{}", "a/b/c/pairs.tsv"])
def test_pairs_in_another_subdirectory_are_refused(name, tmp_path):
    with pytest.raises(UserError, match="are in a subdirectory that is not named for a split"):
        open_corpus(write_corpus(tmp_path, {"train.{}": TRAIN, name: VALID}))


def test_one_side_of_a_validation_split_is_refused(build_corpus):
    with pytest.raises(UserError, match="eval.en.* has no file of translations"):
        open_corpus(build_corpus({"train.{}": TRAIN, "eval.en": "Hello."}))


def test_a_split_named_by_role_beside_languages_is_refused(build_corpus):
    with pytest.raises(UserError, match="test.src.* is named by role"):
        open_corpus(build_corpus({"train.{}": TRAIN, "test.src": "Hello.", "test.tgt": "你好。"}))


@pytest.mark.parametrize("name", ["train.{}", "news.{}", "train.tsv", "pairs.tsv"])
def test_other_files_do_not_block(name, build_corpus):
    other_files = {
        "README.{}.txt": VALID, "vocab.{}": VALID, "talks.de": "Hund", "notes_en.txt": "Dog",
        ".hidden/news.{}": VALID, "__MACOSX/news.{}": VALID, "~$pairs.xlsx": "?", "train.log": "?",
        "losses.csv": "epoch,loss\n1,2.5\n2,1e-1", "eval.csv": "epoch,bleu\n1,2.5", "test_results.tsv": VALID,
        "dataset_info.json": '{"description": "Talks", "license": "CC BY"}', "pairs.json": '{"size": 40}',
        "authors.json": json.dumps([{"name": "Ann Lee", "city": "Taipei"}] * 3),
        "run/settings.json": "{}", "run/tokenizer.model": "?", "run/backtranslated.jsonl": '{"en": "Dog", "zh": "狗"}',
    }
    assert read_splits(build_corpus({name: TRAIN, **other_files})) == {"train": TRAIN}


def test_other_forms_of_the_pairs_do_not_block(build_corpus):
    contents = {"train.{}": TRAIN, "train.tsv": VALID, "tok/train.lc.tok.{}": VALID, "train.clean.{}": VALID}
    assert read_splits(build_corpus(contents | {"sheet.tsv": TRAIN, "copy.{}": TRAIN})) == {"train": TRAIN}


def test_sides_in_other_languages_do_not_block(build_corpus):
    data = build_corpus({"train.{}": TRAIN, "train.de": "Hund", "news.en": "Dog", "news.de": "Hund"})
    assert read_splits(data, src="en", tgt="zh") == {"train": TRAIN}


def test_a_run_directory_and_the_extra_pairs_do_not_block(tmp_path):
    run_files = {"run/settings.json": "{}", "run/tokenizer.model": "?", "run/news.{}": TEST}
    write_corpus(tmp_path, {"train.{}": TRAIN, "synthetic.tsv": VALID, **run_files})
    assert read_splits(tmp_path, extra=str(tmp_path / "synthetic.tsv")) == {"train": TRAIN}


def test_an_archive_beside_its_unpacked_directory_is_read_once(tmp_path):
    shutil.make_archive(write_corpus(tmp_path / "corpus", {"news.{}": TRAIN}), "zip", tmp_path, "corpus")
    assert read_splits(tmp_path) == {"train": TRAIN}


@pytest.mark.parametrize("name", ["dict.tsv", "chat_logs.{}", "source.{}"])
def test_the_only_pairs_are_read_whatever_their_name(name, build_corpus):
    assert read_splits(build_corpus({name: TRAIN, "dev.{}": VALID})) == {"train": TRAIN, "valid": VALID}


@pytest.mark.parametrize("name", ["dev/dev.{}", "eval.{}", "tst2013.{}", "test_set.tsv", "test.json", "{}.test"])
def test_format_1_reads_the_same_splits_as_it_did(name, tmp_path):
    assert read_splits(write_corpus(tmp_path, {"train.{}": TRAIN, name: VALID}), cleaning_version=1) == {"train": TRAIN}


@pytest.mark.skipif(os.name == "nt" or os.geteuid() == 0, reason="needs permissions that apply")
def test_an_unreadable_subdirectory_blocks_only_if_it_is_a_split(tmp_path):
    (write_corpus(tmp_path, {"train.{}": TRAIN}) / "lost+found").mkdir(0)
    assert read_splits(tmp_path) == {"train": TRAIN}
    (tmp_path / "dev").mkdir(0)
    with pytest.raises(UserError, match="cannot read .*dev"):
        open_corpus(tmp_path)


def test_one_log_line_names_what_is_read_and_left_out(tmp_path, caplog):
    contents = {"train.{}": TRAIN, "dev/a.{}": VALID, "test.en": "Hi.", "mono.zh": "好", "news.en": "Hi.", "README": ""}
    with caplog.at_level(logging.INFO, "hw5lib"):
        open_corpus(write_corpus(tmp_path, contents))
    assert [(record.levelname, record.message) for record in caplog.records] == [(
        "INFO",
        f"{tmp_path}: train from train.en and train.zh; valid from dev/a.en and dev/a.zh; unlabelled from test.en; "
        "mono from mono.zh; left out README, news.en",
    )]


def test_each_table_and_archive_is_opened_once(tmp_path, monkeypatch):
    call_counts = Counter()

    def count_calls(module, name):
        function = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *args: call_counts.update([name]) or function(*args))

    count_calls(corpus_module, "TableFile")
    count_calls(listing, "members")
    contents = {"pairs.tsv": TRAIN, "dev.tsv": VALID, "metadata.csv": "?"}
    shutil.make_archive(tmp_path / "corpus" / "data", "zip", write_corpus(tmp_path / "files", contents))
    assert read_splits(tmp_path / "corpus") == {"train": TRAIN, "valid": VALID}
    assert call_counts == {"TableFile": 2, "members": 1}
