"""Translating a table keeps its other columns, and text stays text."""

import csv
import datetime
import json
from pathlib import Path

import openpyxl
import pytest
from openpyxl.styles import Font

from hw5lib.cli import run
from hw5lib.data.corpus import open_corpus
from hw5lib.data.io.lines import File
from hw5lib.data.io.rows import open_sheets
from hw5lib.data.phrases import phrases
from hw5lib.data.sentences import open_table
from hw5lib.data.tables import write_pairs
from hw5lib.errors import UserError
from hw5lib.text.tables import translate_table
from hw5lib.translate import Translator

MODEL = Path(__file__).parent / "format-1" / "transformer"
SUFFIXES = ["tsv", "csv", "jsonl", "json", "xlsx", "csv.gz"]


@pytest.fixture(autouse=True)
def enter_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def translate_file(name, output, content=None, src="en", tgt="de", column=""):
    "Translate into capitals, and return the rows of the first sheet of `output`."
    if content is not None:
        Path(name).write_text(content, encoding="utf-8")
    translate_table(open_table(name, src, column), output, lambda lines: [x.upper() for x in lines], src, tgt, column)
    return [cells for _, cells in next(iter(open_sheets(File(Path(output))).values()))()]


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_every_cell_is_kept(suffix):
    content = 'ID;English;Note\r\n007;"Two\nlines";=1+1\r\n;;\r\n008;=sum(a1);"a ""b"";c"\r\n009;;#N/A\r\n'
    assert translate_file("in.csv", f"out.{suffix}", content) == [
        ["ID", "English", "Note", "de"], ["007", "Two\nlines", "=1+1", "TWO LINES"],
        ["008", "=sum(a1)", 'a "b";c', "=SUM(A1)"],
        ["009", "", "#N/A", ""][: 3 if suffix == "xlsx" else 4],
    ]


@pytest.mark.parametrize("content, options, expected", [
    ("en,German,note\nHi there,,x\n", {}, [["en", "German", "note"], ["Hi there", "HI THERE", "x"]]),
    ("source,target\nHi there,\n", {}, [["source", "target"], ["Hi there", "HI THERE"]]),
    ("en,de\nHi,\nYes,Ja\n", {}, [["en", "de", "de (machine)"], ["Hi", "", "HI"], ["Yes", "Ja", "YES"]]),
    ("en,de,de (machine)\nYes,Ja,Jo\n", {},
     [["en", "de", "de (machine)", "de (machine 2)"], ["Yes", "Ja", "Jo", "YES"]]),
    ("1,Hi there.\n2,Go home.\n", {},
     [["column 1", "en", "de"], ["1", "Hi there.", "HI THERE."], ["2", "Go home.", "GO HOME."]]),
    ("id,en\n1,Hi\n", {"tgt": "en"}, [["id", "en", "target"], ["1", "Hi", "HI"]]),
    ("Week 1\n\nid,Front\n1,Hi\n", {"column": "Front"}, [["Week 1"], ["id", "Front", "de"], ["1", "Hi", "HI"]]),
    ("id,en\n", {}, [["id", "en", "de"]]),
], ids=["empty column", "roles", "references", "twice", "no header", "one language", "title", "no rows"])
def test_the_column_of_the_translations(content, options, expected):
    assert translate_file("in.csv", "out.csv", content, **options) == expected


def test_a_reference_far_down_is_not_overwritten():
    rows = translate_file("in.tsv", "out.tsv", "en\tde\n" + "Hi there\t\n" * 500 + "Yes\tJa\n")
    assert rows[-1] == ["Yes", "Ja", "YES"]


def test_a_spreadsheet_runs_no_cell_and_numbers_stay_numbers():
    content = "en,amount,note\n=a1,-5.5,@x\n+b1,-1e-3,-2+3\n"
    translate_file("in.csv", "out.csv", content)
    rows = list(csv.reader(Path("out.csv").read_text(encoding="utf-8-sig").splitlines()))
    assert rows[1:] == [["'=a1", "-5.5", "'@x", "'=A1"], ["'+b1", "-1e-3", "'-2+3", "'+B1"]]
    translate_file("in.csv", "out.xlsx")
    cells = [cell for row in openpyxl.load_workbook("out.xlsx").active.iter_rows(min_row=2) for cell in row]
    assert {cell.data_type for cell in cells} == {"s"} and [cell.value for cell in cells[:4:3]] == ["=a1", "=A1"]


@pytest.fixture
def workbook_path():
    workbook = openpyxl.Workbook()
    first, second, cover = workbook.active, workbook.create_sheet("More"), workbook.create_sheet("Cover")
    first.append(["Menu"])
    first.merge_cells("A1:F1")
    for row in ["English", "Date", "Share", "Double"], ["Tea", datetime.datetime(2020, 1, 2), 0.5, "=C3*2"], []:
        first.append(row)
    first.append(["=Coffee"])
    first["A5"].data_type, first["C3"].number_format, first["A2"].font = "s", "0%", Font(bold=True)
    for row in ["English", "Date", "Share", "Double"], ["Milk"]:
        second.append(row)
    cover.append(["Prices of this year"])
    workbook.save("in.xlsx")
    return "in.xlsx"


