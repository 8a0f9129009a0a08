"""Language models on a user's text: its tokens, its spacing and its rare words, in any script."""

import math
import unicodedata
from itertools import product

import pytest
import regex
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from hw5lib import lm
from hw5lib.errors import UserError
from hw5lib.language_model import LanguageModel
from hw5lib.plots import Table

# For each text: the prompt, and the rest of its line.
LINES = {
    "english": ('She said, "', 'wait" (twice) - a well-known trick; it’s $3.50, isn\'t it?'),
    "french": ("Il a dit\u00a0:", " «\u00a0bonjour\u00a0», n’est-ce pas\u202f?"),
    "chinese": ("他說：「我", "喜歡喝茶。」"),
    "japanese": ("私は", "コーヒーとﾊﾟﾝが好き！\u3000本当です。"),
    "korean": ("학생이", " 오늘 시장에서 사과를 샀습니다."),
    "thai": ("แม่ชอบ", "กินข้าวที่บ้าน น้ำ 2 แก้ว"),
    "lao": ("ຂ້ອຍ", "ມັກກິນເຂົ້າ"),
    "khmer": ("ខ្ញុំ", "\u200bស្រឡាញ់\u200bអ្នក។"),
    "burmese": ("ကျွန်တော်", " ထမင်းစားတယ်။"),
    "tibetan": ("བཀྲ་ཤིས", "་བདེ་ལེགས། ཐུགས་རྗེ་ཆེ།"),
    "hindi": ("मैं हिन्दी", " में क्षमा माँगता हूँ।"),
    "persian": ("من", " می\u200cخواهم، اما نه؟"),
    "vietnamese": ("Tôi yêu", " tiếng Việt, thật đấy!"),
    "mixed": ("我用Python", "寫了3個 web app，친구가 said: ดี!"),
    "emoji": ("Hi 👨‍👩‍👧", " from🇹🇼🇯🇵 👍🏽 no1️⃣ ❤️!"),
    "pilcrow": ("See", " ¶ 4 and ¶5."),
}
THAI_LINES = list(map("".join, product(["ฉัน", "แม่", "พ่อ"], ["ชอบ", "ไม่"], ["กิน", "ซื้อ"], ["ข้าว", "ปลา", "ไก่"])))
KOREAN_LINES = list(map(" ".join, product(["학생이", "친구가"], ["오늘"], ["사과를", "책을"], ["샀다.", "봤다."])))
RARE_LINES = [f"We met Guest{index} and Visitor{index} today." for index in range(300)]


@pytest.fixture
def build_dls(tmp_path):
    def build(lines, **options):
        path = tmp_path / "text.txt"
        path.write_text("\n".join(lines), encoding="utf-8")
        return lm.text_file_dls(path, length=8, bs=8, **options)[0]

    return build


class ScriptedModel(lm.StatefulModel):
    """A model that generates `ids`, whatever it reads."""

    def __init__(self, vocab_size, ids):
        super().__init__()
        self.logits, self.ids = nn.Parameter(torch.eye(vocab_size)), iter(ids)

    def forward(self, input_ids):
        return self.logits[next(self.ids)]


def build_learner(dls):
    torch.manual_seed(0)
    return lm.lm_learner(dls, lm.LMModel6(len(dls.vocab), 32, 1))


@pytest.mark.parametrize("name", LINES)
def test_every_interface_continues_the_text_with_its_spacing(name, build_dls, tmp_path):
    prompt, continuation = LINES[name]
    line = prompt + continuation
    learn = build_learner(build_dls([line] * 150))
    learn.fit_one_cycle(6, 5e-2)
    loaded = LanguageModel.load(LanguageModel.from_learner(learn).save(tmp_path / "model"))
    prompt, expected = f"{line}\n{prompt}", f"{line}\n{line}\n{line}"
    token_count = len(lm.tokenize_text(expected)) - len(lm.tokenize_text(prompt))
    assert learn.predict(prompt, token_count) == loaded.predict(prompt, token_count) == expected
    generated = lm.generate(learn.model, learn.dls.vocab, prompt, token_count)
    assert generated == f"{continuation}\n{line}".lstrip(" \u200b")


