"""Seeded property tests of cleaning, subwords and batching."""

import math
import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hw5lib.data.batches import TranslationDL
from hw5lib.data.cleaning import clean
from hw5lib.data.loaders import TranslationDataset
from hw5lib.data.phrases import phrases
from hw5lib.data.prepare import EncodedPairs
from hw5lib.data.subwords import EOS, PAD, SubwordTokenizer
from hw5lib.settings import Settings

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=200)
TRAPS = [*"▁▅⁇�𠮷🍜()（）-—_“”，。…¨İΣ \t\n\u3000\u0301\u200b\u2028\ud800", "<unk>", "<tag>", "</s>", "<0x0A>"]
texts = st.lists(st.sampled_from(TRAPS) | st.text(max_size=4), max_size=12).map("".join)


@pytest.fixture(scope="module", params=["bpe", "unigram"])
def tokenizer(request):
    return SubwordTokenizer.train([sentence for pair in phrases(300) for sentence in pair], 600, request.param)


@seeded
@given(texts, st.sampled_from(["en", "zh"]), st.sampled_from(["keep", "course"]))
def test_cleaned_text_is_one_line_stays_clean_and_makes_the_round_trip(tokenizer, text, language, mode):
    cleaned = clean(text, language, mode)
    assert clean(cleaned, language, mode) == cleaned and len(cleaned.splitlines()) <= 1
    assert tokenizer.decode(tokenizer.encode([cleaned])) == [cleaned]
    if mode == "keep":  # an empty result would satisfy every assertion above
        assert re.findall("[𠮷🍜（）“”，。]", cleaned) == re.findall("[𠮷🍜（）“”，。]", text)


@seeded
@given(st.lists(texts, min_size=1, max_size=8), st.sampled_from(["bpe", "unigram"]))
def test_any_text_trains_a_lossless_tokenizer(sentences, kind):
    sentences = [clean(sentence, "en") for sentence in sentences] * 40 + ["a"]
    tokenizer = SubwordTokenizer.train(sentences, 300, kind)
    assert tokenizer.decode(tokenizer.encode(sentences)) == sentences


@seeded
@given(st.data())
def test_any_ids_decode_to_one_clean_line(tokenizer, data):
    (text,) = tokenizer.decode([data.draw(st.lists(st.integers(0, len(tokenizer) - 1)))])
    assert clean(text, "en") == text and not re.search("[▁⁇�]|<0x|<unk>|<tag>", text)


lengths = st.lists(st.tuples(st.integers(2, 40), st.integers(2, 40)), max_size=60)


@seeded
@given(lengths.filter(len), lengths, st.floats(0.05, 3), st.integers(1, 200), st.integers(1, 4), st.integers(0, 99))
def test_every_pair_appears_once_an_epoch_within_the_budget(real, extra, ratio, max_tokens, world_size, seed):
    sizes, first = np.array(real + extra, np.int32), 10  # pair i is spelled with the id first + i
    ids = [token for i, pair in enumerate(sizes) for size in pair for token in [first + i] * (size - 1) + [EOS]]
    choices = Settings(max_tokens=max_tokens, extra_ratio=ratio, seed=seed)
    dataset = TranslationDataset(EncodedPairs(np.array(ids), sizes), SubwordTokenizer)  # only its special ids are read
    loader = TranslationDL(dataset, choices, shuffle=True, pools=[(len(extra), ratio)])
    extra_per_epoch, sampled = max(1, round(ratio * len(real))) if extra else 0, set()
    for epoch in range(max(2, math.ceil(len(extra) / max(1, extra_per_epoch)))):
        seen = []
        for rank in range(world_size):
            loader.epoch, loader.rank, loader.world_size = epoch, rank, world_size
            batches = list(loader)
            assert len(batches) == len(loader)
            for source, _, target in (batch for batch in batches if batch[2].any()):
                assert len(source) == 1 or max(source.numel(), target.numel()) <= max_tokens
                rows = source[:, 0].numpy() - first
                assert (target[:, 0] == source[:, 0]).all()
                assert np.array_equal(np.stack([(source != PAD).sum(1), (target != PAD).sum(1)], 1), sizes[rows])
                seen += rows.tolist()
        assert sorted(seen)[: len(real)] == list(range(len(real))) and len(seen) == len(real) + extra_per_epoch
        sampled.update(seen)
    assert len(sampled) == len(sizes)
