"""Which columns, sheets and direction a table is read in, what is logged, and the limits on its size."""

import datetime
import gzip
import io
import json
import logging
import os
import re
import subprocess
import sys
import threading
import tracemalloc
import zipfile
from decimal import Decimal

import openpyxl
import pandas as pd
import pytest
from test_files import HEADED, PAIRS, RECORDS, delimited, joined, read, save, tmx, workbook  # noqa: F401

from hw5lib.data.corpus import open_corpus
from hw5lib.data.io import workbooks
from hw5lib.data.io.lines import MAX_LINE_LENGTH, DecodingError, File, read_lines
from hw5lib.data.sentences import find_sentence_column, open_table, read_sentences
from hw5lib.errors import UserError

# ruff: noqa: F811 (the fixture `save` is imported)
WORD_PAIRS = [("Hund", "chien"), ("Katze", "chat"), ("Haus", "maison")]


@pytest.mark.parametrize("form", ["file", "DataFrame", "list"])
def test_language_columns_give_the_languages_and_the_direction(form, save):
    header = ("target_lang", "source_lang", "source", "target")
    rows = [("French", "German", *pair) for pair in WORD_PAIRS]
    data = {"file": save("a.csv", delimited([header, *rows])), "DataFrame": pd.DataFrame(rows, columns=header)}
    corpus = open_corpus(data.get(form, [header, *rows]))
    assert (corpus.src, corpus.tgt, list(corpus.pairs())) == ("de", "fr", WORD_PAIRS)
    assert read(data.get(form, [header, *rows]), src="fr", tgt="de") == [pair[::-1] for pair in WORD_PAIRS]


def test_language_columns_in_memory_are_no_header_and_must_agree():
    rows = [("de", "fr", *pair) for pair in WORD_PAIRS]
    assert read(rows, src="de") == WORD_PAIRS
    with pytest.raises(UserError, match="item 3: column 1 has the language 'fr'"):
        read([*rows, ("fr", "de", "eau", "Wasser")], src="de")


def test_a_labelled_column_may_hold_any_language_code(save):
    rows = [("lang1", "lang2", "text1", "text2"), *(("xh", "sw", *pair) for pair in WORD_PAIRS)]
    assert read(save("a.tsv", joined(rows)), src="sw") == [pair[::-1] for pair in WORD_PAIRS]
    with pytest.raises(UserError, match="no sides in 'zu'"):
        read(save("a.tsv", joined(rows)), src="xh", tgt="zu")


@pytest.mark.parametrize(
    "first_pair", [("Hello", "你好"), ("English", "英文"), ("Chinese.", "中國人。"), ("1", "1"), ("Lesson 1", "第1課")]
)
def test_a_first_pair_is_not_taken_for_a_header(first_pair, save):
    pairs = [first_pair, ("It rains.", "下雨了。"), ("I am here.", "我在這裡。"), ("Come in.", "請進。")]
    assert read(save("a.tsv", joined(pairs)), src="en", tgt="zh") == pairs


def test_a_list_of_language_names_is_text(save):
    pairs = [("French", "法文"), ("German", "德文"), ("Japanese", "日文")]
    assert read(save("a.csv", delimited((index, *pair) for index, pair in enumerate(pairs)))) == pairs


def test_numbers_select_positions_under_a_header_of_numbers(save):
    path = save("a.csv", delimited([("", 0, 1), *((index, *pair) for index, pair in enumerate(PAIRS))]))
    assert read(path, columns="3,2") == [pair[::-1] for pair in PAIRS]


def test_format_1_reads_what_it_read(save):
    for header in ("英文句子", "中文句子"), ("0", "1"):
        assert read(save("a.csv", delimited([header, *PAIRS])), cleaning_version=1) == [header, *PAIRS]
    assert read(save("a.xlsx", workbook(HEADED[:4], PAIRS[3:])), cleaning_version=1) == PAIRS[:3]


