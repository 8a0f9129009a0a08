"""A plain module trains, is stored, is checked and is plotted as the course's models are."""

import json
import re
import shutil
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
from conftest import SMALL, hw5
from student_models import BufferedTranslator, TinyTranslator, TorchTransformer
from torch import nn

from hw5lib.data.batches import translation_dls
from hw5lib.data.phrases import phrases
from hw5lib.data.tables import write_pairs
from hw5lib.errors import UserError
from hw5lib.models.attention_maps import compute_attention_map
from hw5lib.models.build import build_model
from hw5lib.models.check import check_model
from hw5lib.models.layers import EncoderLayer
from hw5lib.models.self_attention import build_positional_encoding, split_heads
from hw5lib.models.transformer import Transformer
from hw5lib.settings import get_settings
from hw5lib.storage.ctranslate2 import export_ctranslate2
from hw5lib.storage.directory import LAST, MODEL
from hw5lib.storage.tensors import read_tensors
from hw5lib.train import run as runs
from hw5lib.train.checkpoints import average_weights, get_epoch_path
from hw5lib.train.figures import compute_position_vectors
from hw5lib.train.learner import translation_learner
from hw5lib.train.run import train
from hw5lib.translate import Translator

DATA_SETTINGS = {"max_tokens": 512, "held_out": 12}
SHAPE = {name: value for name, value in SMALL.items() if name not in DATA_SETTINGS}
SENTENCES = ["I bought two books.", "Did she eat dinner at the station yesterday?"]


@pytest.fixture(scope="module")
def dls(corpus):
    return translation_dls(corpus, device="cpu", **DATA_SETTINGS)


def fit(learn, epochs=1):
    with learn.no_bar(), learn.no_logging():
        learn.fit_preset(epochs)
    return learn


@pytest.mark.parametrize("model_class", [TinyTranslator, TorchTransformer])
def test_a_class_translates_in_a_new_process(model_class, tmp_path):
    dls = translation_dls([pair for pair in phrases(3000) if len(pair[0]) < 50], src="en", tgt="zh", **DATA_SETTINGS)
    learn = fit(translation_learner(dls, model=model_class, lr=0.02), epochs=6)
    assert learn.evaluate()[1]["bleu"] > 25
    Translator.from_learner(learn).save(tmp_path)
    program = (
        "import json, sys, student_models; from hw5lib.translate import Translator; "
        f"translator = Translator.load(sys.argv[1], model=student_models.{model_class.__name__}); "
        "print(json.dumps(translator.translate(sys.argv[2:]))); assert 'fastai' not in sys.modules"
    )
    process = hw5("-c", program, tmp_path, *SENTENCES, launcher=[sys.executable], cwd=Path(__file__).parent)
    assert json.loads(process.stdout) == learn.translate(SENTENCES)
    message = hw5("translate", tmp_path, status=2).stderr
    assert f"Translator.load({str(tmp_path)!r}, model={model_class.__name__})" in message


@pytest.mark.parametrize("model_class", [BufferedTranslator, TorchTransformer])
def test_a_run_resumes_exactly_and_averages(model_class, corpus, tmp_path):
    options = {"model": model_class, "schedule": "constant", "average": 2, "device": "cpu", **DATA_SETTINGS}
    learn = train(corpus, tmp_path / "whole", epochs=2, **options)
    train(corpus, tmp_path / "resumed", epochs=1, **options)
    with pytest.raises(UserError, match=f"resume=True, model={model_class.__name__}"):
        train(corpus, tmp_path / "resumed", resume=True, epochs=2)
    settings_before = (tmp_path / "resumed" / "settings.json").read_bytes()
    with pytest.raises(UserError, match="does not fit the model"):
        train(corpus, tmp_path / "resumed", resume=True, epochs=2, model=TinyTranslator)
    assert (tmp_path / "resumed" / "settings.json").read_bytes() == settings_before
    train(corpus, tmp_path / "resumed", resume=True, epochs=2, model=model_class, device="cpu")
    for name in LAST, MODEL:
        actual, expected = (read_tensors(tmp_path / run / name)[0] for run in ("resumed", "whole"))
        torch.testing.assert_close(actual, expected, atol=0, rtol=0)
    paths = [get_epoch_path(tmp_path / "whole", epoch) for epoch in (1, 2)]
    first, second = (read_tensors(path)[0] for path in paths)
    averaged = average_weights(paths, learn.dls.tokenizer)
    assert averaged.keys() >= learn.model.state_dict().keys() - {"output.weight"}
    for name, tensor in averaged.items():
        expected = (first[name] + second[name]) / 2 if tensor.is_floating_point() else second[name]
        torch.testing.assert_close(tensor, expected)
    assert (tmp_path / "whole" / "positions.png").exists() == (model_class is TorchTransformer)


