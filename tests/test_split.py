"""The split: no leak, no dependence on order or direction, untranslated pairs and length outliers."""

import logging
import random
import tracemalloc
import unicodedata
from collections import Counter, defaultdict

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hw5lib.data.cleaning import DroppedPairs, hash_sentence
from hw5lib.data.corpus import Corpus, Split
from hw5lib.data.phrases import phrases
from hw5lib.data.prepare import prepare
from hw5lib.data.split import split_corpus
from hw5lib.errors import UserError
from hw5lib.settings import PRESETS, Settings

PAIRS = phrases(600)
LONG_PAIR = "very " * 230 + "long.", "很" * 230 + "長。"  # within max_length
COPY = "the target is a copy of the source"


def build_pairs(edges):
    return [(f"source {source}", f"目標{target}") for source, target in edges]


LEAK_FREE_CORPORA = {
    "distinct": PAIRS,
    "repeated": PAIRS * 3,
    "paraphrased sources": PAIRS + [(f"Well, {source}", target) for source, target in PAIRS[::2]],
    "paraphrased targets": PAIRS + [(source, f"嗯，{target}") for source, target in PAIRS[::2]],
    "punctuation and width": PAIRS + [(f"Ｓｏ {source}", f"「{target[:-1]}!」") for source, target in PAIRS],
    "one chain": build_pairs((index // 2, (index + 1) // 2) for index in range(800)),
    "one group of degree 4": build_pairs((index, (index + step) % 200) for index in range(200) for step in range(4)),
    "one frequent target": PAIRS + build_pairs((index, 0) for index in range(600)),
    "30 paraphrases of 10 targets": build_pairs((index, index % 10) for index in range(300)),
    "100 paraphrases of 20 targets": build_pairs((index, index % 20) for index in range(2000)),
    "2 groups of 2": build_pairs((index, index % 2) for index in range(4)),
}
THREE_TARGETS = build_pairs((index, index % 3) for index in range(90))


def run_split(pairs, valid=(), test=(), src="en", tgt="zh", **changes):
    "Return the pairs of each split, the drop counts of each split, and the leak counts."
    dropped = defaultdict(DroppedPairs)
    splits = split_corpus(pairs, list(valid), list(test), Settings(src=src, tgt=tgt, **changes), dropped)
    parts = {"train": list(splits.train), "valid": splits.valid, "test": splits.test}
    counts = {name: record.counts for name, record in dropped.items() if record.counts}
    dropped_count = sum(count.total() for count in counts.values())
    assert sum(map(len, parts.values())) + dropped_count == len(pairs) + len(valid) + len(test)
    return parts, counts, splits.leaked


def build_corpus(src="en", tgt="zh", **splits):
    return Corpus(src, tgt, {name: Split(src, tgt, pairs.__iter__) for name, pairs in splits.items()})


def collect_sentences(pairs):
    "Return the letters and digits of each sentence, without the library's own comparison."
    texts = (unicodedata.normalize("NFKC", text).lower() for pair in pairs for text in pair)
    return {"".join(filter(str.isalnum, text)) for text in texts}


def assert_disjoint(parts):
    train, valid, test = map(collect_sentences, parts.values())
    assert not (train & valid or train & test or valid & test)


def assert_invariant(pairs, parts):
    reversed_pairs = [pair[::-1] for pair in random.Random(0).sample(pairs, len(pairs))]
    for name, actual in run_split(reversed_pairs, src="zh", tgt="en")[0].items():
        actual = [pair[::-1] for pair in actual]
        assert Counter(actual) == Counter(parts[name]) if name == "train" else actual == parts[name]


def test_every_preset_has_the_current_rules():
    assert {(preset.split_version, preset.cleaning_version) for preset in PRESETS.values()} == {(2, 2)}


def test_sentences_are_compared_by_their_letters_digits_and_symbols():
    assert len(set(map(hash_sentence, ["Go home!", "go  home.", "“Ｇｏ ｈｏｍｅ”。", "GOHOME"]))) == 1
    different = ["Go home.", "Go hume.", "की", "का", "1 + 1", "1 = 1", "🙂", "🙁", "?", "!"]
    assert len(set(map(hash_sentence, different))) == len(different)


@pytest.mark.parametrize("name", LEAK_FREE_CORPORA)
def test_no_sentence_is_in_two_splits_in_any_order_or_direction(name):
    pairs = LEAK_FREE_CORPORA[name]
    parts, _, leaked = run_split(pairs)
    assert parts["valid"] and (parts["test"] or len(pairs) < 20) and len(parts["train"]) >= len(pairs) / 2
    assert not leaked
    assert_disjoint(parts)
    assert_invariant(pairs, parts)


@settings(derandomize=True, database=None, deadline=None, max_examples=200)
@given(st.data(), st.integers(1, 60), st.integers(1, 60))
def test_any_graph_is_split_and_its_leaks_are_counted(data, source_count, target_count):
    rng, pair_count = random.Random(data.draw(st.integers(0, 99))), data.draw(st.integers(2, 150))
    pairs = build_pairs((rng.randrange(source_count), rng.randrange(target_count)) for _ in range(pair_count))
    parts, _, leaked = run_split([*pairs, *build_pairs([(0, 0), (0, 1)])])
    assert parts["train"] and parts["valid"] and not set(parts["train"]) & {*parts["valid"], *parts["test"]}
    train = collect_sentences(parts["train"])
    for name in "valid", "test":
        assert leaked.get(name, 0) == sum(bool(collect_sentences([pair]) & train) for pair in parts[name])
    assert_invariant([*pairs, *build_pairs([(0, 0), (0, 1)])], parts)


def test_pairs_are_sampled_whatever_the_size_of_their_group():
    pairs = build_pairs((index, index if index < 10_000 else index // 4 * 4) for index in range(20_000))
    parts, dropped, _ = run_split(pairs)
    assert len(parts["valid"]) == len(parts["test"]) == 1000 and dropped.get("train", Counter()).total() < 8
    in_groups_of_4 = set(pairs[10_000:])
    for name in "valid", "test":
        assert len(in_groups_of_4.intersection(parts[name])) == pytest.approx(500, abs=100)


def test_a_sentence_that_is_repeated_very_often_stays_in_training():
    frequent = run_split(PAIRS)[0]["valid"][0]
    parts, _, _ = run_split(PAIRS + [frequent] * 200)
    assert parts["train"].count(frequent) == 201


def test_one_language_on_both_sides_is_compared_across_sides():
    pairs = [(f"Text {index}.", f"Text {index + 1}.") for index in range(600)]
    parts, _, leaked = run_split(pairs, tgt="en")
    assert len(parts["test"]) >= 20 and not leaked
    assert_disjoint(parts)


def test_an_unavoidable_leak_is_reported_and_keeps_every_target_in_training(caplog):
    parts, dropped, leaked = run_split(THREE_TARGETS)
    assert (len(parts["train"]), dropped, leaked) == (82, {}, {"valid": 4, "test": 4})
    assert_invariant(THREE_TARGETS, parts)
    for _ in range(2):  # the second time from the cache
        caplog.clear()
        report = prepare(THREE_TARGETS, Settings()).report
        warnings = [record.message for record in caplog.records if record.levelno == logging.WARNING]
        assert len(warnings) == 2 and warnings[1] in str(report)
        assert warnings[1].startswith("4 of 4 test pairs share a source or a target with training")


def test_training_gives_way_to_given_splits_on_either_side():
    valid = [(PAIRS[0][0].upper(), "別的翻譯。"), ("Another source.", PAIRS[1][1][:-1] + "！")]
    test = [("A third source.", PAIRS[2][1]), ("A fourth source.", "第四句。")]
    parts, dropped, leaked = run_split(PAIRS, [*valid, ("A fifth source.", "第四句！")], test)
    assert parts == {"train": PAIRS[3:], "valid": valid, "test": test} and not leaked
    assert dropped == {
        "train": {"the source is held out": 1, "the target is held out": 2},
        "valid": {"shares a sentence with the test split": 1},
    }


def test_validation_is_sampled_if_the_given_split_repeats_the_test():
    parts, dropped, _ = run_split(PAIRS[20:], PAIRS[:20], PAIRS[:20])
    assert parts["test"] == PAIRS[:20] and len(parts["valid"]) == 29 and dropped["valid"].total() == 20
    assert_disjoint(parts)


def test_given_splits_that_hold_every_target_leave_pairs_to_train_on():
    valid, test = THREE_TARGETS[:6], THREE_TARGETS[6:12]
    parts, dropped, leaked = run_split(THREE_TARGETS[3:], valid, test)
    assert parts == {"train": THREE_TARGETS[12:], "valid": valid, "test": test}
    assert dropped["train"].total() == 9 and leaked == {"valid": 6, "test": 6}


def test_untranslated_pairs_are_in_no_split_and_are_counted():
    copies = [(source, source.upper() if index % 2 else source) for index, (source, _) in enumerate(PAIRS[:200])]
    parts, dropped, _ = run_split(PAIRS[200:] + copies)
    assert parts == run_split(PAIRS[200:])[0] and dropped == {"train": {COPY: 200}}
    parts, dropped, _ = run_split(PAIRS[220:], PAIRS[200:210] + copies[:2], PAIRS[210:220] + copies[2:5])
    assert (parts["valid"], parts["test"]) == (PAIRS[200:210], PAIRS[210:220])
    assert dropped == {"valid": {COPY: 2}, "test": {COPY: 3}}


def test_a_given_test_split_of_copies_is_reported():
    corpus = build_corpus(train=PAIRS[20:], valid=PAIRS[:10], test=[(source, source) for source, _ in PAIRS[10:20]])
    assert f"test: 0 pairs; dropped 10: {COPY}" in str(prepare(corpus, Settings()).report)


def test_names_and_numbers_are_trained_on_and_never_sampled():
    names = ["Tom", "New York", "iPhone 12", "example.com", "東京", *(f"{index}.5 %" for index in range(200))]
    copies = [(name, name) for name in names]
    parts, dropped, _ = run_split(PAIRS + copies + [("Go home.",) * 2, ("我們明天會搭火車。",) * 2])
    assert set(copies) <= set(parts["train"]) and dropped == {"train": {COPY: 2}}
    [valid_pair] = run_split(PAIRS[:2] + copies)[0]["valid"]
    assert valid_pair in PAIRS[:2]


@pytest.mark.parametrize("src, tgt", [("en", "en"), ("en-US", "en-GB")])
def test_an_unchanged_sentence_is_an_answer_within_one_language(src, tgt):
    pairs = [(source, source if index % 2 else f"Well, {source}") for index, (source, _) in enumerate(PAIRS)]
    parts, dropped, _ = run_split(pairs, src=src, tgt=tgt)
    assert not dropped and all(any(source == target for source, target in part) for part in parts.values())


def test_a_corpus_of_copies_is_refused_with_the_cause():
    with pytest.raises(UserError, match=f"src and tgt are the same language.*dropped 600: {COPY}"):
        prepare(build_corpus(tgt="fr", train=[(source, source) for source, _ in PAIRS]), Settings())


def test_length_outliers_are_never_sampled():
    outliers = [(f"{LONG_PAIR[0]} {index}", f"{LONG_PAIR[1]}{index}") for index in range(15)]
    outliers += [(f"Short {index}.", f"{LONG_PAIR[1] * 9}{index}") for index in range(200)]
    parts, _, _ = run_split(PAIRS[:400] + outliers)
    assert len(parts["valid"]) == len(parts["test"]) == 20 and set(outliers) <= set(parts["train"])


def test_a_length_outlier_is_dropped_from_a_given_validation_split_and_kept_in_a_given_test_split():
    valid, test = [*PAIRS[:10], LONG_PAIR], [*PAIRS[10:20], (f"So {LONG_PAIR[0]}", f"真{LONG_PAIR[1]}")]
    prepared = prepare(build_corpus(train=PAIRS[20:], valid=valid, test=test), Settings())
    assert prepared.held_out == {"valid": valid[:-1], "test": test}
    assert prepared.report.dropped["valid"] == {"far longer than the other pairs": 1}
    assert "1 of 11 test pairs are far longer" in str(prepared.report)


def test_a_given_validation_split_may_be_longer_than_training_throughout():
    valid = [pair for pair in PAIRS if len(pair[0].split()) > 25]
    assert len(valid) > 10 and run_split(build_pairs(zip(range(100), range(100))), valid)[0]["valid"] == valid


def test_memory_does_not_grow_with_the_text():
    class GeneratedPairs:
        def __iter__(self):
            return ((f"{'long ' * 40}{index}", f"{'lang ' * 40}{index // 2}") for index in range(30_000))

    options = Settings(src="en", tgt="de", held_out=100)
    tracemalloc.start()
    try:
        splits = split_corpus(GeneratedPairs(), [], [], options, defaultdict(DroppedPairs))
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert len(splits.test) == 100 and peak_bytes < 200 * 30_000  # the text takes over 500 bytes a pair