@pytest.mark.parametrize("short_row_count", [0, 200, 5000])
def test_the_english_column_is_found_below_short_rows(short_row_count, save):
    pairs = [("cat", "chat"), ("dog", "chien")] * (short_row_count // 2)
    pairs += [("You and the cat.", "Toi et le chat."), ("What is that?", "Qu'est-ce que c'est ?")]
    path = save("a.tsv", joined(pairs))
    assert list(open_corpus(path, src="en", tgt="fr").parts["train"].read()) == pairs
    assert list(open_corpus(path, src="fr", tgt="en").parts["train"].read()) == [pair[::-1] for pair in pairs]


def test_a_file_that_never_shows_its_english_column_is_refused(save):
    path = save("a.tsv", "cat\tchat\ndog\tchien\n")
    with pytest.raises(UserError, match="cannot tell which column is English.*--columns"):
        read(path, src="fr", tgt="en")
    assert read(path, src="fr", tgt="en", columns="2,1") == [("chat", "cat"), ("chien", "dog")]


@pytest.mark.parametrize(
    "lines",
    [
        ["One.", "", "Two\tthree.", "Four."],
        ["\tOne.", "", "\tTwo.", "\t\tThree."],
        ["1.\tOne.", "2.\tTwo.", "3.\tThree."],
        ["Note\tOne.", "Note\tTwo.", "Note\tThree."],
        ['"One,', "```", 'two."', "|---|"],
        [],
    ],
)
def test_text_with_tabs_is_plain_lines_for_every_command(lines, save):
    path = save("a.txt", "".join(line + "\n" for line in lines))
    assert open_table(path) is None and list(read_sentences(path, "en")) == lines
    with pytest.raises(UserError):
        read(path, src="en", tgt="de")


def test_a_column_can_be_chosen_in_any_tab_separated_text(save):
    assert list(read_sentences(save("a.txt", "1\tOne.\n2\tTwo.\n"), column="2")) == ["One.", "Two."]
    with pytest.raises(UserError, match="--column needs a table"):
        list(read_sentences(save("a.txt", "One.\n"), column="1"))


def test_standard_input_is_a_table_if_a_column_is_given():
    code = "from hw5lib.data.sentences import *\nprint(list(read_sentences('-', column='en')))"
    output = subprocess.check_output([sys.executable, "-c", code], input=b'de\ten\nJa\t"Yes, ""Tom"""\n')
    assert output.strip() == b"""['Yes, "Tom"']"""


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
@pytest.mark.parametrize("name", ["a.csv", "a.tsv", "a.xlsx", "a.json", "a.tmx"])
def test_a_pipe_is_read_once(name, tmp_path):
    texts = {"a.csv": delimited(HEADED), "a.tsv": delimited(HEADED, "\t"), "a.json": json.dumps(RECORDS)}
    content = {"a.xlsx": workbook(HEADED), "a.tmx": tmx(RECORDS)}.get(name) or texts[name].encode()
    os.mkfifo(tmp_path / name)
    threading.Thread(target=(tmp_path / name).write_bytes, args=[content], daemon=True).start()
    assert list(read_sentences(tmp_path / name, "zh")) == [zh for _, zh in PAIRS]


@pytest.mark.parametrize("name", ["a.csv", "a.tsv", "a.xlsx"])
def test_a_file_is_opened_once_to_find_its_columns(name, save, monkeypatch):
    path = save(name, workbook(HEADED, HEADED) if name == "a.xlsx" else delimited(HEADED, "\t"))
    opened, open_file = [], File.open
    monkeypatch.setattr(File, "open", lambda file: opened.append(file) or open_file(file))
    assert find_sentence_column(open_table(path), "zh") == 1 and len(opened) == 1


def test_a_first_quote_far_into_a_tsv(save):
    rows = [("en", "zh"), *[("Yes.", "是。")] * 100_500, ('A 12" record', "兩\n行")]
    assert list(open_table(save("a.tsv", delimited(rows, "\t"))).read(0, 1)) == rows[1:]


def test_json_records_that_span_blocks(save):
    records = [{"en": f"Number {index}. " * 20, "zh": "是"} for index in range(3000)]
    for text in json.dumps(records), json.dumps(records, indent=1):
        assert list(read_sentences(save("a.json", text), "en")) == [record["en"] for record in records]
    assert list(read_sentences(save("a.json", '["Yes.", "No."]'))) == ["Yes.", "No."]


def test_tmx_with_inline_tags_and_three_languages(save):
    english = 'A <bpt i="1">&lt;b&gt;</bpt>big<ept i="1">&lt;/b&gt;</ept> <hi>dog</hi><ph>{1}</ph><!-- x --> &amp; I'
    path = save("a.tmx", tmx([{"en-US": english, "sv-SE": "hund", "zh-TW": "狗"}, {"zh-TW": "貓", "en-US": "cat"}]))
    assert read(path, src="en", tgt="zh") == [("A big dog & I", "狗"), ("cat", "貓")]
    assert read(path, src="sv", tgt="en") == [("hund", "A big dog & I"), ("", "cat")]


def test_tmx_loads_no_external_entity(save):
    doctype = f'<!DOCTYPE tmx [<!ENTITY a SYSTEM "{save("other.txt", "Other text").as_uri()}">]>'
    with pytest.raises(UserError, match="line 3: replace the entity &a;"):
        read(save("a.tmx", tmx([{"en": "&a;", "zh": "是"}], doctype=doctype)))


@pytest.mark.parametrize("name", ["a.po", "a.POT", "a.xliff", "a.sdlxliff", "a.xlf.gz"])
def test_po_and_xliff_are_not_read_as_lines(name, save):
    with pytest.raises(UserError, match="(PO|XLIFF) files are not supported"):
        list(read_sentences(save(name, "text\n")))


def test_what_was_read_is_logged_once_and_without_sentences(save, caplog):
    rows = [["Week 1"], ("id", "English", "中文"), *((index, *pair) for index, pair in enumerate(PAIRS))]
    path = save("a.xlsx", workbook(rows, [["Read me"]], rows))
    with caplog.at_level(logging.INFO, "hw5lib"):
        corpus = open_corpus(path)
        assert list(corpus.pairs()) == list(corpus.pairs()) == PAIRS * 2
    assert caplog.messages == [
        f"{path}: reading column(s) 2 (english), 3 (中文); of sheet(s) Sheet1, Sheet3; under a header; "
        "left out column(s) 1; left out sheet(s) Sheet2; left out title line(s) 1"
    ]


def test_a_hidden_sheet_is_not_read(tmp_path):
    book = openpyxl.load_workbook(io.BytesIO(workbook(HEADED, PAIRS)))
    book["Sheet2"].sheet_state = "hidden"
    book.save(tmp_path / "a.xlsx")
    assert read(tmp_path / "a.xlsx") == PAIRS


def test_whole_rows_keep_their_original_values(save):
    day = datetime.datetime(2020, 1, 2)
    table = open_table(save("a.xlsx", workbook([["Week 1"], ("Day ", "No.", "English"), (day, 7, "Yes.")])), "en")
    ((number, cells),) = table.read_rows(find_sentence_column(table, "en", "english"))
    assert (number, cells[0].value, cells[1].value, cells[2]) == (3, day, 7, "Yes.")
    table = open_table(save("a.jsonl", '{"Tags": ["a"], "p": 1.50, "translation": {"EN": "Yes."}}'), "en")
    ((_, cells),) = table.read_rows(0)
    assert table.header == ["EN", "Tags", "p"] and (cells[1].value, cells[2].value) == (["a"], Decimal("1.50"))
    table = open_table(save("a.csv", "Week 1\nEnglish ,ZH\nYes.,是。\n"))
    assert (table.titles, table.header) == ([(1, ["Week 1"])], ["English ", "ZH"])


def test_a_decoding_error_has_its_cause_without_the_advice(save):
    path = save("a.txt", b"Yes\ncaf\xe9\n")
    with pytest.raises(DecodingError) as error:
        list(read_sentences(path))
    assert error.value.cause == f"{path}, line 2: this is not utf-8 text"


ENDLESS_CELL_PREFIXES = {
    "a.txt": "One.\n",
    "a.tsv": "en\tzh\n",
    "a.csv": 'en,zh\n"',
    "a.jsonl": '{"en": "Yes"}\n{"en": "',
    "a.json": '[{"en": "Yes"},\n{"en": "',
    "a.tmx": '<tmx><body>\n<tu><tuv xml:lang="en"><seg>',
}


@pytest.mark.parametrize("name", ENDLESS_CELL_PREFIXES)
def test_an_endless_cell_is_refused_in_bounded_memory(name, save):
    content = gzip.compress(ENDLESS_CELL_PREFIXES[name].encode()) + gzip.compress(b"a" * 10_000_000) * 200
    path = save(name + ".gz", content)
    tracemalloc.start()
    try:
        with pytest.raises(UserError, match=f"{name}.gz, line 2: "):
            list(read_sentences(path, "en"))
        assert tracemalloc.get_traced_memory()[1] < 10 * MAX_LINE_LENGTH
    finally:
        tracemalloc.stop()


def test_the_longest_line_is_read(save):
    assert [len(line) for line in read_lines(save("a.txt", "a" * MAX_LINE_LENGTH + "\nb"))] == [MAX_LINE_LENGTH, 1]


def test_an_unclosed_quote_is_refused_before_the_end_of_the_file(save):
    with pytest.raises(UserError, match="line 3: field larger than field limit"):
        read(save("a.csv", 'en,zh\nYes,是\n"No,不\n' + "Yes,是\n" * 50_000))


def replace_in_workbook(content, pattern, replacement):
    result = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(content)) as old, zipfile.ZipFile(result, "w", zipfile.ZIP_DEFLATED) as new:
        for name in old.namelist():
            new.writestr(name, re.sub(pattern, replacement, old.read(name).decode()))
    return result.getvalue()