def test_one_vocabulary_restores_the_spacing_of_every_line(build_dls):
    text = "\n".join(map("".join, LINES.values()))
    vocab = build_dls([text] * 3).vocab
    assert lm.decode_text(vocab, lm.encode_text(vocab, text)) == text


@given(st.lists(st.text("ab1'’\".,(-¶我。한กี👍", min_size=1), min_size=1).map(" ".join))
def test_any_text_is_restored_from_its_ids(tmp_path_factory, line):
    path = tmp_path_factory.getbasetemp() / "restored.txt"
    path.write_text(f"{line}\n" * 10, encoding="utf-8")
    _, vocab = lm.text_file_dls(path, length=1, bs=1)
    assert lm.decode_text(vocab, lm.encode_text(vocab, line)) == line


@pytest.mark.parametrize(
    "expected",
    [
        ["ที่", "บ้", "า", "น", "น้ำ"],
        ["ຂ້", "ອ", "ຍ"],
        ["ខ្ញុំ", "ស្រ", "ឡា", "ញ់"],
        ["ထ", "မ", "င်း", "စား"],
        ["བ", "ཀྲ", "་", "ཤི", "ས"],
        ["ﾊﾟ", "ﾝ", "が", "葛\U000e0100"],
        ["학생이", ",", "왔다"],
        ["हिन्दी", "।"],
        ["ok", "👨‍👩‍👧", "🇹🇼", "🇯🇵", "👍🏽", "no", "1️⃣", "❤️"],
        ["tiếng", "-", "Việt"],
    ],
    ids="thai lao khmer burmese tibetan japanese korean hindi emoji vietnamese".split(),  # noqa: SIM905
)
@pytest.mark.parametrize("form", ["NFC", "NFD"])
def test_tokens_keep_their_combining_marks(expected, form):
    assert lm.split_words(unicodedata.normalize(form, "".join(expected))) == expected


@pytest.mark.parametrize(
    ("lines", "prompt", "pattern"),
    [
        (THAI_LINES * 3, "แม่ชอบ", r"[\p{Thai}\n]+"),
        (KOREAN_LINES * 18, "학생이", r"(?:(?:학생이|친구가|오늘|사과를|책을|샀다|봤다)\b|(?<! )\.|\s)+"),
        (["“我喝茶。”", "你說：“他也喝水。”"] * 30, "貓喝", r"[^ ]+"),
        (["a (b) c, d.", "(c) a, b d!"] * 40, "a", r"(?!.*(?:\( \w| [),.!]|[),.!]\w|\w[\w(])).*"),
    ],
    ids=["thai", "korean", "chinese", "punctuation"],
)
def test_an_untrained_model_keeps_the_spacing_rules_of_the_text(lines, prompt, pattern, build_dls):
    text = build_learner(build_dls(lines)).predict(prompt, 300, temperature=1)
    assert len(text) > 300 and regex.fullmatch(pattern, text, regex.DOTALL)


@pytest.mark.parametrize("temperature", [0, 1, math.inf])
def test_unk_is_not_generated_where_it_is_the_likeliest_token(temperature, build_dls, tmp_path):
    learn = build_learner(build_dls(RARE_LINES, max_words=20))
    learn.fit_one_cycle(3, 3e-2)
    vocab = learn.dls.vocab
    assert len(vocab) == 21 and "Guest200" not in vocab.ids
    assert vocab.ids["<unk>"] in learn.get_preds()[0].argmax(-1)
    loaded = LanguageModel.load(LanguageModel.from_learner(learn).save(tmp_path / "model"))
    for model in learn, loaded:
        assert model.predict("We met Guest200", 1) == "We met Guest200 and"
        assert "<unk>" not in model.predict("We met Guest200", 100, temperature)


