"""Languages that share a script, romanisations, and one language on both sides."""

import json
from itertools import product

import pandas as pd
import pytest
from conftest import SMALL

from hw5lib.data.corpus import open_corpus
from hw5lib.data.memory import read_test_items
from hw5lib.data.prepare import prepare
from hw5lib.data.tables import write_pairs
from hw5lib.errors import UserError
from hw5lib.settings import Settings
from hw5lib.train.run import train
from hw5lib.translate import Translator


def build_sentences(template, *slots):
    return [template.format(*words) for words in product(*(slot.split("|") for slot in slots))]


ENGLISH = build_sentences("{} will {} {}.", "I|You|She|They", "eat|drink the tea|go home", "today|tomorrow")
GERMAN = build_sentences("{} {} {}.", "Ich|Du|Sie|Wir", "essen|Tee trinken|heimgehen", "heute|morgen")
MANDARIN = build_sentences("{0}{2}要{1}。", "我|你|她|他們", "吃飯|喝茶|回家", "今天|明天")
SIMPLIFIED = build_sentences("{0}{2}要{1}。", "我|你|她|他们", "吃饭|喝茶|回家", "今天|明天")
HOKKIEN = build_sentences("{0}{2}欲{1}。", "我|你|伊|𪜶", "食飯|啉茶|轉去厝", "今仔日|明仔載")
CANTONESE = build_sentences("{0}{2}要{1}。", "我|你|佢|佢哋", "食飯|飲茶|返屋企", "今日|聽日")
JAPANESE = build_sentences("{0}は{2}{1}予定。", "私|貴方|彼女|彼等", "食事|喫茶|帰宅", "本日|明日")
TAILO = build_sentences("{0} {2} beh {1}.", "Guá|Lí|I|In", "tsia̍h-pn̄g|lim tê|tńg-khì tshù", "kin-á-ji̍t|bîn-á-tsài")
PINYIN = build_sentences("{0} {2} yào {1}.", "Wǒ|Nǐ|Tā|Tāmen", "chīfàn|hē chá|huí jiā", "jīntiān|míngtiān")
JYUTPING = build_sentences(
    "{0} {2} jiu3 {1}", "ngo5|nei5|keoi5|keoi5 dei6", "sik6 faan6|jam2 caa4|faan1 uk1 kei2", "gam1 jat6|ting1 jat6"
)
UNGRAMMATICAL = [sentence.replace("will", "will to") for sentence in ENGLISH]
CORRECTIONS = list(zip(UNGRAMMATICAL, ENGLISH))


def write_files(directory, files, encoding="utf-8"):
    for name, lines in files.items():
        (directory / name).write_text("".join(line + "\n" for line in lines), encoding)
    return directory


def write_table(directory, rows):
    return write_files(directory, {"pairs.tsv": map("\t".join, rows)}) / "pairs.tsv"


ACCEPTED = {
    "zh-nan": ("zh", MANDARIN, "nan", HOKKIEN),
    "en-nan": ("en", ENGLISH, "nan", HOKKIEN),
    "hak-en": ("hak", HOKKIEN, "en", ENGLISH),
    "wuu-lzh": ("wuu", CANTONESE, "lzh", MANDARIN),
    "zh-yue": ("zh", MANDARIN, "yue", CANTONESE),
    "en-unknown": ("en", ENGLISH, "taigi", HOKKIEN),
    "zh-kanji": ("zh", MANDARIN, "ja", JAPANESE),
    "en-kanji": ("en", ENGLISH, "ja", JAPANESE),
    "zh-tailo": ("zh", MANDARIN, "nan", TAILO),
    "en-tailo": ("en", ENGLISH, "nan", TAILO),
    "nan-tailo": ("nan", HOKKIEN, "nan-Latn", TAILO),
    "zh-pinyin": ("zh", MANDARIN, "zh-Latn", PINYIN),
    "jyutping-en": ("yue-Latn", JYUTPING, "en", ENGLISH),
    "hans-hant": ("zh-Hans", SIMPLIFIED, "zh-Hant", MANDARIN),
}


