"""Files as people save them: each gives the pairs of the clean file, or one line that names the cause."""

import csv
import datetime
import gzip
import io
import json
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

import openpyxl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hw5lib.data.corpus import open_corpus
from hw5lib.data.io.lines import read_lines
from hw5lib.data.phrases import phrases
from hw5lib.data.sentences import read_sentences
from hw5lib.data.tables import write_pairs
from hw5lib.errors import UserError
from hw5lib.settings import Settings

PAIRS = [
    ("Hello, world.", "你好，世界。"),
    ("None", "無"),
    ("NA", "不適用"),
    ("007", "007"),
    ("1-2", "一到二"),
    ('A 12" record', "十二吋唱片"),
    ("It costs $5; really.", "真的要五元。"),
    ('"Go," she said.', "她說：「走。」"),
]
HEADED = [("en", "zh"), *PAIRS]


def delimited(rows, separator=",", **options):
    text = io.StringIO()
    csv.writer(text, delimiter=separator, **options).writerows(rows)
    return text.getvalue()


def joined(rows, end="\n"):
    return "".join("\t".join(row) + end for row in rows)


def workbook(*sheets):
    book, content = openpyxl.Workbook(), io.BytesIO()
    for rows in sheets:
        sheet = book.create_sheet()
        for row in rows:
            sheet.append(row)
    book.save(content)
    return content.getvalue()


def json_lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)


def tmx(units, encoding="utf-8", doctype=""):
    variant = '<tuv xml:lang="{}"><seg>{}</seg></tuv>'
    body = "".join(f"<tu>{''.join(variant.format(*item) for item in unit.items())}</tu>\n" for unit in units)
    declaration = f'<?xml version="1.0" encoding="{encoding}"?>{doctype}'
    return f'{declaration}\n<tmx version="1.4"><header/><body>\n{body}</body></tmx>'.encode(encoding)


def markdown(rows):
    header, *lines = (f"| {' | '.join(row)} |\n" for row in rows)
    return header + "|:---|---:|\n" + "".join(lines)


@pytest.fixture
def save(tmp_path):
    def save(name, content):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return save


def read(path, **options):
    return list(open_corpus(path, Settings(**options)).pairs())


