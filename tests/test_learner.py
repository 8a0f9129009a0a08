"""What works on a stock fastai Learner gives the right answer on ours, or a UserError."""

import os
import subprocess
import sys
from collections import Counter
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from conftest import SMALL
from fastai.callback.core import Callback
from fastai.callback.fp16 import MixedPrecision
from fastai.callback.progress import ProgressCallback
from fastai.callback.tracker import SaveModelCallback
from fastai.callback.training import GradientAccumulation, GradientClip, ShortEpochCallback
from fastai.interpret import Interpretation
from fastai.losses import CrossEntropyLossFlat, LabelSmoothingCrossEntropy
from fastai.metrics import CorpusBLEUMetric, F1Score, Perplexity, accuracy
from fastai.optimizer import SGD, Adam
from fastcore.imports import noop
from student_models import TinyTranslator
from torch import nn
from torch.nn.utils import parameters_to_vector

from hw5lib.data.batches import translation_dls
from hw5lib.errors import UserError
from hw5lib.performance import kernels
from hw5lib.score import score
from hw5lib.settings import Settings, get_settings
from hw5lib.train.callbacks import HalfPrecision
from hw5lib.train.checkpoints import Checkpoints
from hw5lib.train.learner import translation_learner
from hw5lib.train.optim import find_hidden_matrices
from hw5lib.train.run import train
from hw5lib.translate import Translator

DATA_SETTINGS = {"max_tokens": 512, "held_out": 12}
SHAPE = {name: value for name, value in SMALL.items() if name not in DATA_SETTINGS}


@pytest.fixture(scope="module")
def dls(corpus):
    return translation_dls(corpus, device="cpu", **DATA_SETTINGS)


@pytest.fixture
def build_learner(dls, tmp_path):
    def build(**options):
        shape = {} if "model" in options else SHAPE
        learn = translation_learner(dls, **shape | {"precision": "fp32"} | options).remove_cb(ProgressCallback)
        learn.logger, learn.path = noop, tmp_path
        return learn

    return build


@pytest.fixture(scope="module")
def trained(dls):
    learn = translation_learner(dls, lr=0.02, precision="fp32", **SHAPE).remove_cb(ProgressCallback)
    learn.logger = noop
    learn.fit_preset(8)
    return learn


def get_weights(module):
    return parameters_to_vector(module.parameters()).detach()


class GradientLog(Callback):
    """At the default order, as a student's callback is."""

    def before_fit(self):
        self.gradients = []

    def before_step(self):
        self.gradients.append(parameters_to_vector(p.grad for p in self.model.parameters() if p.grad is not None))


def get_first_gradient(learn, *callbacks):
    log = GradientLog()
    learn.fit(1, cbs=[log, *callbacks, ShortEpochCallback(0)])
    return log.gradients[0]


def compute_plain_gradient(learn, loss_func=None):
    source_ids, decoder_input_ids, target = learn.dls.train.one_batch()
    logits = learn.model(source_ids, decoder_input_ids)[target != 0]
    loss = (loss_func or partial(F.cross_entropy, label_smoothing=0.1))(logits, target[target != 0])
    return parameters_to_vector(torch.autograd.grad(loss, list(learn.model.parameters())))


def assert_close_norm(actual, expected, tolerance=1e-4):
    assert (actual - expected).norm() < tolerance * expected.norm()


@pytest.mark.parametrize("edit_output", [
    lambda model: None,
    lambda model: setattr(model.output, "bias", nn.Parameter(torch.randn(model.output.out_features))),
    lambda model: model.output.register_forward_hook(lambda layer, inputs, logits: 3 * logits),
    lambda model: model.register_forward_hook(lambda layer, inputs, logits: 3 * logits),
    lambda model: setattr(model, "output", nn.Sequential(nn.Tanh(), model.output)),
    lambda model: setattr(model, "forward", lambda *inputs: type(model).forward(model, *inputs) / 2),
], ids=["unchanged", "bias", "layer hook", "model hook", "another layer", "another forward"])
def test_the_gradient_is_that_of_the_edited_model(build_learner, edit_output):
    learn = build_learner(dropout=0)
    edit_output(learn.model)
    expected = compute_plain_gradient(learn)
    assert_close_norm(get_first_gradient(learn), expected)