@pytest.mark.parametrize("form", ["files", "table", "reversed table", "no header", "list", "DataFrame"])
@pytest.mark.parametrize("name", ACCEPTED)
def test_languages_in_han_characters_or_romanised_are_accepted(name, form, tmp_path):
    src, sources, tgt, targets = ACCEPTED[name]
    pairs = list(zip(sources, targets))
    data = {
        "files": lambda: write_files(tmp_path, {f"train.{src}": sources, f"train.{tgt}": targets}),
        "table": lambda: write_table(tmp_path, [(src, tgt), *pairs]),
        "reversed table": lambda: write_table(tmp_path, [(tgt, src), *zip(targets, sources)]),
        "no header": lambda: write_table(tmp_path, pairs),
        "list": lambda: pairs,
        "DataFrame": lambda: pd.DataFrame({tgt: targets, src: sources}),
    }[form]()
    corpus = open_corpus(data, src=src, tgt=tgt)
    assert (corpus.src, corpus.tgt, list(corpus.pairs())) == (src, tgt, pairs)


@pytest.mark.parametrize("name", ACCEPTED)
def test_no_pair_is_dropped_for_its_length_ratio(name):
    src, sources, tgt, targets = ACCEPTED[name]
    report = prepare(list(zip(sources, targets)), Settings(src=src, tgt=tgt, max_ratio=3, max_length=12)).report
    assert sum(report.kept.values()) == len(sources)


@pytest.mark.parametrize(("tgt", "targets"), [("yue", JYUTPING), ("zh", PINYIN)], ids=["jyutping", "pinyin"])
def test_romanised_chinese_gets_a_latin_code_and_is_measured_in_words(tgt, targets, tmp_path):
    directory = write_files(tmp_path, {"train.en": ENGLISH, f"train.{tgt}": targets})
    for data in directory, write_table(tmp_path, [("en", tgt), *zip(ENGLISH, targets)]):
        prepared = prepare(data, Settings(src="en", tgt=tgt, max_ratio=3))
        assert prepared.settings.tgt == f"{tgt}-Latn" and sum(prepared.report.kept.values()) == len(targets)
        assert prepare(data, prepared.settings).fingerprint == prepared.fingerprint  # as a resumed run does


@pytest.mark.parametrize(
    ("header", "src", "tgt", "sources", "targets"),
    [
        (("Hokkien", "English"), "en", "nan", ENGLISH, HOKKIEN),
        (("Hokkien", "Mandarin"), "zh", "nan", MANDARIN, HOKKIEN),
        (("Cantonese", "Mandarin"), "zh", "yue", MANDARIN, CANTONESE),
        (("Pinyin", "Chinese"), "zh", "zh-Latn", MANDARIN, PINYIN),
        (("Chinese (Traditional)", "Chinese (Simplified)"), "zh-Hans", "zh-Hant", SIMPLIFIED, MANDARIN),
        (("zh_TW", "zh_CN"), "zh-Hans", "zh-Hant", SIMPLIFIED, MANDARIN),
    ],
)
def test_labels_need_not_be_the_codes(header, src, tgt, sources, targets, tmp_path):
    path = write_table(tmp_path, [header, *zip(targets, sources)])
    assert list(open_corpus(path, src=src, tgt=tgt).pairs()) == list(zip(sources, targets))


@pytest.mark.parametrize(
    ("src", "sources", "tgt", "targets", "cause"),
    [
        ("en", HOKKIEN, "nan", ENGLISH, "look swapped"),
        ("en", TAILO, "nan", ENGLISH, "look swapped"),
        ("zh", TAILO, "nan", MANDARIN, "look swapped"),
        ("zh", JYUTPING, "yue", MANDARIN, "look swapped"),
        ("zh", JAPANESE, "ja", MANDARIN, "look swapped"),
        ("zh", PINYIN, "zh-Latn", MANDARIN, "look swapped"),
        ("sw", CANTONESE, "yue", GERMAN, "look swapped"),
        ("en", ENGLISH, "de", MANDARIN, "de side is Chinese"),
        ("en", MANDARIN, "nan", HOKKIEN, "en side is Chinese"),
        ("en", ENGLISH, "yue", GERMAN, "yue side is not Chinese"),
    ],
)
def test_mixed_up_sides_are_refused(src, sources, tgt, targets, cause, tmp_path):
    with pytest.raises(UserError, match=cause):
        open_corpus(write_files(tmp_path, {f"train.{src}": sources, f"train.{tgt}": targets}), src=src, tgt=tgt)