def test_a_workbook_keeps_its_sheets_types_formulas_and_formatting(workbook_path):
    translate_file(workbook_path, "out.xlsx")
    before, after = openpyxl.load_workbook(workbook_path), openpyxl.load_workbook("out.xlsx")
    for sheet in before:
        for cell in (cell for row in sheet.rows for cell in row if cell.value is not None):
            kept = after[sheet.title][cell.coordinate]
            assert (kept.value, kept.data_type, kept.number_format) == (cell.value, cell.data_type, cell.number_format)
    assert [cell.value for cell in after.active["E"]] == [None, "de", "TEA", None, "=COFFEE"]
    assert after.active["E5"].data_type == "s" and after.active["A2"].font.bold and after["More"]["E2"].value == "MILK"
    assert [str(merged) for merged in after.active.merged_cells] == ["A1:F1"]


def test_a_workbook_gives_its_values_to_other_formats(workbook_path):
    translate_file(workbook_path, "out.jsonl")
    records = [json.loads(line) for line in Path("out.jsonl").read_text().splitlines()]
    assert records[0] == {"English": "Tea", "Date": "2020-01-02 00:00:00", "Share": 0.5, "Double": "=C3*2", "de": "TEA"}
    assert [record["de"] for record in records] == ["TEA", "=COFFEE", "MILK"]


@pytest.mark.parametrize("output", ["out.xlsx", "out.csv"])
def test_a_cell_far_down_and_to_the_right_is_kept(output):
    workbook = openpyxl.Workbook()
    for row in [["id", "en"], *([index, "Hi"] for index in range(300)), [300, "Yes", "checked"]]:
        workbook.active.append(row)
    workbook.save("in.xlsx")
    assert translate_file("in.xlsx", output)[-1] == ["300", "Yes", "checked", "YES"]


def test_json_keeps_its_types_its_nesting_and_its_late_keys():
    records = [{"id": index, "translation": {"en": "Hi"}, "tags": ["a"], "score": None} for index in range(300)]
    records += [{}, {"translation": {"en": "Yes", "de": "Ja"}, "late": {"ok": True, "half": "\ud83d", "x": 1.5}}]
    rows = translate_file("in.json", "out.csv", json.dumps(records))
    assert dict(zip(rows[0], rows[-1])) == {
        "en": "Yes", "id": "", "tags": "", "score": "", "de": "Ja", "de (machine)": "YES",
        "late": '{"ok": true, "half": "\\ud83d", "x": 1.5}',
    }
    translate_file("in.json", "out.json")
    actual = json.loads(Path("out.json").read_text(encoding="utf-8"))
    added = [record.get("translation", record).pop("de (machine)") for record in actual]
    assert actual == records and added == ["HI"] * 300 + ["", "YES"]


def test_xlsx_holds_control_characters_and_refuses_what_it_would_cut():
    pairs = [("a\x01b\r\nc _x0041_ ", " 一\x1f二"), ("TRUE", "007")]
    write_pairs("pairs.xlsx", pairs, "en", "zh")
    assert list(open_corpus("pairs.xlsx").pairs()) == pairs
    with pytest.raises(UserError, match="pairs.xlsx, row 2: a cell of xlsx holds 32,767"):
        write_pairs("pairs.xlsx", [("a" * 40_000, "一")], "en", "zh")
    assert list(open_corpus("pairs.xlsx").pairs()) == pairs


def test_a_fault_in_the_last_row_is_found_before_translating():
    Path("in.csv").write_text("id,en\n" + "1,Hi there\n" * 5000 + "2,Hello, you\n")
    with pytest.raises(UserError, match="line 5002"):
        translate_table(open_table("in.csv"), "out.csv", pytest.fail, "en", "de")
    assert [path.name for path in Path().iterdir()] == ["in.csv"]


@pytest.mark.parametrize("name, output", [("in.csv", "out.xlsx"), ("in.txt", "out.tsv"), ("in.xlsx", "out.xlsx")])
def test_the_command_translates_a_table_and_scores_its_translations(name, output, capsys):
    pairs = [(source, target + "呢") for source, target in phrases(10, seed=4)]
    write_pairs(name.replace(".txt", ".tsv"), pairs, "en", "zh")
    Path(name.replace(".txt", ".tsv")).rename(name)
    translations = Translator.load(MODEL).translate(source for source, _ in pairs)
    assert [run(["translate", str(MODEL), name, "-o", path]) for path in (output, "o.txt")] == [0, 0]
    table = open_table(output)
    assert [cells for _, cells in table.read_rows()] == [[*pair, text] for pair, text in zip(pairs, translations)]
    assert Path("o.txt").read_text(encoding="utf-8").splitlines() == translations
    results = set()
    for arguments in ["o.txt", name], [output, name], [output, output], [output, name, "--column", "zh"]:
        assert run(["score", *arguments, "--json"]) == 0
        results.add(json.loads(capsys.readouterr().out)["bleu"])
    assert len(results) == 1 and results.pop() < 95


def test_roles_select_a_column_that_looks_like_identifiers():
    rows = [f"2020-01-0{day},{day} January 2020,note {day} here" for day in range(1, 9)]
    Path("dates.csv").write_text("\n".join(["source,target,comment", *rows]))
    assert next(open_corpus("dates.csv", src="en", tgt="en").pairs()) == ("2020-01-01", "1 January 2020")