@pytest.mark.parametrize("loss_func", [
    CrossEntropyLossFlat(), LabelSmoothingCrossEntropy(0.3), nn.CrossEntropyLoss(label_smoothing=0.4),
    lambda logits, target: F.multi_margin_loss(logits, target),
], ids=["flat", "smoothed", "torch", "function"])
def test_a_loss_function_sees_no_padding(build_learner, loss_func):
    learn = build_learner(dropout=0, loss_func=loss_func)
    assert (learn.dls.train.one_batch()[2] == 0).any()
    expected = compute_plain_gradient(learn, loss_func)
    assert_close_norm(get_first_gradient(learn), expected)


def test_metrics_count_each_real_token_once(build_learner, dls):
    shapes = []

    def record_shapes(logits, target):
        shapes.append((len(logits), len(target), logits.shape[1], bool((target == 0).any())))
        return 0.0

    learn = build_learner(metrics=[accuracy, Perplexity(), F1Score(average="micro"), record_shapes], rdrop=1.0)
    learn.recorder.train_metrics = True
    learn.fit(1)
    train_epoch = learn.dls.train.epoch - 1
    assert all((rows, size, has_pad) == (count, len(dls.tokenizer), False) for rows, count, size, has_pad in shapes)
    train_count = sum(dls.train_ds.lengths[indices, 1].sum() for indices in dls.train.batch_sampler(train_epoch))
    assert sum(rows for rows, *_ in shapes) == train_count + dls.valid_ds.lengths[:, 1].sum()
    outputs = [(learn.model(*inputs)[target != 0], target[target != 0]) for *inputs, target in dls.valid]
    logits, target = map(torch.cat, zip(*outputs))
    row, expected = learn.epoch_history.epoch_rows[0], (logits.argmax(1) == target).float().mean().item()
    assert row["valid_accuracy"] == pytest.approx(expected) == row["valid_f1_score"] and expected > 0
    assert row["valid_loss"] == pytest.approx(F.cross_entropy(logits, target, label_smoothing=0.1).item(), rel=1e-5)


@pytest.mark.parametrize("event", ["after_pred", "after_loss", "after_batch"])
@pytest.mark.parametrize("micro_batch_tokens", [2048, 150])
def test_a_callback_reads_the_logits_of_the_batch(build_learner, event, micro_batch_tokens):
    learn, logits = build_learner(dropout=0), []
    learn.micro_batch_tokens = micro_batch_tokens
    expected = learn.model(*learn.dls.train.one_batch()[:2])
    get_first_gradient(learn, Callback(**{event: lambda self: logits.append(self.pred)}))
    torch.testing.assert_close(logits[0], expected, atol=1e-5, rtol=1e-4)


def test_a_callback_changes_the_logits_and_the_loss(build_learner):
    def add_penalty(self):
        self.learn.loss_grad = self.loss_grad + self.pred[self.y != 0].square().mean()

    learn = build_learner(dropout=0)
    expected = compute_plain_gradient(learn, lambda x, y: learn.loss_func(x, y) + x.square().mean())
    assert_close_norm(get_first_gradient(learn, Callback(before_backward=add_penalty)), expected)
    learn = build_learner(dropout=0)
    expected = compute_plain_gradient(learn, lambda x, y: F.cross_entropy(2 * x, y, label_smoothing=0.1))
    doubling = Callback(after_pred=lambda self: setattr(self.learn, "pred", 2 * self.pred))
    assert_close_norm(get_first_gradient(learn, doubling), expected)


@pytest.mark.parametrize("changes", [{"dropout": 0}, {"dropout": 0, "accumulate": 2}, {"dropout": 1e-9, "rdrop": 1}])
def test_micro_batches_fire_each_event_once_and_keep_the_gradient(build_learner, dls, changes):
    results = []
    for micro_batch_tokens in 150, 2048:
        learn, counts, log = build_learner(**changes), Counter(), GradientLog()
        learn.micro_batch_tokens = micro_batch_tokens
        handlers = {
            name: lambda self, name=name, counts=counts: counts.update([name] * self.training)
            for name in ("before_batch", "after_backward", "after_batch")
        }
        compute_features = learn._compute_features
        learn._compute_features = lambda *x, f=compute_features, c=counts: c.update(["forward"]) or f(*x)
        learn.fit(1, cbs=[Callback(**handlers), log])
        assert [counts[name] for name in handlers] == [len(dls.train)] * 3
        results.append((counts["forward"], log.gradients[0]))
    assert results[0][0] > 2 * results[1][0]
    assert_close_norm(results[0][1], results[1][1])


