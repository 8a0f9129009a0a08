"""The loaders' fastai interface, and corpora that are given in memory."""

import datetime
import pickle
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from fastai.data.core import decode_at, show_at

from hw5lib.data.batches import TranslationDL, make_batch, translation_dls
from hw5lib.data.cleaning import clean
from hw5lib.data.corpus import open_corpus
from hw5lib.data.loaders import TranslationDataset
from hw5lib.data.phrases import phrases
from hw5lib.data.subwords import EOS, TAG
from hw5lib.data.tables import write_pairs
from hw5lib.errors import UserError
from hw5lib.settings import Settings
from hw5lib.text.literals import PLACEHOLDER
from hw5lib.train.backtranslation import reverse_dls

PAIRS = phrases(300)
EXTRA_PAIRS = [(f"{source} Yes.", f"{target}是。") for source, target in phrases(90, seed=1)]
SOURCES, TARGETS = ["I bought a book.", "", "He ate."], ["我買了一本書。", "空", "他吃了。"]


@pytest.fixture
def dls(corpus):
    return translation_dls(corpus, max_tokens=256, device="cpu")


@pytest.fixture
def mixed_dls(corpus, tmp_path):
    write_pairs(tmp_path / "extra.tsv", EXTRA_PAIRS, "en", "zh")
    return translation_dls(corpus, max_tokens=256, extra=tmp_path / "extra.tsv", extra_ratio=0.1, device="cpu")


def decode_by_index(loader):
    "Iterate over `loader` once, and return (index, pair) for every row of every batch, sorted by index."
    rows = []
    for indices, batch in zip(loader.get_batch_indices(), loader, strict=True):
        rows += zip(indices.tolist(), zip(*loader.decode(batch)), strict=True) if len(indices) else []
    return sorted(rows)


def assert_same_batches(actual, expected):
    assert [[ids.tolist() for ids in batch] for batch in actual] == [[ids.tolist() for ids in b] for b in expected]


@pytest.mark.parametrize("cleaning", ["keep", "course"])
def test_test_dl_cleans_sources_and_keeps_every_item(corpus, cleaning):
    items = ["I  Bought\u200b (two) books.", "", "   ", "Hi\nthere", None, "Hi\nthere", "word " * 100]
    loader = translation_dls(corpus, cleaning=cleaning, max_length=60).test_dl(items, num_workers=0, rm_type_tfms=None)
    expected = [(clean(item or "", "en", cleaning), "") for item in items]
    assert expected[0][0] == {"keep": "I Bought (two) books.", "course": "i bought books ."}[cleaning]
    assert loader.get_pairs() == expected and decode_by_index(loader) == list(enumerate(expected))
    assert not loader.has_targets
    assert all(target_ids.tolist() == [[EOS]] * len(source_ids) for source_ids, _, target_ids in loader)


def test_test_dl_of_the_validation_pairs_equals_the_validation_loader(dls):
    loader = dls.test_dl(iter(dls.held_out["valid"]), with_labels=True)
    assert loader.has_targets and dls.valid.has_targets and dls.train.has_targets
    assert_same_batches(loader, dls.valid)


def test_test_dl_truncates_ids_and_keeps_the_text(dls):
    text = " ".join(["🍜"] * 400)
    loader = dls.test_dl([text])
    assert loader.get_pairs() == [(text, "")] and loader.one_batch()[0].shape == (1, 513)


@pytest.mark.parametrize(
    ("items", "options", "has_targets"),
    [
        (pd.DataFrame({"Chinese": TARGETS, "id": [1, 2, 3], "English": SOURCES}, index=[9, 3, 5]), {}, True),
        (pd.DataFrame(zip(TARGETS, SOURCES)), {}, True),
        (pd.DataFrame({"a": ["x"] * 3, "b": SOURCES, "c": TARGETS}), {"columns": ["b", "c"]}, True),
        ([{"zh": target, "en": source} for source, target in zip(SOURCES, TARGETS)], {}, True),
        (np.array([SOURCES, TARGETS]).T, {}, True),
        (pd.DataFrame({"en": SOURCES, "zh": TARGETS}), {"with_labels": False}, False),
        (pd.DataFrame({"id": [1, 2, 3], "en": SOURCES}), {}, False),
        (pd.DataFrame({"notes": ["a note"] * 3, "en": SOURCES}), {}, False),
        (pd.DataFrame({"a": ["x"] * 3, "b": SOURCES}), {"columns": "b"}, False),
        (pd.DataFrame({"anything": [SOURCES[0], np.nan, SOURCES[2]]}), {}, False),
        (pd.Series(SOURCES), {}, False),
    ],
)
def test_test_dl_chooses_columns(dls, items, options, has_targets):
    loader = dls.test_dl(items, **options)
    assert loader.has_targets == has_targets
    assert loader.get_pairs() == list(zip(SOURCES, TARGETS if has_targets else [""] * 3))


