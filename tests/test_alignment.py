"""Two sides of equal length that are out of step are refused or logged, with the lines of the file."""

import random
import re
import tracemalloc
from collections import deque
from itertools import product

import pytest

from hw5lib.data.corpus import open_corpus
from hw5lib.data.phrases import phrases
from hw5lib.data.prepare import prepare
from hw5lib.data.tables import write_pairs
from hw5lib.errors import UserError
from hw5lib.settings import Settings

PAIRS = phrases()


def shift_pairs(pairs, start, end, offset):
    "Return `pairs` with source i translated by target i + `offset`, from index `start` up to `end`."
    sides = [list(side) for side in zip(*pairs)]
    side = sides[offset > 0]
    side[start:end] = [""] * abs(offset) + side[start : end - abs(offset)]
    return list(zip(*sides, strict=True))


def write_split(directory, pairs, split="train"):
    for language, lines in zip(("en", "zh"), zip(*pairs)):
        (directory / f"{split}.{language}").write_text("".join(line + "\n" for line in lines), "utf-8")
    return directory


def read_refusal(data, **options):
    with pytest.raises(UserError, match="are misaligned") as error:
        list(open_corpus(data, **options).pairs())
    return str(error.value)


def parse_positions(message):
    return [int(number.replace(",", "")) for number in re.findall(r"about (?:line|pair) ([\d,]+)", message)]


@pytest.mark.parametrize("offset", [1, -1, 3, -7, 45, -150])
@pytest.mark.parametrize(("start", "end"), [(0, 1000), (0, 600), (100, 1000), (300, 800)])
def test_the_refusal_gives_both_files_the_lines_and_the_offset(start, end, offset, tmp_path):
    message = read_refusal(write_split(tmp_path, shift_pairs(PAIRS[:1000], start, end, offset)))
    assert re.search("train.en and .*train.zh", message) and ("to the end" in message) == (end == 1000)
    assert parse_positions(message) == pytest.approx([start + 1] + [end + 1] * (end < 1000), abs=6)
    assert re.search(f"is {abs(offset)} lines? {'after' if offset > 0 else 'before'} its source", message)


def test_a_second_lost_line_continues_the_shift(tmp_path):
    pairs = shift_pairs(shift_pairs(PAIRS[:1000], 200, 1000, -1), 500, 1000, -1)
    message = read_refusal(write_split(tmp_path, pairs))
    assert parse_positions(message) == pytest.approx([201], abs=3) and "offset changes" in message


@pytest.mark.parametrize(("start", "offset"), [(19_990, 1), (15_000, -300), (38_000, 2)])
def test_a_late_shift_is_one_range_across_chunks(start, offset, tmp_path):
    pairs = random.Random(0).choices(PAIRS, k=40_010)
    message = read_refusal(write_split(tmp_path, shift_pairs(pairs, start, len(pairs), offset)))
    assert parse_positions(message) == pytest.approx([start + 1], abs=10) and "to the end" in message


def test_blank_lines_count_as_lines(tmp_path):
    pairs = [row for pair in shift_pairs(PAIRS[:400], 200, 400, 1) for row in (pair, ("", ""))]
    assert parse_positions(read_refusal(write_split(tmp_path, pairs))) == pytest.approx([401], abs=6)


def test_a_shift_in_a_file_sorted_by_length(tmp_path):
    pairs = shift_pairs(sorted(PAIRS[:3000], key=lambda pair: len(pair[0])), 1000, 3000, -1)
    assert parse_positions(read_refusal(write_split(tmp_path, pairs))) == pytest.approx([1001], abs=20)


@pytest.mark.parametrize("split", ["valid", "test"])
def test_held_out_files_are_checked(split, tmp_path):
    write_split(write_split(tmp_path, PAIRS[:100]), shift_pairs(PAIRS[100:300], 50, 200, 1), split)
    with pytest.raises(UserError, match=f"{split}.en and .*{split}.zh are misaligned"):
        prepare(tmp_path, Settings())