@pytest.mark.parametrize("encoding", ["big5", "gbk", "utf-8"])
@pytest.mark.parametrize("tgt", ["nan", "yue", "zh"])
def test_a_wrong_encoding_is_refused(tgt, encoding, tmp_path):
    write_files(tmp_path, {"train.en": ENGLISH, f"train.{tgt}": MANDARIN}, encoding)
    with pytest.raises(UserError, match=f"the {tgt} side .*encoding"):
        open_corpus(tmp_path, src="en", tgt=tgt, encoding="latin-1")


def test_a_test_file_in_one_script_is_not_its_own_reference(tmp_path):
    write_files(tmp_path, {"train.zh_CN": SIMPLIFIED, "train.zh_TW": MANDARIN, "test.zh_CN": SIMPLIFIED[:2]})
    corpus = open_corpus(tmp_path, src="zh-Hans", tgt="zh-Hant")
    assert corpus.splits == ["train"] and list(corpus.unlabelled()) == SIMPLIFIED[:2]
    assert open_corpus(tmp_path, src="zh-Hant", tgt="zh-Hans").unlabelled() is None


def test_format_1_still_reads_a_header_of_two_scripts_as_a_pair(tmp_path):
    rows = [("zh-Hans", "zh-Hant"), *zip(SIMPLIFIED, MANDARIN)]
    settings = Settings(src="zh-Hans", tgt="zh-Hant", cleaning_version=1)
    assert list(open_corpus(write_table(tmp_path, rows), settings).pairs()) == rows


@pytest.mark.parametrize("form", ["table", "list", "DataFrame"])
@pytest.mark.parametrize(
    "header", ["", "source,target", "en,en", "original,corrected", "-output,input", "-target_en,source_en"]
)
def test_one_language_in_a_table(header, form, tmp_path):
    labels = tuple(header.removeprefix("-").split(",")) if header else None
    pairs = [pair[::-1] for pair in CORRECTIONS] if header.startswith("-") else CORRECTIONS  # the target is first
    rows = [labels, *pairs] if labels else pairs
    data = {"table": write_table(tmp_path, rows), "list": rows, "DataFrame": pd.DataFrame(pairs, columns=labels)}[form]
    corpus = open_corpus(data, src="en", tgt="en")
    assert (corpus.src, corpus.tgt, list(corpus.pairs())) == ("en", "en", CORRECTIONS)


def test_one_language_with_columns_or_in_chinese(tmp_path):
    path = write_table(tmp_path, [("source", "target"), *CORRECTIONS])
    assert list(open_corpus(path, src="en", tgt="en", columns="2,1").pairs()) == list(zip(ENGLISH, UNGRAMMATICAL))
    pairs = list(zip(SIMPLIFIED, MANDARIN))
    assert list(open_corpus(write_table(tmp_path, [("原文", "中文"), *pairs]), src="zh", tgt="zh").pairs()) == pairs
    with pytest.raises(UserError, match="--src en and --tgt en select the same side"):
        open_corpus(write_table(tmp_path, [("en", "de"), *zip(ENGLISH, GERMAN)]), src="en", tgt="en")


@pytest.mark.parametrize("name", ["a.tsv", "a.csv", "a.jsonl"])
def test_written_pairs_of_one_language_keep_both_sides(name, tmp_path):
    write_pairs(tmp_path / name, CORRECTIONS, "en", "en")
    assert list(open_corpus(tmp_path / name, src="en", tgt="en").pairs()) == CORRECTIONS


def test_test_items_in_one_language_or_in_hokkien():
    settings = Settings(src="en", tgt="en")
    assert read_test_items(pd.DataFrame({"en": ENGLISH, "notes": GERMAN}), settings) == (ENGLISH, None)
    frame = pd.DataFrame({"target": ENGLISH, "source": UNGRAMMATICAL})
    assert read_test_items(frame, settings) == (UNGRAMMATICAL, ENGLISH)
    frame = pd.DataFrame({"Hokkien": HOKKIEN, "English": ENGLISH})
    assert read_test_items(frame, Settings(src="en", tgt="nan")) == (ENGLISH, HOKKIEN)