def test_a_replaced_model_or_layer_is_trained(build_learner, dls):
    learn = build_learner()
    learn.fit(1)
    old_model, old_weights = learn.model, get_weights(learn.model)
    learn.model = TinyTranslator(len(dls.tokenizer), 16)
    before = get_weights(learn.model)
    learn.fit_one_cycle(1)
    assert (get_weights(learn.model) != before).float().mean() > 0.5
    assert torch.equal(get_weights(old_model), old_weights)
    learn.model.output = nn.Linear(16, len(dls.tokenizer))
    before = get_weights(learn.model.output)
    learn.fit(1)
    assert (get_weights(learn.model.output) != before).all()
    assert Translator.from_learner(learn).description.model_class == "TinyTranslator"


@pytest.mark.parametrize("precision, accumulate", [("fp16", 1), ("fp32", 2)])
def test_before_step_sees_unscaled_gradients(build_learner, precision, accumulate):
    class StopAfterUpdate(Callback):
        def after_step(self):
            raise KeyboardInterrupt

    norms = []
    for max_norm in 1e-2, 1e3:
        learn = build_learner(precision=precision, accumulate=accumulate, dropout=0, clip=1e-4)
        log, late_log = GradientLog(), type("LateLog", (GradientLog,), {"order": 99})()
        expected = compute_plain_gradient(learn).norm().item()
        with pytest.raises(KeyboardInterrupt):
            learn.fit(1, cbs=[log, GradientClip(max_norm), late_log, StopAfterUpdate()])
        assert log.gradients[0].norm().item() == pytest.approx(expected, rel=0.02 if accumulate == 1 else 0.5)
        norms.append(late_log.gradients[0].norm().item())
    assert norms == pytest.approx([1e-2, log.gradients[0].norm().item()], rel=1e-3)


def test_precision_methods_replace_the_precision(build_learner):
    learn, dtypes = build_learner(), []
    learn.model.encoder[0].feed_forward.register_forward_hook(lambda _, inputs, output: dtypes.append(output.dtype))
    for method, expected in (learn.to_bf16, torch.bfloat16), (learn.to_fp16, torch.half), (learn.to_fp32, torch.float):
        get_first_gradient(method())
        assert dtypes[0] == expected and sum(isinstance(callback, HalfPrecision) for callback in learn.cbs) == 1
        dtypes.clear()
    for callback, message in (MixedPrecision(), "call to_bf16"), (GradientAccumulation(), "set accumulate"):
        with pytest.raises(UserError, match=message):
            learn.fit_preset(1, cbs=callback)
    assert not hasattr(learn, "rate_schedule")


@pytest.mark.parametrize("changes", [{}, {"optimizer": "adamw"}, {"arch": "gru"}, {"opt_func": Adam}])
def test_each_group_has_its_own_rate_and_freezes(build_learner, changes):
    def fit_and_find_changed(learn, fit):
        def get_matrices():  # fastai goes on training the normalisation layers of a frozen group
            parts = learn.model.encoder, learn.model.decoder
            return [parameters_to_vector(p for p in part.parameters() if p.dim() == 2).detach() for part in parts]

        before = get_matrices()
        fit()
        return [not torch.equal(*pair) for pair in zip(before, get_matrices())]

    learn = build_learner(**changes)
    assert fit_and_find_changed(learn, partial(learn.fit, 1, [0.0, 1e-2])) == [False, True]
    learn.lr = [1e-2, 0.0]
    assert fit_and_find_changed(learn, partial(learn.fit_preset, 1)) == [True, False]
    learn.freeze()
    assert fit_and_find_changed(learn, partial(learn.fit_one_cycle, 1, 1e-2)) == [False, True]
    learn.unfreeze()
    assert fit_and_find_changed(learn, partial(learn.fit_one_cycle, 1, slice(1e-3, 1e-2))) == [True, True]


def test_a_plain_module_freezes_by_its_splitter(build_learner):
    with pytest.raises(UserError, match="pass splitter="):
        build_learner(model=TinyTranslator).freeze()

    def split(model):
        return [list(part.parameters()) for part in (model.embedding, model.encoder, model.decoder, model.output)]

    learn = build_learner(model=TinyTranslator, splitter=split)
    before = [get_weights(part) for part in learn.model.children()]
    learn.freeze_to(2)
    learn.fit(1)
    assert [torch.equal(x, get_weights(part)) for x, part in zip(before, learn.model.children())] == [1, 1, 0, 0]
    learn.fine_tune(1)
    assert not torch.equal(before[0], get_weights(learn.model.embedding))