def test_a_workbook_that_inflates_hugely_is_refused(save):
    with pytest.raises(UserError, match="a.xlsx unzips to more than the limit"):
        read(save("a.xlsx", replace_in_workbook(workbook(HEADED), "Hello, world", "a" * 21_000_000)))


def test_a_far_away_last_cell(save, monkeypatch):
    book, content = openpyxl.load_workbook(io.BytesIO(workbook(HEADED))), io.BytesIO()
    book["Sheet1"]["XFD1048576"].number_format = "@"
    book.save(content)
    assert read(save("a.xlsx", content.getvalue())) == PAIRS
    monkeypatch.setattr(workbooks, "MAX_WORKBOOK_CELLS", 1000)
    with pytest.raises(UserError, match=r"sheet Sheet1, line \d+: over 1,000 cells"):
        read(save("a.xlsx", content.getvalue()))


def test_a_long_cell_in_a_workbook_is_refused(save):
    content = replace_in_workbook(workbook(HEADED), "Hello, world", "a" * (MAX_LINE_LENGTH + 1))
    with pytest.raises(UserError, match="a.xlsx, line 2: a cell is longer"):
        read(save("a.xlsx", content))


def test_a_csv_named_tsv_is_not_one_column_of_sentences(save):
    with pytest.raises(UserError, match="rename it to .csv"):
        list(read_sentences(save("a.tsv", delimited(HEADED)), "en"))


def test_a_first_pair_of_numbers_is_kept(save):
    pairs = [("2020", "2020"), *PAIRS]
    assert read(save("a.csv", delimited((index, *pair) for index, pair in enumerate(pairs)))) == pairs


@pytest.mark.parametrize("content", [
    {"en": {"0": "Yes", "1": "No", "2": "Go"}, "zh": {"0": "是", "1": "不", "2": "走"}},
    {"version": "1", "data": [{"en": "Yes", "zh": "是"}] * 3},
    {f"Sentence {index}": "句子" for index in range(30)},
], ids=["columns", "wrapped", "mapping"])
def test_one_json_object_is_refused_for_that_cause(content, save):
    with pytest.raises(UserError, match="is one JSON object, expected"):
        read(save("a.json", json.dumps(content, indent=1)))