@pytest.mark.parametrize(
    ("items", "options", "message"),
    [
        ("Hello", {}, "not one str"),
        (Path("test.txt"), {}, "must be a list"),
        (None, {}, "got NoneType"),
        (["Hello", ("Hello", "你好")], {}, "item 1 has 2 value"),
        ([("a", "b", "c")], {}, "3 columns"),
        ([b"Hello"], {}, "item 0 has type bytes"),
        (pd.DataFrame({"a": SOURCES, "b": SOURCES}), {}, "columns="),
        (pd.DataFrame({"zh": TARGETS}), {}, "which column is in en"),
        (SOURCES, {"with_labels": True}, "no zh targets"),
        (SOURCES, {"bs": 8}, "max_tokens"),
        (SOURCES, {"drop_last": True}, "drop_last"),
        (SOURCES, {"after_batch": []}, "after_batch"),
        (SOURCES, {"rm_type_tfms": 1}, "rm_type_tfms"),
    ],
)
def test_test_dl_rejects_invalid_input(dls, items, options, message):
    with pytest.raises(UserError, match=message):
        dls.test_dl(items, **options)


def test_test_dl_does_not_take_identifiers_for_sentences():
    dls = translation_dls([(f"The dog {index}", f"Der Hund {index}") for index in range(40)], src="en", tgt="de")
    assert dls.test_dl(pd.DataFrame({"id": ["s1"], "en": ["A dog"]})).get_pairs() == [("A dog", "")]
    with pytest.raises(UserError, match="columns="):
        dls.test_dl(pd.DataFrame({"id": ["s1"], "text": ["A dog"]}))


def test_test_dl_reuses_the_training_columns():
    frame = pd.DataFrame([("note", f"chien {index}", f"Hund {index}") for index in range(40)], columns=["a", "b", "c"])
    dls = translation_dls(frame, src="de", tgt="fr", columns=["c", "b"])
    assert dls.test_dl(frame[:1]).get_pairs() == [("Hund 0", "chien 0")]


def test_an_empty_test_dl_has_no_batches(dls):
    loader = dls.test_dl([])
    assert (len(loader), list(loader), loader.get_pairs(), loader.get_batch_indices()) == (0, [], [], [])
    with pytest.raises(UserError, match="empty"):
        loader.one_batch()


def test_batch_indices_describe_the_next_iteration(mixed_dls):
    loader, pairs = mixed_dls.train, mixed_dls.train.get_pairs()
    loader.epoch, loader.start, loader.rank, loader.world_size = 3, 2, 1, 2
    assert len(loader.get_batch_indices()) == len(loader) - 2
    for _ in range(2):
        rows = decode_by_index(loader)
        assert rows and rows == [(index, pairs[index]) for index, _ in rows]
    assert (loader.epoch, loader.start) == (5, 0)


def test_get_pairs_returns_the_cleaned_text_in_both_directions(mixed_dls):
    held_out = {pair for pairs in mixed_dls.held_out.values() for pair in pairs}
    expected = [pair for pair in PAIRS if pair not in held_out]
    made_pairs = mixed_dls.train.get_pairs()[len(expected) :][: mixed_dls.report.placeholder_count]
    assert made_pairs and all(PLACEHOLDER.search(source) for source, _ in made_pairs)
    expected += made_pairs
    assert mixed_dls.train.get_pairs() == expected + EXTRA_PAIRS
    assert mixed_dls.valid.get_pairs() == mixed_dls.held_out["valid"]
    reverse = reverse_dls(mixed_dls)
    assert reverse.train.get_pairs() == [pair[::-1] for pair in expected]
    assert reverse.valid.get_pairs() == [pair[::-1] for pair in mixed_dls.held_out["valid"]]
    assert decode_by_index(reverse.valid) == list(enumerate(reverse.valid.get_pairs()))
    assert reverse.test_dl(pd.DataFrame({"en": SOURCES, "zh": TARGETS})).get_pairs() == list(zip(TARGETS, SOURCES))