def test_muon_picks_its_matrices_by_layer_type():
    model = nn.ModuleDict({
        "words": nn.Embedding(50, 8), "not_an_embedding": nn.Linear(8, 50), "output": nn.Linear(50, 8),
        "head": nn.Linear(8, 50),
    })
    model.positions = nn.Parameter(torch.zeros(9, 8))
    assert set(find_hidden_matrices(model, 50)) == {model.not_an_embedding.weight, model.output.weight}


@pytest.mark.parametrize("opt_func", [partial(SGD, mom=0.9), Adam, partial(torch.optim.RMSprop, lr=1e-3)])
def test_another_optimizer_and_a_stateful_callback_resume_exactly(build_learner, opt_func, tmp_path):
    class WeightAverage(Callback):
        def before_fit(self):
            self.state = {"count": 0, "tensors": {"mean": get_weights(self.model)}}

        def after_step(self):
            self.state["count"] += 1
            self.state["tensors"]["mean"].lerp_(get_weights(self.model), 0.1)

        def state_dict(self):
            return self.state

        def load_state_dict(self, state):
            self.state = state

    def fit(epochs, *callbacks):
        learn = build_learner(opt_func=opt_func, cbs=WeightAverage)
        learn.fit(epochs, cbs=callbacks)
        return get_weights(learn.model), learn.weight_average.state

    fit(1, Checkpoints(tmp_path))
    torch.testing.assert_close(fit(2, Checkpoints(tmp_path)), fit(2), atol=0, rtol=0)


def test_translate_is_the_translators(trained):
    lines = ["  I  bought\u200b two books. ", "", "I bought two books. " * 12]
    assert trained.translate(lines) == Translator.from_learner(trained).translate(lines)
    assert trained.translate(lines)[:2] == [*trained.translate(["I bought two books."]), ""]
    with pytest.raises(UserError, match="square brackets"):
        trained.translate("Hello")


@pytest.mark.parametrize("event", ["before_batch", "after_pred", "after_batch"])
def test_using_the_model_during_training_changes_nothing(build_learner, event):
    def use_model(self):
        if self.training and self.iter == 1:
            self.learn.predict("I bought two books.")
            self.learn.summary()
            self.learn.save("middle")

    learns = [build_learner(precision="bf16") for _ in range(2)]
    for learn, callbacks in zip(learns, ([Callback(**{event: use_model})], [])):
        learn.dls.train.epoch = 0
        learn.model.encoder[0].train = lambda mode, layer=learn.model.encoder[0]: nn.Module.train(layer, False)
        learn.fit(1, cbs=callbacks)
    assert torch.equal(*(get_weights(learn.model) for learn in learns))


def test_predict_gives_the_translation_first(trained, dls):
    translation, ids, probabilities = trained.predict("I bought two books.")
    assert [translation] == trained.translate(["I bought two books."]) == dls.tokenizer.decode([ids.tolist()])
    assert probabilities.shape == (len(ids), len(dls.tokenizer))
    torch.testing.assert_close(probabilities.sum(1), torch.ones(len(ids)))
    assert trained.predict("Yes.", with_input=True)[0] == "Yes."


@pytest.mark.parametrize("ds_idx", [0, 1])
def test_get_preds_is_in_the_order_of_the_data_set(trained, dls, ds_idx):
    sources, logits, targets, decoded, losses = trained.get_preds(ds_idx, None, True, True, True, act=noop)
    dataset = dls[ds_idx].dataset
    assert len(logits) == len(losses) == len(dataset)
    for index in range(0, len(dataset), 3):
        source_ids, target = dataset[index]
        assert torch.equal(sources[index], source_ids) and torch.equal(targets[index], target)
        decoder_input_ids = F.pad(target[:-1], (1, 0), value=dls.tokenizer.bos_id)
        expected = trained.model.eval()(source_ids[None], decoder_input_ids[None])[0]
        torch.testing.assert_close(logits[index], expected, atol=1e-4, rtol=1e-4)
        assert torch.equal(decoded[index], logits[index].argmax(1))
        assert losses[index] == pytest.approx(F.cross_entropy(expected, target, label_smoothing=0.1).item(), rel=1e-4)
    torch.testing.assert_close(trained.get_preds(ds_idx)[0][1], logits[1].softmax(1))


