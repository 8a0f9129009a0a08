"""Subtitles are translated cue by cue, and nothing else in the file changes."""

import gzip
from pathlib import Path

import pytest
import srt
import webvtt
from conftest import hw5
from hypothesis import example, given, settings
from hypothesis import strategies as st

from hw5lib.cli import run
from hw5lib.errors import UserError
from hw5lib.text.subtitles import MAX_SUBTITLE_SIZE, read_subtitles, translate_subtitles
from hw5lib.translate import Translator

STORED = Path(__file__).parent / "format-1"
MODEL = STORED / "transformer"
TALK = "1\n00:00:02,000 --> 00:00:04,200\n{}\n\n2\n00:00:05,000 --> 00:00:08,000\n{}\n\n"
SOURCE = TALK.format("The kettle is boiling.", "The library closes\nearly today.")
SENTENCES = ["The kettle is boiling.", "The library closes early today."]
CUES = {".srt": "1\n00:00:01,000 --> 00:00:02,000\n{}\n", ".vtt": "WEBVTT\n\n00:01.000 --> 00:02.000\n{}\n"}
UNTIDY_SRT = """
007
00:00:09,000 --> 00:00:10,500 X1:40 X2:600 Y1:20 Y2:50
{0}

9
0:00:01.5 --> 0:00:01.5

10
00:00:03,000-->00:00:04,000
{0}
11
00:00:05,000 --> 00:00:06,000
{0}
\t

00:00:07,000 --> 00:00:08,000
{0}


12
100:00:00,000 --> 100:00:01,000
"""
UNTIDY_VTT = """WEBVTT - A talk
Kind: captions

STYLE
::cue(.loud) {{ color: red }}

REGION
id:top

NOTE
Checked twice.

opening line
00:09.000 --> 00:10.500 align:start  line:10% unknown:1
{0}

00:00:01.000 --> 00:00:01.000

\t

2
00:03.000 --> 00:04.000 region:top
{0}

NOTE The end.
"""


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def translator():
    return Translator.load(MODEL)


def bracket(sentences):
    return [f"[{sentence}]" for sentence in sentences]


def translate_content(content, suffix, translate=bracket):
    Path("talk" + suffix).write_text(content, encoding="utf-8")
    return translate_subtitles("talk" + suffix, translate)


@pytest.mark.parametrize("template, suffix", [(UNTIDY_SRT, ".srt"), (UNTIDY_VTT, ".vtt")], ids=["srt", "vtt"])
def test_only_the_text_changes(template, suffix):
    assert translate_content(template.format("Go\nhome."), suffix) == template.format("[Go home.]")


@pytest.mark.parametrize("suffix", CUES)
@pytest.mark.parametrize("text, expected", [
    ("圖書館今天\n提早關門。", "[圖書館今天提早關門。]"),
    ("<i>圖書館，</i>\n關門。", "[<i>圖書館，</i>關門。]"),
    ("ห้องสมุด\nปิดเร็ว", "[ห้องสมุดปิดเร็ว]"),
    ("도서관이\n닫습니다", "[도서관이 닫습니다]"),
    ("A well-\nknown fact", "[A well-known fact]"),
    ("It is\n-5 degrees", "[It is -5 degrees]"),
    ("- Why?\n- It is\nlate.", "- [Why?]\n- [It is late.]"),
    ("Why?\n–Because.", "[Why?]\n–[Because.]"),
    ("<i>- Why?</i>\n<i>- No.</i>", "<i>- [Why?</i>]\n<i>- [No.</i>]"),
    ("<v Tom>Why?\n<v.loud Mary Lin>No.", "<v Tom>[Why?]\n<v.loud Mary Lin>[No.]"),
    ("{\\an8}<i>Go</i>\n<i>home.</i>", "{\\an8}[<i>Go home.</i>]"),
    ('<font color="red">Go</font>\n<font color="red">home.</font>', '[<font color="red">Go home.</font>]'),
    ("<b>Go</b>\n<i>home.</i>", "[<b>Go</b> <i>home.</i>]"),
    ("Go<00:00:01.500><c> home</c>", "[Go home]"),
    ("<ruby>漢<rt>kan</rt></ruby>字", "[漢字]"),
    ("1984", "[1984]"),
])
def test_lines_are_joined_by_utterance(text, expected, suffix):
    assert translate_content(CUES[suffix].format(text), suffix) == CUES[suffix].format(expected)