def test_columns_of_a_table_or_a_list(tmp_path):
    pairs = shift_pairs(PAIRS[:400], 100, 400, -1)
    assert parse_positions(read_refusal(pairs)) == pytest.approx([101], abs=2)
    write_pairs(tmp_path / "a.tsv", [("", "")] * 50 + pairs, "en", "zh")
    message = read_refusal(tmp_path / "a.tsv")
    assert "two columns of" in message and parse_positions(message) == pytest.approx([152], abs=2)


def test_a_short_shift_is_logged_and_not_checked_again_once_prepared(tmp_path, caplog):
    write_split(tmp_path, shift_pairs(PAIRS[:4000], 2000, 2050, 1))
    for _ in range(2):
        prepare(tmp_path, Settings())
    [message] = [message for message in caplog.messages if "may be misaligned" in message]
    assert parse_positions(message) == pytest.approx([2001, 2051], abs=3)


def test_cleaning_version_1_only_logs(tmp_path, caplog):
    pairs = shift_pairs(PAIRS[:400], 100, 400, -1)
    assert list(open_corpus(write_split(tmp_path, pairs), Settings(cleaning_version=1)).pairs()) == pairs
    assert parse_positions(caplog.text) == pytest.approx([101], abs=2)


def test_a_dialogue_is_accepted_and_a_shift_in_one_language_is_not():
    sentences = [source for source, _ in PAIRS[:400]]
    dialogue = list(zip(sentences, sentences[1:]))
    assert list(open_corpus(dialogue, src="en", tgt="en").pairs()) == dialogue
    pairs = shift_pairs([(sentence.lower(), sentence) for sentence in sentences], 100, 400, -1)
    assert parse_positions(read_refusal(pairs, src="en", tgt="en")) == pytest.approx([101], abs=2)


def test_aligned_pairs_pass_in_silence(caplog):
    rng = random.Random(0)
    samples = [rng.sample(PAIRS, size) for size in (1, 2, 5, 20, 30, 50, 100, 300) for _ in range(10)]
    for pairs in [PAIRS, sorted(PAIRS), PAIRS[:40] * 30, PAIRS[:1] * 100, *samples]:
        assert list(open_corpus(pairs).pairs()) == pairs
    assert "misaligned" not in caplog.text


@pytest.mark.parametrize("seed", range(30))
def test_a_templated_table_with_unrelated_lengths_is_not_refused(seed):
    rng = random.Random(seed)
    slot_sizes = [rng.randint(2, 9) for _ in range(3)]
    slots = [[("a" * rng.randint(2, 12), "字" * rng.randint(1, 4)) for _ in range(size)] for size in slot_sizes]
    rows = [tuple(zip(*words)) for words in product(*slots)]
    pairs = [(" ".join(source), "".join(target)) for source, target in rows]
    assert list(open_corpus(pairs).pairs()) == pairs


def test_memory_does_not_grow_with_the_corpus(tmp_path, monkeypatch):
    monkeypatch.setattr("hw5lib.data.alignment._CHUNK_SIZE", 1000)
    peaks = []
    for pair_count in 2000, 8000:
        pairs = open_corpus(write_split(tmp_path, PAIRS[:pair_count])).pairs()
        tracemalloc.start()
        deque(pairs, maxlen=0)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.3 * peaks[0]


def test_a_shift_where_long_and_short_lines_alternate(tmp_path):
    by_length = sorted(PAIRS[:600], key=lambda pair: len(pair[0]))
    rng = random.Random(0)
    pairs = [pair for both in zip(rng.sample(by_length[:300], 300), rng.sample(by_length[300:], 300)) for pair in both]
    message = read_refusal(write_split(tmp_path, shift_pairs(pairs, 200, 600, 2)))
    assert parse_positions(message) == pytest.approx([201], abs=6)