def test_an_unshuffled_copy_yields_every_pair_once(mixed_dls):
    train = mixed_dls.train
    train.epoch, train.start, train.rank, train.world_size = 2, 3, 1, 4
    loader = train.new(shuffle=False, drop_last=False)
    assert decode_by_index(loader) == list(enumerate(train.get_pairs()))
    assert sum(int((source_ids[:, 0] == TAG).sum()) for source_ids, _, _ in loader) == len(EXTRA_PAIRS)
    assert (train.epoch, train.start, train.rank, train.world_size, train.shuffle) == (2, 3, 1, 4, True)


def test_setting_changes_are_the_callers_keywords(dls, corpus):
    assert dls.setting_changes == {"max_tokens": 256}
    assert translation_dls(corpus, "gru-tiny").setting_changes == reverse_dls(dls).setting_changes == {}


def test_the_data_set_is_a_sequence_of_id_pairs(dls, capsys):
    for dataset, loader in [(dls.train_ds, dls.train), (dls.valid_ds, dls.valid)]:
        pairs = loader.get_pairs()
        assert [dataset.decode(item) for item in dataset] == pairs and len(dataset) == loader.n == len(pairs)
        assert [decode_at(dataset, index) for index in (-1, np.int64(2), torch.tensor(3))] == [pairs[-1], *pairs[2:4]]
        assert [dataset.decode(item) for item in dataset[1:3] + dataset[[4, -1]]] == [*pairs[1:3], pairs[4], pairs[-1]]
        for index in (len(pairs), -len(pairs) - 1):
            with pytest.raises(IndexError, match=str(index)):
                dataset[index]
    source_ids, target_ids = dls.valid_ds[0]
    assert source_ids.dtype == torch.int64 and source_ids[-1] == target_ids[-1] == EOS
    assert "".join(dls.vocab[i] for i in source_ids[:-1]).replace("▁", " ").strip() == pairs[0][0]
    assert len(dls.vocab) == len(dls.tokenizer)
    show_at(dls.valid_ds, 0)
    assert pairs[0][1] in capsys.readouterr().out


def test_batches_are_shown_and_decoded_without_advancing_the_loader(dls, capsys):
    dls.train.start = 2
    batch = dls.one_batch()
    expected = [dls.train.get_pairs()[index] for index in dls.train.batch_sampler(0)[0]]
    assert list(zip(*dls.decode(batch))) == expected and dls.decode_batch(batch, max_n=2) == expected[:2]
    dls.show_batch(max_n=2)
    output = capsys.readouterr().out
    assert [target in output for _, target in expected[:3]] == [True, True, False]
    assert (dls.train.epoch, dls.train.start) == (0, 2)
    assert dls.test_dl(["Hi."]).show_batch(show=False).rows == [["Hi."]]


def test_to_moves_every_loader(dls):
    assert dls.to("meta") is dls and dls.device == torch.device("meta")
    loaders = [dls.train, dls.valid, dls.train.new(shuffle=False), dls.test_dl(SOURCES)]
    assert {ids.device.type for loader in loaders for ids in loader.one_batch()} == {"meta"}
    assert dls.cpu().one_batch()[0].device.type == "cpu"