def test_unk_in_the_text_is_the_unknown_token(build_dls):
    learn = build_learner(build_dls(["a <unk> (<unk>) b"] * 60))
    assert learn.dls.vocab.words == ["a", "(", ")", "b", "¶", "<unk>"]
    assert "<unk>" not in learn.predict("a", 100, temperature=1)


@pytest.mark.parametrize(
    ("prompt", "generated_word", "expected"),
    [
        ("zebra", "tea", "zebra tea"),
        ("  I   like", "tea", "  I   like tea"),
        ("I like ", "tea", "I like tea"),
        ("I like\r\n", "tea", "I like\r\ntea"),
        ("I like", ",", "I like,"),
        ("I like,", "tea", "I like, tea"),
        ('I like "', "tea", 'I like "tea'),
        ('I "like"', "tea", 'I "like" tea'),
        ("I like", "¶", "I like\n"),
        ("Zoe\u0308’s", "tea", "Zoe\u0308’s tea"),
        ("貓", "茶", "貓茶"),
        ("貓", "tea", "貓tea"),
    ],
)
def test_the_prompt_is_returned_as_typed(prompt, generated_word, expected, build_dls):
    vocab = build_dls(['I like "green" tea, too', "我喝茶"] * 40).vocab
    model = LanguageModel(ScriptedModel(len(vocab), [vocab.ids[generated_word]]), vocab)
    assert model.predict(prompt, 0) == prompt
    assert model.predict(prompt, 1) == expected


def test_a_prompt_finds_its_words_in_any_spacing_and_spelling(build_dls):
    vocab = build_dls([unicodedata.normalize("NFD", "It’s Việt, no?")] * 60).vocab
    for prompt in "It's Việt , no ?", unicodedata.normalize("NFD", "It’s Việt,no?"):
        assert lm.decode_text(vocab, lm.encode_text(vocab, prompt)) == "It’s Việt, no?"
        assert torch.equal(vocab.encode(lm.split_words(prompt)), lm.encode_text(vocab, prompt))


def test_test_dl_gives_the_ids_of_training(build_dls):
    lines = list(map("".join, LINES.values())) * 3
    dls = build_dls(lines, max_words=60)
    train_inputs = torch.stack([inputs for inputs, _ in dls.train_ds])
    test_inputs = torch.stack([inputs for inputs, _ in dls.test_dl(lines).dataset[: len(train_inputs)]])
    assert torch.equal(test_inputs, train_inputs)


def test_a_text_of_one_line_keeps_its_line_end_token(build_dls):
    assert build_dls(["a b. " * 200], max_words=3).vocab.words == ["a", "b", ".", "¶", "<unk>"]


def test_tables_have_the_spacing_of_the_text(build_dls, monkeypatch):
    rows = []
    monkeypatch.setattr(Table, "show", lambda table: rows.extend(table.rows))
    learn = build_learner(build_dls(["我喝茶, ok (好)"] * 90))
    learn.dls.show_batch(max_n=1)
    learn.fit_one_cycle(6, 5e-2)
    learn.show_results(dl=learn.dls.test_dl("我喝茶, ok (好)"))
    expected = ["我喝茶, ok (好)", "喝茶, ok (好) ¶"]
    assert rows == [expected, [*expected, expected[1]]]


def test_a_vocabulary_without_spacing_joins_words_with_spaces_and_characters_without():
    vocab = lm.WordVocab(["one", ".", "two", "我", "們", "。"])
    assert lm.decode_text(vocab, lm.encode_text(vocab, "one.\ntwo")) == "one . two"
    assert lm.decode_text(vocab, lm.encode_text(vocab, "我們。")) == "我們。"
    with pytest.raises(UserError, match="'million' is not in the vocabulary"):
        lm.encode_text(vocab, "one million")