def test_a_blank_line_inside_a_subrip_cue_loses_no_text():
    content = TALK.format("\nGo\n\nhome.", "")
    assert translate_content(content, ".srt") == TALK.format("[Go home.]", "")


def test_the_model_reads_webvtt_unescaped():
    sources = []
    content = CUES[".vtt"].format("Fish &amp; <i>chips</i> &lt;b&gt;")
    assert translate_content(content, ".vtt", lambda sentences: sources.extend(sentences) or sentences) == content
    assert sources == ["Fish & <t0>chips</t1> <b>"]


@pytest.mark.parametrize("model", ["transformer", "gru"])
def test_tags_survive_a_model(model):
    translate = Translator.load(STORED / model).translate
    (plain,) = translate(["I bought two books."])
    content = TALK.format("{\\an8}<i>I bought\ntwo books.</i>", "<v Tom>I bought <c.loud>two</c> books.")
    first, second = srt.parse(translate_content(content, ".srt", translate))
    assert first.content == "{\\an8}<i>" + plain + "</i>"
    assert second.content.startswith("<v Tom>") and second.content.index("<c.loud>") < second.content.index("</c>")


def test_tags_that_a_model_loses_enclose_the_translation():
    def drop_tags(sentences):
        return [sentence.replace("<", "").upper() for sentence in sentences]

    content = translate_content(CUES[".srt"].format("Go <i>home</i> now."), ".srt", drop_tags)
    assert content == CUES[".srt"].format("<i>GO HOME NOW.</i>")


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(st.lists(st.sampled_from(["\n", "\r", " ", "-", "->", "-->", "&", "<", "3", "00:00:03,000", "a"])).map("".join))
@example("a\n\n3\n00:00:03,000 --> 00:00:04,000\nb")
def test_no_translation_breaks_the_format(translation):
    def translate(sentences):
        return [translation] * len(sentences)

    content = TALK.format("-Why?\n-No.", "Go.")
    cues = list(srt.parse(result := translate_content(content, ".srt", translate)))
    assert [len(cue.content.splitlines()) for cue in cues] == [2, 1] and result.count("-->") == 2
    result = translate_content("WEBVTT\n\n" + content.replace(",", "."), ".vtt", translate)
    captions = webvtt.from_string(result, strict=True)
    assert [len(caption.lines) for caption in captions] == [2, 1]
    assert captions[1].text == (" ".join(translation.split()) or "Go.")


@pytest.mark.parametrize("suffix, content, line_number", [
    (".srt", "Hello.\n", 1),
    (".srt", "A title\n\n" + SOURCE, 1),
    (".srt", SOURCE.replace("05,000 -->", "05,000 ->"), 5),
    (".srt", SOURCE.replace("00:00:05,000", "0O:00:05,000"), 5),
    (".srt", SOURCE.replace("00:00:08,000", "later"), 5),
    (".srt", SOURCE.replace("00:00:05,000 --> 00:00:08,000\n", ""), 5),
    (".srt", SOURCE.replace("\n\n2\n", "\n"), 4),
    (".srt", SOURCE + "3\n", 10),
    (".srt", "\n" * 50_000 + "1" * 50_000, 50_001),
    (".srt", SOURCE + "1" * 50_000, 10),
    (".vtt", SOURCE, 1),
    (".vtt", "", 1),
    (".vtt", "WEBVTT\n\n" + SOURCE, 3),
    (".vtt", CUES[".vtt"].format("Go\n\nhome."), 6),
    (".vtt", CUES[".vtt"].format("Go --> home."), 4),
    (".vtt", CUES[".vtt"].format("Go.\n\n00:99.000 --> 01:00.000\nHome."), 6),
    (".vtt", CUES[".vtt"].format("Go.\n \n2\n00:03.000 --> 00:04.000\nHome."), 7),
], ids=lambda value: str(value)[:4])
def test_a_malformed_file_is_refused_with_its_line(suffix, content, line_number):
    with pytest.raises(UserError, match=f"talk{suffix}, line {line_number}: this is not"):
        translate_content(content, suffix)