def test_new_empty_holds_no_sentences_and_still_encodes(dls):
    serialized = pickle.dumps(dls.new_empty())
    empty = pickle.loads(serialized)
    assert dls.held_out["valid"][0][0].encode() not in serialized and PAIRS[0][0].encode() not in serialized
    assert len(empty.train_ds) == len(empty.valid) == 0 < len(dls.train_ds)
    assert_same_batches(empty.test_dl(SOURCES), dls.test_dl(SOURCES))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda dls: dls.bs, "max_tokens"),
        (lambda dls: setattr(dls, "bs", 8), "max_tokens"),
        (lambda dls: setattr(dls.train, "bs", 8), "max_tokens"),
        (lambda dls: dls.train.new(bs=8), "max_tokens"),
        (lambda dls: dls.train.new(SOURCES), "test_dl"),
        (lambda dls: dls.decode(dls.train_ds[0]), "train_ds.decode"),
        (lambda dls: dls.show_batch(unique=True), "unique"),
        (lambda dls: dls.add_tfms([], "after_batch"), "Callback"),
        (lambda dls: dls.from_dsets(dls.train_ds), "translation_dls"),
    ],
)
def test_inapplicable_fastai_methods_raise_user_error(dls, call, message):
    with pytest.raises(UserError, match=message):
        call(dls)
    assert not hasattr(dls, "bs")


@pytest.mark.parametrize("bos_id", [8, 0, 9])
def test_batches_use_the_tokenizers_special_ids(bos_id):
    class DigitTokenizer:
        pad_id, eos_id = 9, 0

        def encode(self, sentences):
            return [list(map(int, sentence)) for sentence in sentences]

    tokenizer = DigitTokenizer()
    tokenizer.bos_id = bos_id
    dataset = TranslationDataset.from_texts([("1", "3"), ("23", "32")], tokenizer)
    assert [ids.tolist() for ids in TranslationDL(dataset, Settings()).one_batch()] == [
        [[1, 0, 9], [2, 3, 0]], [[bos_id, 3, 9], [bos_id, 3, 2]], [[3, 0, 9], [3, 2, 0]],
    ]
    empty_batch = make_batch(dataset, np.arange(0), torch.device("cpu"))
    assert [ids.tolist() for ids in empty_batch] == [[[0]], [[bos_id]], [[9]]]


def test_show_pair_displays_each_stage(capsys):
    dls = translation_dls([("", "空"), ("I  Bought (two) books.", "我買了書。"), *PAIRS], cleaning="course")
    dls.show_pair()
    rows = {line.split()[0]: line for line in capsys.readouterr().out.splitlines()}
    assert "'I  Bought (two) books.'" in rows["raw"] and "i bought books ." in rows["cleaned"]
    assert "▁i ▁bought ▁books ▁. </s>" in rows["subwords"] and f"[{dls.vocab.index('▁i')}, " in rows["ids"]
    reverse_dls(dls).show_pair(("你好", "Hello"))
    assert re.search("cleaned +你好 +hello", capsys.readouterr().out)
    with pytest.raises(UserError, match="two strings"):
        dls.show_pair(0)


REVERSED_PAIRS = [pair[::-1] for pair in PAIRS]
MEMORY_CORPORA = {
    "list": lambda: (PAIRS, {}),
    "generator": lambda: ((list(pair) for pair in PAIRS), {"src": "en", "tgt": "zh"}),
    "dict items": lambda: (dict(PAIRS).items(), {}),
    "array": lambda: (np.array(PAIRS), {}),
    "chinese first": lambda: (REVERSED_PAIRS, {"src": "en", "tgt": "zh"}),
    "header item": lambda: ([("Chinese", "English"), *REVERSED_PAIRS], {}),
    "blank items": lambda: ([("", None)] * 300 + PAIRS, {}),
    "numbered triples": lambda: ([(index, *pair) for index, pair in enumerate(PAIRS)], {}),
    "text triples": lambda: ([("by Tom", *pair) for pair in PAIRS], {"columns": (2, 3)}),
    "records": lambda: ([{"translation": {"zh": target, "en": source}} for source, target in PAIRS], {}),
    "frame": lambda: (pd.DataFrame(REVERSED_PAIRS, columns=["中文", "English"], index=range(300, 0, -1)), {}),
    "unlabelled frame": lambda: (pd.DataFrame(PAIRS), {}),
    "frame with dates": lambda: (pd.DataFrame(PAIRS, columns=["a", "b"]).assign(day=pd.Timestamp(0)), {}),
    "named columns": lambda: (pd.DataFrame(PAIRS, columns=["a", "b"]).assign(c="note"), {"columns": ["a", "b"]}),
}