def test_a_test_loader_is_predicted_and_scored(trained, dls):
    pairs = dls.held_out["test"][:5]
    sources, references = map(list, zip(*pairs))
    predictions, targets = trained.get_preds(dl=dls.test_dl(sources))
    lengths = [len(ids) + 1 for ids in dls.tokenizer.encode(trained.translate(sources))]
    assert targets is None and [len(prediction) for prediction in predictions] == lengths
    loss, bleu, chrf = trained.validate(dl=dls.test_dl(pairs))
    assert chrf == score(trained.translate(sources, beam=1), references)["chrf"] != trained.validate()[2]
    with pytest.raises(UserError, match="needs a loader with references"):
        trained.validate(dl=dls.test_dl(sources))
    trained.validate()  # the failure left nothing locked


def test_the_worst_sentences_are_shown(trained, dls, capsys):
    losses, table = trained.get_preds(with_loss=True)[-1], trained.top_losses(3)
    expected = [dls.held_out["valid"][index] for index in losses.argsort(descending=True)[:3]]
    assert [tuple(row[1:3]) for row in table.rows] == expected and table.rows[0][0] == f"{losses.max():.2f}"
    assert Interpretation.from_learner(trained).top_losses(1)[1] == losses.argmax()
    trained.show_results(dl=dls.test_dl(["He ate lunch."]))
    assert trained.translate(["He ate lunch."])[0] in capsys.readouterr().out


def test_summary_counts_tied_and_frozen_weights(build_learner):
    learn = build_learner()
    learn.freeze()
    summary, total = learn.summary(), len(get_weights(learn.model))
    frozen = sum(parameter.numel() for parameter in learn.model.parameters() if not parameter.requires_grad)
    assert f"Total params: {total:,}" in summary and f"non-trainable params: {frozen:,}" in summary and frozen > 0
    assert "decoder.0.feed_forward.linear1" in summary
    assert "GRU" in build_learner(model=TinyTranslator).summary()


@pytest.mark.parametrize("options", [{}, {"model": TinyTranslator, "opt_func": Adam}], ids=["ours", "plain"])
def test_save_and_load_keep_the_weights_and_the_optimizer(build_learner, dls, options):
    first = build_learner(**options)
    first.fit(1, cbs=SaveModelCallback(fname="best"))
    first.save("saved")
    second = build_learner(seed=73, **options).load("saved")
    for learn in first, second:
        dls.train.epoch = 1
        learn.fit(1)
    assert torch.equal(get_weights(first.model), get_weights(second.model))
    before = get_weights(second.model)
    second.lr_find(num_it=12, show_plot=False, suggest_funcs=None)
    assert torch.equal(get_weights(second.model), before)


def test_export_points_to_translator_save(trained):
    with pytest.raises(UserError, match=r"Translator.from_learner\(learn\).save"):
        trained.export()


@pytest.mark.parametrize("options, message", [
    ({"attention": "none"}, "it needs arch=gru"), ({"arch": "gru", "heads": 2}, "it needs arch=transformer"),
    ({"warmup": 10}, "it needs schedule=noam"), ({"average": 2}, "give it to train"),
    ({"backtranslate": True}, "give it to train"), ({"rdrop": 1, "dropout": 0}, "needs a dropout above 0"),
    ({"model": TinyTranslator, "width": 32}, "width would have no effect on this model"),
    ({"loss_func": F.cross_entropy, "label_smoothing": 0}, "no effect with loss_func"),
    ({"opt_func": Adam, "optimizer": "muon"}, "no effect with opt_func"),
    ({"schedule": "noam"}, "call fit_preset"), ({"model": TinyTranslator, "compile": "on"}, "this model has none"),
])
def test_a_setting_without_effect_is_refused(build_learner, options, message):
    with pytest.raises(UserError, match=message):
        build_learner(**options).fit_one_cycle(1)


def test_settings_without_effect_are_refused_everywhere(corpus, tmp_path):
    for call in (
        partial(Settings, attention="none"), partial(get_settings, extra_ratio=3),
        partial(train, corpus, tmp_path, warmup=10), partial(train, corpus, tmp_path, model=TinyTranslator, heads=2),
    ):
        with pytest.raises(UserError, match="would have no effect"):
            call()
    assert get_settings("simple", arch="transformer").attention == Settings.attention
    dls = translation_dls(corpus, width=24, **DATA_SETTINGS)
    assert translation_learner(dls, "gru-tiny").model.target_embedding.embedding_dim == 24