UNTIDY = [["Week 1"], [], ["ID", "Chinese (Traditional) ", "Notes", "ENGLISH"]]
UNTIDY += [row for i, (en, zh) in enumerate(PAIRS) for row in ([i, zh, "checked", en], ["", "", "", ""])]
RECORDS = [{"en": en, "zh": zh} for en, zh in PAIRS]
INDEXED = [(index, *pair) for index, pair in enumerate(PAIRS)]
FORMS = {
    "script.tsv": joined(HEADED),
    "bare.tsv": joined(PAIRS),
    "windows.TSV": "\ufeff" + joined(HEADED, "\r\n").rstrip(),
    "mac.tsv": joined(HEADED, "\r"),
    "spreadsheet.tsv": delimited(HEADED, "\t"),
    "all-quoted.tsv": delimited(HEADED, "\t", quoting=csv.QUOTE_ALL),
    "chinese-first.tsv": joined(pair[::-1] for pair in PAIRS),
    "numbered.tsv": joined((str(i), *pair) for i, pair in enumerate(PAIRS)),
    "titled.tsv": "Week 1\n\n" + joined(PAIRS),
    "commas.csv": delimited(HEADED),
    "bare.csv": delimited(PAIRS),
    "semicolons.csv": "sep=;\n" + delimited(PAIRS, ";"),
    "tabs.csv": delimited(HEADED, "\t"),
    "roles.csv": delimited([("Source", "Target"), *PAIRS]),
    "suffixed.csv": delimited([("text_en", "text_zh_TW"), *PAIRS]),
    "untidy.csv": delimited(UNTIDY, ";"),
    "zipped.csv.gz": gzip.compress(delimited(HEADED).encode()),
    "unzipped-by-a-browser.csv.gz": delimited(HEADED),
    "plain.jsonl": json_lines({"id": 1, "EN": en, "zh": zh} for en, zh in PAIRS) + "\n",
    "nested.jsonl": json_lines({"translation": {"zh": zh, "en": en}} for en, zh in PAIRS),
    "untidy.xlsx": workbook(UNTIDY),
    "bare.xlsx": workbook(PAIRS),
    "with-notes.xlsx": workbook([["Read me"]], HEADED),
    "zipped.xlsx.gz": gzip.compress(workbook(HEADED)),
    "two-sheets.xlsx": workbook(HEADED[:4], [["Read me"]], [["Week 2"], ("EN", "ZH"), *PAIRS[3:]]),
    "tabs.txt": joined(PAIRS),
    "tabs-with-header.txt": joined(HEADED, "\r\n"),
    "chinese-labels.csv": delimited([("英文句子", "中文句子"), *PAIRS]),
    "chinese-roles.csv": delimited([("英文原文", "中文翻译"), *PAIRS]),
    "simplified-roles.csv": delimited([("原文", "翻译"), *PAIRS]),
    "camel-case.csv": delimited([("EnglishText", "ChineseText"), *PAIRS]),
    "pandas.csv": delimited([("", 0, 1), *INDEXED]),
    "pandas-twice.csv": delimited([("", "Unnamed: 0", 0, 1), *((row[0], *row) for row in INDEXED)]),
    "pandas-without-index.csv": delimited([(0, 1), *PAIRS]),
    "pandas.xlsx": workbook([(None, 0, 1), *INDEXED]),
    "power-query.csv": delimited([("Column1", "Column2"), *PAIRS]),
    "titled-index.csv": delimited([["Week 1"], ("", "Front", "Back"), *INDEXED]),
    "labelled-index.csv": delimited([("No.", "Front", "Back"), *INDEXED]),
    "identifiers.tsv": joined((f"doc-{index}", "news", en, zh) for index, en, zh in INDEXED),
    "codes.csv": delimited([("sourceLang", "targetLang", "sourceString", "targetString")])
    + delimited(("en", "zh", *pair) for pair in PAIRS),
    "bare-codes.tsv": joined(("en-US", "zh-TW", *pair) for pair in PAIRS),
    "bare-names.tsv": joined(("Chinese", zh, "English", en) for en, zh in PAIRS),
    "fenced.csv": "```csv\n" + delimited(HEADED) + "```\n",
    "fenced.txt": "```\n" + joined(PAIRS) + "```",
    "pipes.md": "```markdown\n" + markdown([("English", "中文"), *PAIRS]) + "```\n",
    "pipes.csv": markdown(PAIRS),
    "indented.json": "\ufeff" + json.dumps(RECORDS, indent=1).replace("\n", "\r\n"),
    "nested.json": json.dumps([{"id": "a", "translation": record} for record in RECORDS]),
    "fenced.json": f"```json\n{json.dumps(RECORDS)}\n```\n",
    "array.jsonl": json.dumps(RECORDS),
    "lists.json": json.dumps(PAIRS),
    "lines.json": json_lines(RECORDS),
    "regions.tmx": tmx({"zh-TW": zh, "EN-US": en} for en, zh in PAIRS),
    "utf-16.tmx": tmx(RECORDS, "utf-16", '<!DOCTYPE tmx SYSTEM "tmx14.dtd">'),
    "big5.tmx.gz": gzip.compress(tmx(RECORDS, "big5")),
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_same_text(name, save):
    path = save(name, FORMS[name])
    assert read(path) == PAIRS
    assert read(path, src="zh", tgt="en") == [pair[::-1] for pair in PAIRS]
    assert list(zip(read_sentences(path, "en"), read_sentences(path, "zh"), strict=True)) == PAIRS


REFUSED = {
    "unquoted.csv": ("en,zh\nYes,是\nHello, you,你好\n", "line 3: 3 cells where 2"),
    "unclosed.csv": ('en,zh\nYes,是\n"Wait,等等\nNo,不\n', "line 3: .*must close"),
    "tab.tsv": ("en\tzh\nYes\t是\nHello\tyou\t你好\n", "line 3: 3 cells"),
    "commas.tsv": ("en,zh\nYes,是\n", "only one column"),
    "swapped.tsv": (joined([("zh", "en"), *PAIRS]), "look swapped"),
    "swapped-german.tsv": ("en\tde\n" + "Der Hund und die Katze\tThe dog and the cat\n" * 3, "look swapped"),
    "three.tsv": (joined((*pair, f"by {name}") for pair, name in zip(PAIRS, "ABCDEFGH")), "--columns"),
    "unknown-labels.csv": (delimited([("Front", "Back"), *PAIRS]), "'Back' may be a header.*--columns"),
    "unknown-languages.tsv": ("Hund\tchien\n", "--src and --tgt"),
    "three-languages.tsv": ("en\tde\tfr\ndog\tHund\tchien\n", "--src and --tgt"),
    "broken.jsonl": ('{"en": "Yes", "zh": "是"}\n{"en": \n', "line 2: .*JSON"),
    "list.jsonl": ('{"en": ["Yes"], "zh": "是"}\n', "line 1: .*not a string"),
    "half.jsonl": ('{"en": "\\ud83d", "zh": "是"}\n', "line 1: .*half of a character"),
    "date.xlsx": (workbook([*HEADED, (datetime.date(2020, 1, 2), "一到二")]), "line 10: .*date"),
    "error.xlsx": (workbook([*HEADED, ("#NAME?", "等於")]), "line 10: .*error"),
    "formula.xlsx": (workbook([*HEADED, ("=1+1", "等於二")]), "line 10: .*formula with no saved value"),
    "sheets.xlsx": (workbook(HEADED, PAIRS), r"several sheets \(Sheet1, Sheet2\)"),
    "cut.xlsx": (workbook(HEADED)[:-100], "damaged"),
    "cut.tsv.gz": (gzip.compress(joined(HEADED).encode())[:-10], "cut short"),
    "notes.xlsx": (workbook(HEADED, [("Front", "Back"), *PAIRS]), "several sheets"),
    "second-sheet.xlsx": (workbook(HEADED, [*HEADED, ("#N/A", "無")]), "sheet Sheet2, line 10"),
    "chinese-labels.csv": (delimited([("題目", "答案"), *PAIRS]), "'題目' may be a header"),
    "labels.tsv": ("Question\tAnswer\n" + "The dog runs.\tDer Hund rennt.\n" * 3, "'Question' may be a header"),
    "tag.tsv": (joined(("news", zh) for _, zh in PAIRS), "two columns of sentences"),
    "codes.tsv": (joined(("en", zh) for _, zh in PAIRS), "two columns of sentences"),
    "directions.tsv": ("en\tzh\tYes.\t是。\n" * 300 + "zh\ten\t不。\tNo.\n", "line 301: .*'zh', but 'en'"),
    "languages.tsv": ("en\tzh\tYes.\t是。\nen\tde\tNo.\tNein.\n", "line 2: .*'de', but 'zh'"),
    "prose.txt": ("One.\nTwo.\t二。\nThree.\n", "only one column"),
    "cut.json": (json.dumps(RECORDS[:2], indent=0)[:-1], "line 10: .*JSON"),
    "broken.json": ('[\n{"en": "Yes", "zh": "是"},\n{"en": No}]', "line 3: .*JSON"),
    "cut.tmx": (tmx(RECORDS)[:-20], "line 10: invalid TMX"),
    "entity.tmx": (tmx([{"en": "&a;", "zh": "是"}], doctype='<!DOCTYPE tmx [<!ENTITY a "Yes">]>'), "line 3: .*&a;"),
    "messages.po": ('msgid "Yes"\nmsgstr "是"\n', "PO files are not supported"),
    "messages.xlf": ("<xliff/>", "XLIFF files are not supported"),
    "empty.csv": ("", "no sentence pairs"),
    "header.csv": ("en,zh\n", "no training pairs"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_refusal_names_the_file_and_the_cause(name, save):
    content, cause = REFUSED[name]
    with pytest.raises(UserError, match=f"{name}.*{cause}") as error:
        read(save(name, content))
    assert "\n" not in str(error.value)


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-16-be", "big5", "gbk"])
@pytest.mark.parametrize("name", ["pairs.tsv", "pairs.csv", "pairs.txt"])
def test_other_encodings_are_refused_until_named(name, encoding, save):
    path = save(name, joined(phrases(30)).encode(encoding))
    with pytest.raises(UserError, match="line 1: .*--encoding"):
        read(path)
    assert read(path, encoding=encoding) == phrases(30)


def test_encoding_faults_far_into_a_file_or_hidden_by_valid_bytes(save):
    with pytest.raises(UserError, match="line 9001: .*--encoding"):
        list(read_lines(save("late.txt", b"some text\n" * 9000 + "café\n".encode("cp1252"))))
    with pytest.raises(UserError, match="--encoding"):
        list(read_lines(save("ascii.txt", "Hello\n".encode("utf-16-le"))))
    with pytest.raises(UserError, match="zh side is not Chinese.*--encoding"):
        read(save("pairs.tsv", joined([("en", "zh"), *phrases(30)]).encode("big5")), encoding="latin-1")


@pytest.mark.parametrize(
    "rows",
    [
        [('"Wait.', "等等。"), ("Yes.", "是。"), ('I am coming."', "我來了。")],
        [("Wait.", '"等等。'), ('Coming."', "來了。")],
        [("Wait.", '"等等。'), ("Coming.", '來了。"')],
        [('"Hello."', "「你好。」"), ("Yes.", "是。")],
    ],
)
def test_quotes_in_a_scripts_tsv_are_text(rows, save):
    assert read(save("pairs.tsv", joined(rows))) == rows


@pytest.mark.parametrize("name", ["a.csv", "a.tsv", "a.xlsx"])
def test_a_cell_may_hold_a_line_break(name, save):
    rows = [("id", "en", "zh"), ("1", "Two\nlines", "兩\n\n行"), ("2", "Yes", "是")]
    path = save(name, workbook(rows) if name == "a.xlsx" else delimited(rows, "," if name == "a.csv" else "\t"))
    assert read(path) == [row[1:] for row in rows[1:]]
    assert list(read_sentences(path, "zh")) == ["兩 行", "是"]


def test_a_formula_gives_its_saved_result(tmp_path):
    rows = [("en", "zh", "length"), ("Yes", "=A1", "=LEN(A2)"), ("No", "不"), ("Later", "=A2")]
    with zipfile.ZipFile(io.BytesIO(workbook(rows))) as old, zipfile.ZipFile(tmp_path / "a.xlsx", "w") as new:
        for name in old.namelist():  # openpyxl computes nothing, so put in the results as a spreadsheet would
            xml = old.read(name).decode().replace("><f>A1</f>", ' t="str"><f>A1</f><v>是</v>')
            new.writestr(name, xml.replace("><f>A2</f>", ' t="str"><f>A2</f><v></v>'))
    assert read(tmp_path / "a.xlsx") == [("Yes", "是"), ("No", "不"), ("Later", "")]


def test_a_provenance_column_is_not_taken_for_the_source(save):
    header = ("Source", "English", "Translation")
    assert read(save("a.csv", delimited([header, *(("a book", *pair) for pair in PAIRS)]))) == PAIRS
    path = save("a.csv", delimited([header, *((f"book {index}", *pair) for index, pair in enumerate(PAIRS))]))
    with pytest.raises(UserError, match="--columns"):
        read(path)
    assert read(path, columns="English,Translation") == PAIRS


def test_columns_by_label_or_number(save):
    path = save("cards.csv", delimited([["Deck"], ["Back", "Tag", "Front"], *([zh, "new", en] for en, zh in PAIRS)]))
    assert read(path, columns="front, BACK") == read(path, columns="Front,1") == PAIRS
    assert read(path, columns="Back,Front") == read(path, columns="Front,Back", src="zh") == [p[::-1] for p in PAIRS]
    assert list(read_sentences(path, column="Front")) == [en for en, _ in PAIRS]
    causes = {"Front": "two columns", "Front,Front": "two columns", "Front,4": "column '4'", "Front,Side": "'side'"}
    for columns, cause in causes.items():
        with pytest.raises(UserError, match=cause):
            read(path, columns=columns)


def test_any_language_pair(save):
    path = save("a.tsv", "xh\tsw\nMolo\tHabari\n")
    assert read(path, src="sw", tgt="xh") == [("Habari", "Molo")]
    assert list(read_sentences(path, "sw")) == ["Habari"]
    assert read(save("b.tsv", "Swahili\tEnglish\nHabari\tHello\n"), src="en", tgt="sw") == [("Hello", "Habari")]
    assert read(save("c.tsv", "Hund\tchien\n"), src="de", tgt="fr") == [("Hund", "chien")]


def test_an_empty_cell_shifts_nothing(save):
    path = save("a.csv", "One,\nTwo,二\n,三\nFour\nFive,五\n")
    assert read(path) == [("One", ""), ("Two", "二"), ("", "三"), ("Four", ""), ("Five", "五")]
    assert list(read_sentences(path, "zh")) == ["", "二", "三", "", "五"]


def test_sentences_from_one_column(save):
    sentences = [en for en, _ in PAIRS]
    for rows in (sentences, ["English", *sentences], ["Sentence", *sentences]):
        path = save("one.csv", delimited([row] for row in rows))
        assert list(read_sentences(path)) == list(read_sentences(path, "en")) == sentences
    assert list(read_sentences(save("one.txt", "en\n\na,b\tc\n"), "en")) == ["en", "", "a,b\tc"]
    with pytest.raises(UserError, match="line 2: 2 cells"):
        list(read_sentences(save("typed.csv", "Yes.\nWell, no.\nMaybe.\nSure.\n"), "en"))
    with pytest.raises(UserError, match="look swapped"):
        list(read_sentences(save("swapped.tsv", joined([("zh", "en"), *PAIRS])), "zh"))


AWKWARD = st.text(st.sampled_from(list("\"'=-+@,; \t\r\n\u2028\x85\ufeffa1字")) | st.characters(codec="utf-8"))


@pytest.mark.parametrize("name", ["a.tsv", "a.csv", "a.jsonl", "a.tsv.gz"])
@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(pairs=st.lists(st.tuples(AWKWARD, AWKWARD).filter(lambda pair: "".join(pair).strip()), max_size=4))
def test_written_pairs_come_back_exactly(name, pairs):
    pairs = [("Hund", "chien"), *pairs]
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, name)
        try:
            write_pairs(path, iter(pairs), "de", "fr")
        except UserError:
            texts = ["".join(pair) for pair in pairs]
            has_tab_and_newline = any("\t" in text and set("\r\n") & set(text) for text in texts)
            assert name != "a.jsonl" and "\0" in "".join(texts) or ".tsv" in name and has_tab_and_newline
            assert not list(Path(folder).iterdir())
        else:
            assert read(path, src="de", tgt="fr") == pairs


@pytest.mark.parametrize(("name", "separator"), [("a.csv", ","), ("a.tsv", "\t")])
def test_a_spreadsheet_sees_no_formula(name, separator, tmp_path):
    write_pairs(tmp_path / name, [("=1+1", "+1"), ("-5", "@home"), (" =A1", '=LEN("a")')], "en", "zh")
    with (tmp_path / name).open(encoding="utf-8-sig", newline="") as file:
        _, *rows = csv.reader(file, delimiter=separator)
    assert [cell[0] for row in rows for cell in row] == ["'"] * 6


def test_standard_input_yields_each_line_as_it_is_typed():
    code = "from hw5lib.data.sentences import *\nfor line in read_sentences('-'): print(ascii(line), flush=True)"
    with subprocess.Popen([sys.executable, "-c", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
        for typed, expected in [("\ufeff你\r\n", "你"), ("\n", ""), ("a\n", "a")]:
            child.stdin.write(typed.encode())
            child.stdin.flush()
            assert child.stdout.readline().decode().strip() == ascii(expected)
    assert child.returncode == 0


def test_readers_import_nothing_heavy():
    heavy = {"torch", "fastai", "numpy", "pandas", "openpyxl", "lxml", "opencc", "tqdm"}
    code = (
        "import sys, hw5lib.data.corpus, hw5lib.data.sentences; hw5lib.data.corpus.open_corpus([('Yes.', '是。')]); "
        f"assert not {heavy} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