def test_a_huge_file_is_refused():
    Path("talk.srt.gz").write_bytes(gzip.compress((b"a" * 9999 + b"\n") * (MAX_SUBTITLE_SIZE // 10_000 + 1)))
    with pytest.raises(UserError, match="over the limit of 20,000,000 characters"):
        read_subtitles("talk.srt.gz")


@pytest.mark.parametrize("name, encoding, newline, flags", [
    ("talk.srt", "utf-8", "\n", []), ("TALK.SRT", "utf-8-sig", "\r\n", []), ("talk.srt", "utf-8", "\r", []),
    ("talk.srt", "utf-16", "\r\n", ["--encoding", "utf-16"]), ("talk.txt", "utf-8", "\n", []),
])
def test_the_command_translates_subtitles(name, encoding, newline, flags, translator):
    Path(name).write_text(SOURCE, encoding=encoding, newline=newline)
    assert run(["translate", str(MODEL), name, "-o", "talk.zh.Srt", *flags]) == 0
    assert Path("talk.zh.Srt").read_bytes().decode() == TALK.format(*translator.translate(SENTENCES))


def test_the_outputs_name_chooses_its_format(translator, capsys):
    Path("talk.srt").write_text(SOURCE)
    translations = translator.translate(SENTENCES)
    for name in "-", "out.txt", "out.tsv":
        assert run(["translate", str(MODEL), "talk.srt", "-o", name]) == 0
    hw5("translate", MODEL, "-o", "piped.srt", stdin=SOURCE)
    assert capsys.readouterr().out == Path("piped.srt").read_text("utf-8") == TALK.format(*translations)
    assert Path("out.txt").read_text("utf-8").splitlines() == translations
    assert Path("out.tsv").read_text("utf-8").splitlines()[1:] == list(map("\t".join, zip(SENTENCES, translations)))


def test_times_do_not_count_towards_a_score(capsys):
    Path("talk.srt").write_text(SOURCE)
    Path("other.srt").write_text(TALK.format("No", "Yes"))
    assert run(["score", "other.srt", "talk.srt"]) == 0
    assert capsys.readouterr().out.startswith("BLEU 0.00")


@pytest.mark.parametrize("arguments, message", [
    ("talk.srt -o out.vtt", "end the output's name with .srt"),
    ("talk.srt -o out.srt.gz", "remove .gz"),
    ("talk.srt --column 2", "--column needs a table"),
    ("plain.txt -o out.srt", "plain.txt, line 1: this is not SubRip"),
    ("plain.txt -o out.vtt", "plain.txt, line 1: this is not WebVTT"),
    ("plain.txt -o out.po", "out.po: gettext PO files are not supported"),
    ("plain.txt -o out.POT", "gettext PO"),
    ("plain.txt -o out.xlf", "XLIFF"),
    ("plain.txt -o out.xliff.gz", "XLIFF"),
    ("talk.srt -o out.ass", "SubStation Alpha"),
    ("talk.ass", "SubStation Alpha"),
])
def test_a_wrong_format_is_refused_before_the_model_is_loaded(arguments, message, capsys):
    Path("talk.srt").write_text(SOURCE)
    Path("plain.txt").write_text("Hello.\n")
    assert run(["translate", "no-model", *arguments.split()]) == 2
    assert message in capsys.readouterr().err and len(list(Path().iterdir())) == 2