def test_patience_init_and_weight_decay_work_on_a_learner(build_learner, trained, dls, tmp_path):
    learn = build_learner(lr=1e-30, patience=2)
    learn.fit_one_cycle(10)
    assert len(learn.recorder.values) == 3
    Translator.from_learner(trained).save(tmp_path / "parent")
    learn = translation_learner(dls, init=tmp_path / "parent")
    assert torch.equal(get_weights(learn.model), get_weights(trained.model))
    learn = build_learner(opt_func=Adam, weight_decay=0.37)
    get_first_gradient(learn)
    assert [group["wd"] for group in learn.opt.param_groups] == [0.37, 0.37]


def test_importing_everything_keeps_fastais_names_and_the_process():
    program = """
import os, torch, fastai.text.all as theirs
def get_state():
    return dict(os.environ), torch.get_num_threads(), torch.backends.cudnn.deterministic, torch.initial_seed()
before = get_state()
import hw5lib.all as ours
assert get_state() == before
assert {"Tokenizer", "SelfAttention", "PAD", "UNK", "BOS", "EOS"} <= set(dir(theirs))
replaced = [name for name in dir(theirs) if name[0] != "_" and getattr(ours, name) is not getattr(theirs, name)]
assert not replaced, replaced
"""
    process = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr


def test_a_fit_restores_the_process(build_learner):
    def get_state():
        return dict(os.environ), torch.get_num_threads(), torch.backends.cudnn.deterministic

    before = get_state()
    build_learner().fit(1)
    assert get_state() == before


def test_checkpoints_on_the_learner_act_in_a_fit_only(build_learner, tmp_path):
    learn = build_learner(cbs=Checkpoints(tmp_path / "run", save_seconds=0))
    learn.lr_find(num_it=8, show_plot=False, suggest_funcs=None)
    assert not (tmp_path / "run").exists()
    learn.fit(1)
    nn.init.zeros_(learn.model.decoder_norm.weight)
    learn.validate()
    assert (tmp_path / "run").exists() and not learn.model.decoder_norm.weight.any()
    with pytest.raises(UserError, match="cancelled a part of epoch 2"):
        learn.fit(2, cbs=ShortEpochCallback())


def test_validate_is_refused_during_a_fit(build_learner):
    learn = build_learner()
    with pytest.raises(UserError, match="call evaluate or get_preds"):
        learn.fit(1, cbs=Callback(after_batch=lambda self: self.learn.validate()))
    assert len(learn.validate()) == 3


def test_each_micro_batch_has_its_own_dropout_and_frozen_layers_stay(build_learner, monkeypatch):
    masks, dropout = [], kernels.apply_byte_dropout

    def record_dropout(x, *arguments, **options):
        masks.append(tuple((output := dropout(x, *arguments, **options)).flatten()[:200].eq(0).tolist()))
        return output

    monkeypatch.setattr(kernels, "apply_byte_dropout", record_dropout)
    learn = build_learner(dropout=0.5, tied=False)
    learn.micro_batch_tokens = 150
    learn.model.requires_grad_(False).output.requires_grad_(True)
    assert get_first_gradient(learn).shape == (learn.model.output.weight.numel(),)
    assert len(set(masks[:21])) == 21 and learn.train_iter == 1  # three micro-batches with seven calls each


def test_what_would_give_a_wrong_figure_is_refused(build_learner):
    with pytest.raises(UserError, match="reduction='sum', expected 'mean'"):
        build_learner(loss_func=CrossEntropyLossFlat(reduction="sum")).fit(1)
    with pytest.raises(UserError, match="scores teacher-forced guesses"):
        build_learner(metrics=CorpusBLEUMetric).validate()
    with pytest.raises(UserError, match="split must be one of valid, test"):
        build_learner().evaluate("train")


def test_fastais_keywords_are_accepted(build_learner, capsys):
    learn = build_learner().to_fp16(init_scale=8.0)
    get_first_gradient(learn)
    assert learn.half_precision.grad_scaler.get_scale() == 8
    learn.show_results(max_n=2, shuffle=True)
    assert len(capsys.readouterr().out.splitlines()) == 3