def test_back_translation_trains_a_copy_of_a_module(tmp_path, monkeypatch):
    write_pairs(tmp_path / "train.tsv", phrases(120), "en", "zh")
    (tmp_path / "mono.zh").write_text("\n".join(target for _, target in phrases(30, seed=4)), "utf-8")
    model = TinyTranslator(len(translation_dls(tmp_path, **DATA_SETTINGS).tokenizer), 16)
    initial_weight, weights_at_start, fit_run = model.output.weight.detach().clone(), [], runs._fit

    def record_and_fit(learn, *arguments):
        weights_at_start.append(learn.model.output.weight.detach().cpu().clone())
        fit_run(learn, *arguments)

    monkeypatch.setattr(runs, "_fit", record_and_fit)
    monkeypatch.setattr(runs, "backtranslate", lambda reverse, lines, seed: (("Yes, it is.", line) for line in lines))
    learn = train(tmp_path, tmp_path / ".run", model=model, backtranslate=True, epochs=1, **DATA_SETTINGS)
    assert learn.model is model and [torch.equal(weight, initial_weight) for weight in weights_at_start] == [True, True]


def test_a_buffer_is_saved(dls, tmp_path):
    learn = fit(translation_learner(dls, model=BufferedTranslator))
    learn.model.train()(*dls.one_batch()[:2])  # leaves an activation with a history on the model
    Translator.from_learner(learn).save(tmp_path)
    loaded = Translator.load(tmp_path, "cpu", BufferedTranslator).model
    assert loaded.norm.running_mean.abs().max() > 0 and loaded.norm.num_batches_tracked == len(dls.train) + 1
    torch.testing.assert_close(loaded.state_dict(), learn.model.state_dict(), atol=0, rtol=0)


def run_post_norm(self, x, mask):
    x = self.self_attention_norm(x + self.self_attention(x, self.self_attention.compute_key_values(x), mask))
    return self.feed_forward_norm(x + self.feed_forward(x))