@pytest.mark.parametrize("name", MEMORY_CORPORA)
def test_pairs_in_memory_equal_the_same_pairs_in_a_file(name, corpus):
    data, options = MEMORY_CORPORA[name]()
    opened = open_corpus(data, **options)
    assert (opened.src, opened.tgt) == ("en", "zh") and list(opened.pairs()) == list(opened.pairs()) == PAIRS
    data, options = MEMORY_CORPORA[name]()
    actual, expected = translation_dls(data, **options), translation_dls(corpus)
    assert (actual.fingerprint, actual.held_out) == (expected.fingerprint, expected.held_out)
    assert actual.report == expected.report


def test_src_and_tgt_choose_the_direction_and_the_columns():
    assert list(open_corpus(PAIRS, src="zh", tgt="en").pairs()) == REVERSED_PAIRS
    assert list(open_corpus([("Hund", "chien")], src="de", tgt="fr").pairs()) == [("Hund", "chien")]
    frame = pd.DataFrame({"English": ["dog"], "French": ["chien"], "German": ["Hund"]})
    assert list(open_corpus(frame, Settings(src="de"), tgt="fr").pairs()) == [("Hund", "chien")]


def test_a_first_pair_that_resembles_a_header_is_kept():
    for first_pair in [("English", "英文"), ("OK", "OK"), ("Okay", "OK")]:
        assert list(open_corpus([first_pair, *PAIRS]).pairs()) == [first_pair, *PAIRS]


def test_a_set_of_pairs_has_a_defined_order():
    assert list(open_corpus(set(PAIRS)).pairs()) == sorted(PAIRS, key=repr)


@pytest.mark.parametrize("convert", [list, pd.DataFrame, lambda pairs: pd.DataFrame(pairs, dtype="string")])
def test_missing_cells_are_empty_and_numbers_are_text(convert):
    cells = [(None, "無"), ("Yes.", float("nan")), (pd.NA, "是"), (1984, "一九八四"), ("Pi", 3.14), ("None", "無")]
    expected = [("", "無"), ("Yes.", ""), ("", "是"), ("1984", "一九八四"), ("Pi", "3.14"), ("None", "無")]
    assert list(open_corpus(convert(cells + PAIRS)).pairs()) == expected + PAIRS
    assert translation_dls(convert(cells + PAIRS)).report.dropped["train"] == {"one side is empty": 3}


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        ([], {}, "no sentence pairs"),
        (pd.DataFrame(columns=["en", "zh"]), {}, "no sentence pairs"),
        (pd.DataFrame({"en": ["Yes."], "zh": [None]}), {}, "no training pairs"),
        (["Hi", "No"], {}, "1 value per item"),
        (pd.Series(["Hi", "No"]), {}, "1 value per item"),
        (list(zip(*PAIRS)), {}, r"zip\(sources, targets\)"),
        ([(*pair, f"note {index}") for index, pair in enumerate(PAIRS)], {}, 'columns="1,2"'),
        ([*PAIRS, ("Yes.",)], {}, "item 300 has 1 value"),
        ([*PAIRS, (b"Yes.", "是。")], {}, "column 1 of item 300 has type bytes"),
        ([*PAIRS, ("Today", datetime.date(2020, 1, 2))], {}, "column 2 of item 300 has type date"),
        ([*PAIRS, (["Yes", "."], "是。")], {}, "has type list"),
        ([(1, 2), (3, 4)], {"src": "de", "tgt": "fr"}, "two columns of sentences"),
        (dict(PAIRS), {}, r"data.items\(\)"),
        (None, {}, "got NoneType"),
        ([("Hund", "chien")], {}, "src= and tgt="),
        (PAIRS, {"columns": "en,zh"}, "no single column 'en'"),
        (pd.DataFrame(PAIRS, columns=["zh", "en"]), {}, "look swapped"),
        (pd.DataFrame(PAIRS, columns=["en", "zh"]), {"tgt": "de"}, "no sides in 'de'"),
    ],
)
def test_invalid_pairs_in_memory_raise_user_error(data, options, message):
    with pytest.raises(UserError, match=message) as caught:
        translation_dls(data, **options)
    assert "--" not in str(caught.value) and "\n" not in str(caught.value)
