"""The text handler, with functions in place of a model."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import regex
import sentencex
from hypothesis import example, given, settings
from hypothesis import strategies as st

from hw5lib.data.cleaning import clean, normalize_text
from hw5lib.data.loaders import TranslationDataset
from hw5lib.data.named import to_simplified
from hw5lib.data.phrases import phrases
from hw5lib.data.subwords import SubwordTokenizer
from hw5lib.settings import get_settings
from hw5lib.storage.description import load_text_handler
from hw5lib.text.augment import build_lexicon, make_placeholder_pairs
from hw5lib.text.handler import MAX_LINE, TextHandler
from hw5lib.text.literals import GRAPHEME, PLACEHOLDER, find_literals
from hw5lib.text.profile import TextProfile
from hw5lib.text.sentences import join_sentences, split_in_half, split_sentences

FORMAT_1_MODEL = Path(__file__).parent / "format-1" / "transformer"
SENTENCE = "I don't know where my brother's car is."
PAIRS = phrases(1500) + 40 * [(SENTENCE, "我不知道我弟弟的車在哪裡。"), ('Tom said, "Go home."', "湯姆說：「回家。」")]
PAIRS += [(f"We sold {count} pens.", f"我們賣了{count}枝筆。") for count in range(100)]


def build_handler(pairs, src="en", tgt="zh", **changes):
    settings = get_settings(src=src, tgt=tgt, **changes)
    pairs = [(clean(source, src, settings.cleaning), clean(target, tgt, settings.cleaning)) for source, target in pairs]
    tokenizer = SubwordTokenizer.train([text for pair in pairs for text in pair], 2000)
    profile = TextProfile.from_dataset(TranslationDataset.from_texts(pairs, tokenizer), src)
    return TextHandler(settings, tokenizer, profile)


@pytest.fixture(scope="module")
def handler():
    return build_handler(PAIRS)


def add_brackets(sentences):
    """A model whose output shows what it was given."""
    return [f"[{sentence}]" for sentence in sentences]


def translate_line(handler, line, model=add_brackets):
    return handler.translate([line], model)[0]


LITERALS = {
    "number": ["47", "12.5", "3,400", "-3", "%d", "%.2f"],
    "name": [
        "07:45", "18%", "555-0142", "$5", "31°C", "2026-03-01", "10-20%",
        "sales@example.org", "https://example.org/f/9", "https://example.org/a_(b)?c=1&d=2", "www.example.org",
        "{name}", "{{name}}", "${name}", "{}", "%s", "%1$s", "%(name)s", "report_final.pdf", "archive.tar.gz",
        "README.TXT", "/usr/local/bin", "C:\\Users\\tom", "@tom", "#topic", "`git add`", "max_tokens", "A380",
        "COVID-19", "5G", "v1.2.3", "&amp;",
    ],
    "markup": ["<b>", "</b>", "<br/>", '<a href="a.html">', "🎵", "👋🏽", "👨‍👩‍👧", "🇹🇼", "1️⃣", "❤️", "♪", "❶", "Ⓐ"],
}
LITERAL_CASES = [(kind, literal) for kind, literals in LITERALS.items() for literal in literals]


@pytest.mark.parametrize("kind, literal", LITERAL_CASES)
def test_literals_are_found_whole(kind, literal):
    templates = ["We saw {} today.", "We saw {}.", "We saw ({}), too.", "我看到{}了。"]
    for template in templates[:2] if literal == "-3" else templates:  # a minus sign follows a space
        assert [found[:2] for found in find_literals(template.format(literal))] == [(kind, literal)]


@pytest.mark.parametrize("text", ["At six a.m. or so, e.g. today.", "It's late.Go home.", "and/or a < b", "U.S.A."])
def test_ordinary_text_has_no_literals(text):
    assert find_literals(text) == []


FAULTY_MODELS = {
    "drops": lambda text: "我今天看到了。",
    "repeats": lambda text: "我" + "和".join(PLACEHOLDER.findall(text) * 2) + "看到了。",
    "invents": lambda text: "我❹看到Ⓓ了⒟。",
    "adds_digits": lambda text: "我看到了" + "1".join(["", *re.findall("[❶-❹Ⓐ-Ⓓ]", text)]) + "。",
    "is_silent": lambda text: "",
}


@pytest.mark.parametrize("fault", FAULTY_MODELS)
@pytest.mark.parametrize("placeholder_ratio", [0, 0.08])
def test_each_literal_comes_through_once_whatever_the_model_writes(fault, placeholder_ratio):
    handler = build_handler(PAIRS[-300:], placeholder_ratio=placeholder_ratio)
    lines = [f"We saw {literal} today." for _, literal in LITERAL_CASES]
    outputs = handler.translate(lines, lambda sentences: list(map(FAULTY_MODELS[fault], sentences)))
    for (_, literal), output in zip(LITERAL_CASES, outputs):
        assert output.count(literal) == 1 and not re.search(r"\d", output.replace(literal, "")), output
        assert not PLACEHOLDER.search(output.replace(literal, ""))


@pytest.mark.parametrize("line, outputs, expected", [
    ("I waited 47 minutes.", {"I waited 47 minutes.": "我等了47分鐘。"}, "我等了47分鐘。"),
    ("I waited 47 days.", {"I waited 47 days.": "等了470天。", "I waited ❶ days.": "我等了❶天。"}, "我等了47天。"),
    ("I waited 47 days.", {"I waited 47 days.": "等了17天。", "I waited ❶ days.": "我等了❶天。"}, "我等了47天。"),
    ("I waited 47 days.", {
        "I waited 47 days.": "我等了十七天。", "I waited ❶ days.": "我等了。", "I waited ❷ days.": "我等了。",
        "I waited Ⓐ days.": "我等了。",
    }, "我等了47天。"),
    ("I met {a}.", {"I met Ⓐ.": "我遇到了。", "I met Ⓑ.": "我遇到了Ⓑ。"}, "我遇到了{a}。"),
    ("We ate 🍜 They ate.", {"We ate": "我們吃了", "They ate.": "他們吃了。"}, "我們吃了 🍜他們吃了。"),
    ("I sold 2 of 9.", {"I sold 2 of 9.": "賣了。", "I sold ❶ of ❷.": "❷個中賣了❶個。"}, "9個中賣了2個。"),
    ("May 5.", {"May 5.": "5月5日。", "May ❶.": "5月❶日。", "May ❷.": "", "May Ⓐ.": ""}, "5月5日。"),
    ("I paid $5.", {"I paid $5.": "我付了5。", "I paid Ⓐ.": "我付了Ⓐ。"}, "我付了$5。"),
    ("I sold 2 million.", {"I sold 2 million.": "我賣了200萬。"}, "我賣了200萬。"),
    ("I waited ４７ days.", {"I waited 47 days.": "我等了47天。"}, "我等了47天。"),
    ("{a} met {b}.", {"Ⓐ met Ⓑ.": "Ⓑ被Ⓐ遇到。"}, "{b}被{a}遇到。"),
    ("I sold <b>books</b> today.", {"I sold ⒜ books⒝ today.": "我賣了⒝書⒜。"}, "我賣了<b>書</b>。"),
    ("<b>She</b> sold books.", {"⒜ She⒝ sold books.": "⒜她⒝賣了書。"}, "<b>她</b>賣了書。"),
    ("We <i>ate</i>.", {"We ⒜ ate⒝.": "我們⒜⒝吃。", "We ⒝ ate⒞.": "我們⒝吃⒞。"}, "我們<i>吃</i>。"),
    ("We **ate** it.", {"We ⒜ ate⒝ it.": "Wir⒜ aßen ⒝es."}, "Wir **aßen** es."),
    ("We <i>ate</i> it.", {"We ⒜ ate⒝ it.": "Wir ⒜ aßen⒝ es."}, "Wir <i>aßen</i> es."),
    ("<p>I ate.</p><p>We ate.</p>", {"I ate.": "我吃。", "We ate.": "我們吃。"}, "<p>我吃。</p><p>我們吃。</p>"),
    ("🙂 I ate. 🎵", {"I ate.": "我吃了。"}, "🙂 我吃了。 🎵"),
    ("We went to 台北市立動物園 today.", {"We went to Ⓐ today.": "我們今天去了Ⓐ。"}, "我們今天去了台北市立動物園。"),
    ("I ate. 我吃了，真的。", {"I ate.": "吃了。"}, "吃了。我吃了，真的。"),
    ('"I ate. We ate."', {"I ate.": "我吃了。", "We ate.": "我們吃了。"}, '"我吃了。我們吃了。"'),
])
def test_what_the_model_is_asked_and_what_comes_back(handler, line, outputs, expected):
    requests = []

    def look_up(sentences):
        requests.extend(sentences)
        return [outputs[sentence] for sentence in sentences]

    assert translate_line(handler, line, look_up) == expected
    assert requests == list(outputs)


def test_a_model_that_saw_few_numbers_gets_placeholders_at_once():
    handler, outputs = build_handler(PAIRS[:300]), {"We sold ❶ pens.": "❶枝"}
    assert translate_line(handler, "We sold 47 pens.", lambda texts: [outputs[text] for text in texts]) == "47枝"


def test_more_literals_than_placeholders_keep_their_order(handler):
    line = "We saw " + ", ".join(f"{{name{number}}} and {number}" for number in range(11)) + "."
    assert translate_line(handler, line, lambda sentences: sentences) == line


@pytest.mark.parametrize("line", [
    "42", "3.14", "2026-03-01", "---", "...", "👍", "https://example.org", "我已經是中文了。", "我喜歡 iPhone。",
    "<br/>", "  1.  2.", "４２", "- ", "Привет, мир!", "{count} / {total}", "很晚了，真的。回家吧！",
])
def test_a_line_with_nothing_to_translate_is_copied(handler, line):
    assert translate_line(handler, line) == line == translate_line(load_text_handler(FORMAT_1_MODEL), line)


def to_full_width(text):
    return "".join(chr(ord(character) + 0xFEE0) if character != " " else "\u3000" for character in text)


@pytest.mark.parametrize("sentence", [SENTENCE, "We will go to Taipei on Friday.", 'Tom said, "Go home."'])
@pytest.mark.parametrize("respell", [
    str.upper, str.lower, str.title, to_full_width, lambda text: text.replace("'", "’").replace('"', "”"),
    lambda text: text[0].lower() + text[1:], lambda text: text.replace("where", "WHERE").replace("will", "WILL"),
], ids=["upper", "lower", "title", "full_width", "curly", "lower_start", "emphasis"])
def test_every_spelling_reaches_the_model_as_the_plain_one(handler, sentence, respell):
    assert translate_line(handler, respell(sentence)) == f"[{sentence}]"


@pytest.mark.parametrize("sentence", ["She met Mr. Book at school.", "We sold it to the XKCD in the US."])
def test_deliberate_capitals_are_kept(handler, sentence):
    assert translate_line(handler, sentence) == f"[{sentence}]"


@pytest.mark.parametrize("marker", ["- ", "3. ", "12) ", "(a) ", "• ", "* ", "> ", "## ", "- [x] ", "    - ", "1.2. "])
def test_a_list_marker_stays_in_front(handler, marker):
    assert translate_line(handler, marker + SENTENCE) == f"{marker}[{SENTENCE}]"


def test_the_spelling_follows_the_training_text():
    handler = build_handler([(source.lower().replace("'", "’"), target) for source, target in PAIRS])
    assert translate_line(handler, SENTENCE) == "[i don’t know where my brother’s car is.]"


@pytest.mark.parametrize("convert", [str, to_simplified], ids=["traditional", "simplified"])
def test_either_chinese_script_reaches_the_model_as_its_own(convert):
    handler = build_handler([(convert(target), source) for source, target in PAIRS], "zh", "en")
    lines = ["我買了兩本書。", "醫生賣了十六把椅子嗎？", "老師沒有買書。"]
    expected = add_brackets(map(convert, lines))
    assert handler.translate(lines, add_brackets) == expected
    assert handler.translate(map(to_simplified, lines), add_brackets) == expected
    assert handler.translate([lines[1].replace("？", "?"), "I ate."], add_brackets) == [expected[1], "I ate."]


@pytest.mark.parametrize("language, training_text, line, expected", [
    ("ru", "Купи хлеб и чай.", "Купи Apple Watch.", "[Купи Apple Watch.]"),
    ("ru", "Купи хлеб и чай.", "Buy some чай today.", "Buy some чай today."),
    ("th", "ฉันชอบกินข้าวที่บ้าน", "ฉันชอบ iced green tea", "[ฉันชอบ iced green tea]"),
    ("nan", "我今仔日欲食飯。", "我欲食飯。", "[我欲食飯。]"),
])
def test_a_sentence_is_translated_if_it_is_mainly_in_the_source_script(language, training_text, line, expected):
    assert translate_line(build_handler([(training_text, "Buy tea.")] * 50, language, "en"), line) == expected


def test_japanese_kanji_are_not_converted():
    handler = build_handler([("アンナは今日学校で国語の本を買いました。", "Anna bought a book.")] * 50, "ja", "en")
    assert translate_line(handler, "国語の本を買いました。") == "[国語の本を買いました。]"


@pytest.mark.parametrize("source_template, target_template, line, output", [
    ("{0}", "number {1}", "47", "forty seven"), ("May {0}, 2020", "2020-05-{0:02}", "May 3, 2020", "2020-05-03"),
])
def test_a_model_that_rewrites_numbers_gets_them_as_typed(source_template, target_template, line, output):
    pairs = [(source_template.format(n), target_template.format(n, "abc"[n % 3])) for n in range(200)]
    handler = build_handler(pairs, "en", "en")
    assert translate_line(handler, line, lambda sentences: [{line: output}[text] for text in sentences]) == output
    estimated = TextProfile.from_vocabulary(handler.tokenizer, "en", "en", 9)
    assert estimated.rewrites_numbers and not load_text_handler(FORMAT_1_MODEL).script_filter.rewrites_numbers


def test_a_model_of_paragraphs_gets_whole_lines():
    handler = build_handler([("We ate. She left.", "A meal.")] * 50, "en", "en")
    assert translate_line(handler, "She ate. We left.") == "[She ate. We left.]"


def test_the_homework_keeps_its_cleaning():
    handler = build_handler(PAIRS, cleaning="course")
    assert translate_line(handler, "Mr. Lin sold 2-3 (Laughter). OK!") == "[mr . lin sold 23 .] [ok !]"
    assert translate_line(handler, "mr . lin sold 23 . ok !") == "[mr . lin sold 23 .] [ok !]"


@pytest.mark.parametrize("language, sentences", [
    ("en", "It's late.|Go home."), ("en", "Who is he?|I forgot."), ("en", "Mr. Lin is here.|Let him in."),
    ("en", "it's late.|go home."), ("en", "Nor can I.|Fine."), ("en", "J. K. Lee left, i.e. he went.|OK!"),
    ("en", 'Dr. Lin paid $3.50.|"Why?" she asked.'), ("en", "See https://example.org/a.B?c=1.|Then go."),
    ("en", "Good morning ☀️|How are you?"), ("en", "My dog 🐶 is old."),
    ("en-GB", "It was 1934. 😀|He left."), ("de", "Anna kauft am 2. März Tee.|Sie geht."),
    ("de", "Das ist der 3. Versuch im 19. Jahrhundert."), ("German", "Er ist 12.|Sie ist 13."),
    ("cs", "Přijedu 2. března domů."), ("fr", "M. Dupont est là.|Entrez !"), ("el", "Τι κάνεις;|Καλά."),
    ("hi", "अन्ना ने चाय खरीदा।|केन ने चावल बेचा।"), ("ur", "یہ کتاب ہے۔|وہ قلم ہے۔"), ("ar", "كيف حالك؟|أنا بخير."),
    ("am", "ሰላም ነው።|እንዴት ነህ።"), ("hy", "Բարև։|Ինչպես ես։"), ("my", "နေကောင်းလား။|ကောင်းတယ်။"), ("xx", "It is.|Go."),
    ("zh-TW", "他說：「很晚了。」|回家吧！|好嗎？"), ("nan", "我欲食飯。|你欲啉茶。"),
    ("ja", "買いました。|売りました。"),
])
def test_sentences_split_and_join(language, sentences):
    text = sentences.replace("|", "" if language in ("zh-TW", "nan", "ja") else " ")
    assert split_sentences(text, language) == sentences.split("|")
    assert join_sentences(sentences.split("|")) == text


def test_an_ordinal_at_the_start_is_no_list_marker():
    handler = build_handler([("Am 2. März kauft Anna Tee.", "Anna buys tea.")] * 50, "de", "en")
    assert translate_line(handler, "2. März kauft Anna Tee.") == "[2. März kauft Anna Tee.]"
    assert translate_line(handler, "2. Anna kauft Tee.") == "2. [Anna kauft Tee.]"


@pytest.mark.parametrize("text", ["word " * 700, "x" * 900, "one, two, " * 300])
def test_a_long_sentence_is_halved_until_it_fits(handler, text):
    segments = [segment.text for sentence in handler.parse_line(text) for segment in sentence.segments]
    assert "".join(segments).replace(" ", "").lower() == text.replace(" ", "")
    assert max(map(len, handler.tokenizer.encode(segments))) <= handler.max_length
    assert split_in_half("abcd") == ["ab", "cd"] and split_in_half("ab cde") == ["ab", "cde"]


FRAGMENTS = [literal for _, literal in LITERAL_CASES]
FRAGMENTS += [" ", " ", ". ", "! ", "we", "We ate", "書", '"', "- ", "\ufffc"]


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(st.one_of(st.text(max_size=30), st.lists(st.sampled_from(FRAGMENTS), max_size=12).map("".join)))
@example("a\u2028b\x0cc\x85d")
@example("\ud800")
def test_any_line_gives_one_line_with_its_numbers(handler, line):
    for model in add_brackets, lambda sentences: ["字"] * len(sentences):
        output = translate_line(handler, line, model)
        assert bool(output) == bool(normalize_text(line)) and len(output.splitlines()) <= 1
        assert sorted(re.findall("[0-9]", output)) == sorted(str(int(digit)) for digit in re.findall(r"\d", line)) or (
            output in (line, normalize_text(line))
        )


def test_the_handler_imports_no_torch():
    program = (
        "import sys; from hw5lib.storage.description import load_text_handler; "
        f"assert load_text_handler({str(FORMAT_1_MODEL)!r}).translate(['We ate 2.'], list) == ['We ate 2.']; "
        "assert 'torch' not in sys.modules"
    )
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0


def test_the_lexicon_links_words_to_their_translations():
    lexicon = build_lexicon(phrases(1500))
    assert [lexicon[word] for word in ("doctor", "teacher", "Taipei", "tomorrow")] == ["醫生", "老師", "台北", "明天"]


def test_placeholder_pairs_have_the_same_placeholders_on_both_sides():
    pairs = make_placeholder_pairs(phrases(1500))
    assert 1400 < len(pairs) <= 1500 and pairs == make_placeholder_pairs(phrases(1500))
    for source, target in pairs:
        placeholders = PLACEHOLDER.findall(source)
        assert placeholders and sorted(set(placeholders)) == sorted(PLACEHOLDER.findall(target))
    assert len({placeholder for source, _ in pairs for placeholder in PLACEHOLDER.findall(source)}) == 12
    assert make_placeholder_pairs([]) == make_placeholder_pairs([("1", "!"), ("a", "b")]) == []


@pytest.mark.parametrize("sentence, separator", [("好。", ""), ('Dr. Li said "Go. Now." to us.', " "), ("Hi!", " ")])
def test_a_long_line_is_segmented_in_bounded_windows(sentence, separator, monkeypatch):
    get_boundaries, window_sizes = sentencex.get_sentence_boundaries, []

    def record_window(language, text):
        window_sizes.append(len(text))
        return get_boundaries(language, text)

    monkeypatch.setattr(sentencex, "get_sentence_boundaries", record_window)
    sentences = [sentence] * 3000 + ["Very" + " long" * 3000 + "!"] + [sentence] * 3000
    text = separator.join(sentences)
    assert split_sentences(text, "en") == sentences
    assert max(window_sizes) <= 4000 and sum(window_sizes) < 3 * len(text)


@pytest.mark.parametrize("unit", ["。", "🇹🇼", "“", "<b> ", "😀 "])
def test_a_line_of_the_greatest_length_without_words_is_copied(unit):
    line = unit * (MAX_LINE // len(unit))
    assert load_text_handler(FORMAT_1_MODEL).translate([line], list) == [line]


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(st.text("🇹🇼a\u0301\u200d😀\u0903\u0600\ufe0f ", max_size=8))
def test_the_grapheme_pattern_matches_what_unicode_does(text):
    assert regex.findall(GRAPHEME, text) == regex.findall(r"\X", text)