def test_an_edited_class_does_not_load_as_the_original(corpus, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(EncoderLayer, "forward", run_post_norm)
        learn = train(corpus, tmp_path / "run", epochs=1, **SMALL)
        learn.path = tmp_path
        learn.save("edited")
        assert Translator.load(tmp_path / "run").translate(SENTENCES) == learn.translate(SENTENCES)
        with pytest.raises(UserError, match="CTranslate2 would compute something else"):
            export_ctranslate2(tmp_path / "run", tmp_path / "exported")
    for load in (
        partial(Translator.load, tmp_path / "run"), partial(learn.load, "edited"),
        partial(train, corpus, tmp_path / "run", resume=True, epochs=2),
        partial(train, corpus, tmp_path / "tuned", init=tmp_path / "run"),
    ):
        with pytest.raises(UserError, match="computes something else: the logits of the probe input differ"):
            load()


def test_a_subclass_gets_the_settings_and_loads_through_model(dls, tmp_path):
    class PostNormTransformer(Transformer):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            for layer in self.encoder:
                layer.__class__ = type("PostNormLayer", (EncoderLayer,), {"forward": run_post_norm})

    learn = fit(translation_learner(dls, model=PostNormTransformer, **SHAPE))
    Translator.from_learner(learn).save(tmp_path)
    loaded = Translator.load(tmp_path, model=PostNormTransformer)
    assert loaded.model.d_model == 32 and loaded.translate(SENTENCES) == learn.translate(SENTENCES)
    with pytest.raises(UserError, match="holds the weights of a PostNormTransformer"):
        Translator.load(tmp_path)
    other = Transformer(len(dls.tokenizer), learn.settings)
    weight = other.embedding.weight.detach().clone()
    with pytest.raises(UserError, match="computes something else"):
        Translator.load(tmp_path, model=other)
    assert torch.equal(other.embedding.weight, weight)


def test_a_model_that_is_random_in_evaluation_mode_still_loads(dls, tmp_path):
    class Noisy(TinyTranslator):
        def forward(self, *inputs):
            return nn.functional.dropout(super().forward(*inputs), 0.5)

    learn = translation_learner(dls, model=Noisy)
    Translator.from_learner(learn).save(tmp_path)
    assert torch.equal(Translator.load(tmp_path, "cpu", Noisy).model.output.weight, learn.model.output.weight)
    assert "a second call" in check_model(Noisy, dls).results["shape"].message


def test_weights_are_tied_to_their_tokenizer(tmp_path):
    options = SMALL | {"vocab_size": 320, "epochs": 2, "average": 2}
    first, second = (train(phrases(150, seed=n), tmp_path / str(n), src="en", tgt="zh", **options) for n in (1, 2))
    assert first.model.output.weight.shape == second.model.output.weight.shape
    first.path = second.path = tmp_path
    first.save("first")
    with pytest.raises(UserError, match="trained with another tokenizer"):
        second.load("first")
    with pytest.raises(UserError, match="has another tokenizer than these loaders"):
        translation_learner(second.dls, init=tmp_path / "1")
    for name in MODEL, LAST, "checkpoints/epoch-1.safetensors":
        mixed = shutil.copytree(tmp_path / "2", tmp_path / "mixed", dirs_exist_ok=True)
        shutil.copy(tmp_path / "1" / name, mixed / name)
        with pytest.raises(UserError, match="trained with another tokenizer"):
            Translator.load(mixed) if name == MODEL else train(phrases(150, seed=2), mixed, resume=True)


def test_the_factory_is_called_after_seeding(dls):
    first, same, other = (translation_learner(dls, model=TinyTranslator, seed=seed).model for seed in (1, 1, 2))
    assert torch.equal(first.output.weight, same.output.weight)
    assert not torch.equal(first.output.weight, other.output.weight)


@pytest.mark.parametrize("model, message", [
    (nn.Linear, "called with the vocabulary size"), ("transformer", "not a str"), (lambda size: None, "not a NoneType"),
    (lambda size: TinyTranslator(size + 1), r"expected logits of shape"),
])
def test_a_wrong_model_is_refused(dls, model, message):
    with pytest.raises(UserError, match=message):
        fit(translation_learner(dls, model=model))


class WithoutCausalMask(TorchTransformer):
    def decode(self, memory, padding_mask, ids):
        return self.transformer.decoder(self.embed(ids), memory, memory_key_padding_mask=padding_mask)


class LeaksAtPosition4(TorchTransformer):
    def __init__(self, vocab_size):
        super().__init__(vocab_size)
        self.causal_mask[2, 4] = 0

    def decode(self, memory, padding_mask, ids):
        layer, causal_mask = self.transformer.decoder.layers[0], self.causal_mask[: ids.shape[1], : ids.shape[1]]
        return layer(self.embed(ids), memory, causal_mask, memory_key_padding_mask=padding_mask)


class MixesRows(TorchTransformer):
    def forward(self, first, second):
        return super().forward(first, second).log_softmax(0)


class RestartsPositions(Transformer):
    def embed(self, ids, start=0):
        return super().embed(ids)


@pytest.mark.parametrize("model, failure, message", [
    (TinyTranslator, "padding", r"padding the source changes the logits at position \d by up to \d"),
    (WithoutCausalMask, "causality", r"input at position 1 changes the logits at position 0 by up to \d"),
    (LeaksAtPosition4, "causality", r"input at position 4 changes the logits at position 2 by up to \d"),
    (MixesRows, "batch", r"out of its batch changes the logits at position \d"),
    (RestartsPositions, "cache", r"a token at a time changes the logits at position [1-6] by up to \d"),
    (lambda size: TinyTranslator(size + 1), "shape", r"expected logits of shape \(3, 7, \d+\)"),
    (lambda size: TinyTranslator(5), "shape", "the model raised IndexError"),
])
def test_check_model_finds_a_fault(dls, model, failure, message):
    report = check_model(model, dls)
    assert not report and report.failures == [failure]
    assert re.search(message, repr(report))


@pytest.mark.parametrize("changes", [{}, *({"arch": "gru", "attention": x} for x in ("none", "course", "luong"))])
def test_check_model_passes_the_course_models_and_keeps_their_mode(dls, changes):
    model = build_model(len(dls.tokenizer), get_settings(**changes))
    assert [result.status for result in check_model(model, dls).results.values()] == ["passed"] * 5
    assert all(module.training for module in model.modules())


def test_check_model_skips_the_cache_of_a_plain_module(dls):
    report = check_model(TorchTransformer, dls)
    assert report and report.results["cache"].status == "skipped"


@pytest.mark.parametrize("target", [[300, 301], [300, 301, 302]], ids=["unequal lengths", "equal lengths"])
def test_the_attention_map_is_the_cross_attention(dls, target):
    tokenizer, source = dls.tokenizer, [310, 311, 312]
    inputs = torch.tensor([[*source, tokenizer.eos_id]]), torch.tensor([[tokenizer.bos_id, *target]])
    ours, theirs = build_model(len(tokenizer), get_settings(**SHAPE)).eval(), TorchTransformer(len(tokenizer)).eval()
    calls, layers = [], [ours.decoder[0].cross_attention, theirs.transformer.decoder.layers[0].multihead_attn]
    for model, layer in zip((ours, theirs), layers):
        with layer.register_forward_pre_hook(lambda _, arguments: calls.append(arguments)):
            model(*inputs)
    x, (keys, _), _ = calls[0]
    expected = [(split_heads(layers[0].q_proj(x), 4) @ keys.mT / 8**0.5).softmax(-1)]
    expected.append(layers[1](*calls[1], average_attn_weights=False)[1])
    for model, weights in zip((ours, theirs), expected):
        torch.testing.assert_close(compute_attention_map(model, tokenizer, source, target)[0], weights)
    with pytest.raises(UserError, match="no attention to show"):
        compute_attention_map(TinyTranslator(len(tokenizer)), tokenizer, source, target)


def test_position_vectors_come_from_the_model(dls):
    class WithoutPositions(Transformer):
        def embed(self, ids, start=0):
            return self.embedding(ids)

    def compute(model):
        model = build_model(len(dls.tokenizer), get_settings(**SHAPE), model)
        return compute_position_vectors(model, dls.tokenizer, 20)

    torch.testing.assert_close(compute(None), build_positional_encoding(torch.arange(20), 32))
    learned = TorchTransformer(len(dls.tokenizer))
    torch.testing.assert_close(compute(learned), learned.positions.weight[:20] * 32**0.5)
    assert compute(WithoutPositions) is None and compute(TinyTranslator) is None
