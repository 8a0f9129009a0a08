"""A size that would exhaust memory is refused at once, and one that is harmless is not."""

import gzip
import json
import shutil
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch
from conftest import SMALL

from hw5lib import search
from hw5lib.cli import run
from hw5lib.data.cleaning import clean
from hw5lib.data.phrases import phrases
from hw5lib.errors import UserError
from hw5lib.limits import MAX_VALUES
from hw5lib.lm import LMModel4, lm_learner, stream_dls, text_file_dls
from hw5lib.models.build import build_model
from hw5lib.settings import PRESETS, Settings, count_parameters, get_settings
from hw5lib.train.run import train
from hw5lib.translate import Translator

MODEL = Path(__file__).parent / "format-1" / "transformer"


@pytest.fixture(autouse=True)
def fix_memory_size(monkeypatch):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=16 * 2**30))


@pytest.mark.parametrize("changes, message", [
    *((f"{name}=1000000000", f"{name} must be at most") for name in MAX_VALUES),
    ("heads=1000000000", "a multiple of heads"),
    ("width=8192 hidden=32768", "needs at least 56.0 GiB of memory, and this machine has 16.0 GiB"),
    ("arch=gru hidden=8192", "lower width, hidden"),
    ("width=1024 encoder_layers=1000", "lower width, hidden"),
])
def test_a_huge_setting_is_refused_before_the_corpus_is_opened(changes, message, tmp_path, capsys):
    arguments = ["train", "no-corpus", "--out", str(tmp_path), "--set", "extra=more.tsv", *changes.split()]
    assert run(arguments) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("settings", [
    *PRESETS.values(), get_settings(tied=False), get_settings("simple", encoder_layers=3, decoder_layers=3),
    get_settings("gru-tiny", attention="none", tied=False),
], ids=[*PRESETS, "untied", "deep", "plain"])
def test_the_parameter_count_is_within_a_hundredth(settings):
    with torch.device("meta"):
        actual = sum(parameter.numel() for parameter in build_model(5000, settings).parameters())
    assert 0.99 * actual < count_parameters(settings, 5000) <= actual


def test_a_model_is_checked_with_its_vocabulary_and_without_get_settings():
    with pytest.raises(UserError, match="GiB of memory"):
        build_model(1_000_000, get_settings(width=4096))
    with pytest.raises(UserError, match="encoder_layers must be at most 1,000"):
        build_model(300, replace(Settings(), encoder_layers=10**9))


@pytest.mark.parametrize("value", [10**9, 10**30])
def test_upper_bounds_may_be_huge(value, corpus, tmp_path):
    names = "max_length", "max_ratio", "held_out", "vocab_size", "average", "accumulate", "patience"
    learn = train(corpus, tmp_path, epochs=1, beam=1, **SMALL | dict.fromkeys(names, value))
    assert Translator.load(tmp_path).settings.vocab_size == value and len(learn.dls.tokenizer) < 2000


def test_a_stored_run_over_the_limits_still_translates(tmp_path):
    directory = shutil.copytree(MODEL, tmp_path / "run")
    record = json.loads((directory / "settings.json").read_text())
    record["settings"] |= dict.fromkeys(["epochs", "max_length", "max_tokens", "beam"], 10**9)
    (directory / "settings.json").write_text(json.dumps(record))
    translator, lines = Translator.load(directory), ["I bought two books."]
    assert translator.translate(lines, beam=2) == Translator.load(MODEL).translate(lines, beam=2)
    for beam in None, 257:
        with pytest.raises(UserError, match="beam must be at most 256"):
            translator.translate(lines, beam)


def test_the_largest_beam_searches_a_long_input_in_small_batches(monkeypatch):
    translator, beam_search, shapes = Translator.load(MODEL), search.beam_search, []

    def record_shape(model, source_ids, **options):
        shapes.append(source_ids.shape)
        return beam_search(model, source_ids, max_length=3, **options)

    monkeypatch.setattr(search, "beam_search", record_shape)
    translator.translate([" ".join(source.strip(".?") for source, _ in phrases(100))], beam=MAX_VALUES["beam"])
    assert len(shapes) > 5 and max(row_count for row_count, _ in shapes) * MAX_VALUES["beam"] <= 800
    assert max(length for _, length in shapes) <= translator.handler.max_length + 1


def test_huge_language_model_inputs_are_refused(tmp_path):
    model, ids = LMModel4(2, 8), torch.zeros(2_000_000, dtype=torch.long)
    with pytest.raises(UserError, match=r"bs \* length must be at most 250,000, not 300,000"):
        stream_dls(ids, length=1000, bs=300)
    with pytest.raises(UserError, match="epochs must be at most"):
        lm_learner(stream_dls(ids[:1000], bs=2), model, quiet=False).fit_one_cycle(10**9)
    (tmp_path / "text.gz").write_bytes(gzip.compress((b"a" * 9999 + b"\n") * 5001, compresslevel=1))
    with pytest.raises(UserError, match="over the limit of 50,000,000 characters"):
        text_file_dls(tmp_path / "text.gz")


def test_attention_is_drawn_for_a_sentence_and_not_for_a_book():
    with pytest.raises(UserError, match="must be at most 1,000"):
        Translator.load(MODEL).attention("I bought two books " * 1000)


def test_the_course_cleaning_stops_at_20_levels_of_parentheses():
    assert clean("a " + "(" * 20 + "b" + ")" * 20, "en", "course") == "a"
    assert clean("(" * 50_000 + ")" * 50_000, "en", "course").count("(") == 50_000 - 20