@pytest.mark.parametrize(
    ("source_name", "target_name"),
    [
        ("train.src", "train.tgt"), ("train.source", "train.target"), ("Train.SRC.txt", "Train.TRG.txt"),
        ("src-train.txt", "tgt-train.txt"), ("train.src.en", "train.tgt.en"), ("train.en.src", "train.en.tgt"),
        ("source.txt", "target.txt"),
    ],
)
def test_files_named_by_role(source_name, target_name, tmp_path):
    write_files(tmp_path, {source_name: UNGRAMMATICAL, target_name: ENGLISH, "train_log.csv": ["?"]})
    assert list(open_corpus(tmp_path, src="en", tgt="en").pairs()) == CORRECTIONS
    with pytest.raises(UserError, match="do not say which languages .*--src and --tgt"):
        open_corpus(tmp_path)


def test_every_split_of_one_language(tmp_path):
    files = {"train.src": UNGRAMMATICAL, "train.tgt": ENGLISH, "dev.src": ["He go."], "dev.tgt": ["He goes."]}
    write_files(tmp_path, files | {"test.en": ["It work."], "mono.en": ["It rains."], "test_source.py": ["pass"]})
    corpus = open_corpus(tmp_path, src="en", tgt="en")
    assert corpus.splits == ["train", "valid"] and list(corpus.pairs("valid")) == [("He go.", "He goes.")]
    assert list(corpus.unlabelled()) == ["It work."] and list(corpus.monolingual()) == ["It rains."]


def test_roles_serve_two_languages_and_yield_to_language_names(tmp_path):
    write_files(tmp_path, {"train.src": GERMAN, "train.tgt": ENGLISH})
    assert list(open_corpus(tmp_path, src="de", tgt="en").pairs()) == list(zip(GERMAN, ENGLISH))
    assert list(open_corpus(tmp_path, src="tgt", tgt="src").pairs()) == list(zip(ENGLISH, GERMAN))
    write_files(tmp_path, {"train.en": ENGLISH, "train.zh": MANDARIN})
    assert list(open_corpus(tmp_path).pairs()) == list(zip(ENGLISH, MANDARIN))


@pytest.mark.parametrize(
    "names", ["train.en", "train.en train.zh", "train.wrong.en train.right.en", "a.en b.en", "train.en1 train.en2"]
)
def test_ambiguous_file_names_of_one_language_are_refused(names, tmp_path):
    write_files(tmp_path, dict.fromkeys(names.split(), ENGLISH))
    with pytest.raises(UserError, match="both en.*train.src and train.tgt"):
        open_corpus(tmp_path, src="en", tgt="en")


@pytest.mark.parametrize(
    ("src", "sources", "tgt", "targets"),
    [("en", UNGRAMMATICAL, "en", ENGLISH), ("zh", MANDARIN, "nan", HOKKIEN), ("en", ENGLISH, "yue", JYUTPING)],
    ids=["en-en", "zh-nan", "en-jyutping"],
)
def test_a_run_trains_resumes_and_translates(src, sources, tgt, targets, tmp_path):
    path, run_directory = write_table(tmp_path, [("source", "target"), *zip(sources, targets)]), tmp_path / "run"
    train(path, run_directory, src=src, tgt=tgt, epochs=1, **SMALL | {"max_tokens": 64, "dropout": 0})
    train(path, run_directory, resume=True, epochs=30)
    assert json.loads((run_directory / "settings.json").read_text())["settings"]["epochs"] == 30
    translations = Translator.load(run_directory).translate(sources)
    assert sum(map(str.__eq__, translations, targets)) > len(targets) / 2


def test_files_beside_a_table_keep_their_scripts_apart(tmp_path):
    write_pairs(tmp_path / "train.tsv", zip(SIMPLIFIED, MANDARIN), "zh-Hans", "zh-Hant")
    write_files(tmp_path, {"valid.zh-Hans": SIMPLIFIED[-1:], "valid.zh-Hant": MANDARIN[-1:], "test.zh-Hant": ["書"]})
    corpus = open_corpus(tmp_path, src="zh-Hans", tgt="zh-Hant")
    assert list(corpus.pairs("valid")) == [(SIMPLIFIED[-1], MANDARIN[-1])] and corpus.unlabelled() is None
