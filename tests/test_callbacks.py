"""Edge cases of the loss, the callbacks, the Learner and checkpoints."""

import math
import warnings

import pytest
import torch
import torch.nn.functional as F
from fastai.callback.core import Callback
from fastai.callback.progress import ProgressCallback
from fastcore.imports import noop
from torch import nn
from torch.nn.utils import parameters_to_vector

from hw5lib.data.batches import translation_dls
from hw5lib.data.phrases import phrases
from hw5lib.data.subwords import PAD
from hw5lib.errors import UserError
from hw5lib.settings import get_settings
from hw5lib.storage.directory import BEST, LAST
from hw5lib.storage.tensors import read_tensors
from hw5lib.storage.weights import get_weights
from hw5lib.train.checkpoints import Checkpoints, save_training_state
from hw5lib.train.learner import FreeRunning, translation_learner
from hw5lib.train.loss import compute_token_loss

MODEL_SHAPE = {"width": 16, "hidden": 32, "encoder_layers": 1, "decoder_layers": 1}
SETTINGS = get_settings(**MODEL_SHAPE, precision="fp32")
RESUME_SETTINGS = get_settings(SETTINGS, dropout=0.2, epochs=2, accumulate=2, schedule="noam", warmup=8)
BATCH_COUNT = 11


@pytest.fixture(scope="module")
def dls():
    dls = translation_dls(phrases(600), src="en", tgt="zh", max_tokens=256, held_out=12, device="cpu")
    dls.train.batch_sampler.batch_slices = dls.train.batch_sampler.batch_slices[:BATCH_COUNT]
    assert len(dls.train) == BATCH_COUNT
    return dls


def build_learner(dls, preset=SETTINGS, **changes):
    learn = translation_learner(dls, preset, **changes).remove_cb(ProgressCallback)
    learn.logger = noop
    return learn


def get_weight_vector(learn):
    return parameters_to_vector(learn.model.parameters()).detach()


class Interrupt(Callback):
    "Raise `KeyboardInterrupt` after the backward pass at `position`, which is (epoch, batch index)."

    def __init__(self, position):
        self.position = position

    def after_backward(self):
        if (self.epoch, self.iter) == self.position:
            raise KeyboardInterrupt


class GradientRecorder(Callback):
    def before_fit(self):
        self.gradients = []

    def before_step(self):
        self.gradients.append(parameters_to_vector(self.update_state.get_gradients()))


def compute_first_gradient(dls, **changes):
    learn = build_learner(dls, **changes)
    learn.fit(1, cbs=[recorder := GradientRecorder()])
    return recorder.gradients[0]


def compute_relative_error(actual, expected):
    return ((actual - expected).norm() / expected.norm()).item()


@pytest.mark.parametrize("pass_count", [1, 2])
def test_a_batch_of_padding_has_zero_loss_and_gradient(pass_count):
    logits = torch.randn(pass_count, 2, 3, 8, requires_grad=True)
    loss = compute_token_loss(nn.CrossEntropyLoss(label_smoothing=0.1), list(logits), torch.full((2, 3), PAD), PAD, 0.7)
    assert loss == 0 and not torch.autograd.grad(loss, logits)[0].any()


@pytest.mark.parametrize("pad_id", [0, 3])
def test_one_pass_has_no_rdrop_penalty_and_ignores_pad_id(pad_id):
    logits, target = torch.randn(4, 5, 8), torch.arange(20).view(4, 5) % 8
    actual = compute_token_loss(nn.CrossEntropyLoss(label_smoothing=0.1), [logits], target, pad_id, rdrop=0.7)
    torch.testing.assert_close(actual, F.cross_entropy(logits.mT, target, ignore_index=pad_id, label_smoothing=0.1))


def test_rdrop_without_dropout_leaves_the_accumulated_gradient_unchanged(dls):
    settings = get_settings(SETTINGS, dropout=0, accumulate=2)
    actual = compute_first_gradient(dls, preset=get_settings(settings, rdrop=1.0))
    assert compute_relative_error(actual, compute_first_gradient(dls, preset=settings)) < 5e-3


def test_rdrop_with_dropout_changes_the_gradient(dls):
    gradients = [compute_first_gradient(dls, dropout=0.3, rdrop=rdrop) for rdrop in (5.0, 1e-9)]
    assert compute_relative_error(*gradients) > 0.01


@pytest.mark.parametrize("max_tokens", [64, 1024])
def test_validation_loss_is_the_mean_over_all_real_tokens(dls, max_tokens):
    learn = build_learner(dls)
    learn.fit(2, 0.02)
    learn.scores = {}  # as on the learner that `train` returns
    with warnings.catch_warnings(), torch.no_grad():
        warnings.filterwarnings("error", "You are shadowing")
        actual = learn.validate(dl=dls.test_dl(dls.held_out["valid"], max_tokens=max_tokens))[0]
        outputs = [(learn.model(*inputs)[target != PAD], target[target != PAD]) for *inputs, target in dls.valid]
    logits, target = map(torch.cat, zip(*outputs))
    assert actual == pytest.approx(F.cross_entropy(logits, target, label_smoothing=0.1).item(), abs=1e-4)


def test_an_interrupted_validation_leaves_autocast_off(dls):
    class InterruptForwardPass(Callback):
        def after_pred(self):
            assert torch.is_autocast_enabled("cpu")
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        build_learner(dls, precision="bf16").validate(cbs=[InterruptForwardPass()])
    assert not torch.is_autocast_enabled("cpu")


def test_a_learner_refuses_a_data_setting(dls):
    with pytest.raises(UserError, match="max_tokens shapes the data"):
        build_learner(dls, max_tokens=100)


def test_a_diverging_fit_raises(dls):
    with pytest.raises(UserError, match="training diverged"):
        build_learner(dls, lr=100, schedule="constant").fit_preset(40)


def test_divergence_ends_lr_find_and_restores_the_weights(dls, tmp_path):
    learn = build_learner(dls)
    learn.path, expected = tmp_path, get_weight_vector(learn)
    learn.lr_find(start_lr=100, end_lr=1000, stop_div=False, show_plot=False, suggest_funcs=None)
    assert 30 <= len(learn.recorder.lrs) < 100 and torch.equal(get_weight_vector(learn), expected)


def test_another_preset_changes_the_model_and_keeps_the_data_settings(dls):
    learn = build_learner(dls, "simple", rdrop=1.0, **MODEL_SHAPE)
    assert (learn.settings.arch, learn.settings.max_tokens, learn.settings.cleaning) == ("gru", 256, "keep")
    learn.fit_preset(1)
    assert all(map(math.isfinite, learn.final_record))
    assert len(learn.update_state.gradient_norms) == math.ceil(BATCH_COUNT / 2)


def test_the_seed_determines_the_initial_weights(dls):
    first, repeated, other = (get_weight_vector(build_learner(dls, seed=seed)) for seed in (1, 1, 2))
    assert torch.equal(first, repeated) and not torch.equal(first, other)


def test_one_learner_resumes_exactly_after_repeated_interrupts(dls, tmp_path):
    (uninterrupted := build_learner(dls, RESUME_SETTINGS)).fit_preset()
    learn = build_learner(dls, RESUME_SETTINGS)
    # Before any checkpoint, within an accumulated update, and on each side of an epoch's end.
    for position in (0, 0), (0, 3), (0, BATCH_COUNT - 1), (1, 0), (1, 4):
        with pytest.raises(KeyboardInterrupt):
            learn.fit_preset(cbs=[Checkpoints(tmp_path, save_seconds=0), Interrupt(position)])
    for _ in range(2):  # the second fit has no epoch left to train
        learn.fit_preset(cbs=[Checkpoints(tmp_path, save_seconds=0)])
        assert torch.equal(get_weight_vector(learn), get_weight_vector(uninterrupted))
    assert learn.final_record[1:] == uninterrupted.final_record[1:]


@pytest.mark.parametrize("changes, fit_method, tolerance", [
    ({"arch": "gru", "schedule": "decay", "rdrop": 1.0, "hidden": 8}, "fit_preset", 0),
    ({}, "fit_one_cycle", 1e-5),  # fastai accumulates `pct_train`, so a resumed fit rounds it differently
])
def test_a_schedule_resumes_within_an_epoch(dls, tmp_path, changes, fit_method, tolerance):
    def fit_learner(*callbacks):
        learn = build_learner(dls, RESUME_SETTINGS, **changes)
        getattr(learn, fit_method)(1, cbs=callbacks)
        return get_weight_vector(learn)

    with pytest.raises(KeyboardInterrupt):
        fit_learner(Checkpoints(tmp_path, save_seconds=0), Interrupt((0, 5)))
    assert read_tensors(tmp_path / LAST)[1]["share"] == 4 / BATCH_COUNT
    torch.testing.assert_close(fit_learner(Checkpoints(tmp_path)), fit_learner(), atol=tolerance, rtol=0)


def test_a_custom_callback_resumes_from_its_state_dict(dls, tmp_path):
    class TokenCounter(Callback):
        def before_fit(self):
            self.token_count, self.batch_count = torch.tensor(0), 0

        def after_backward(self):
            self.token_count, self.batch_count = self.token_count + (self.y != PAD).sum(), self.batch_count + 1

        def state_dict(self):
            return {"token_count": self.token_count, "batch_count": self.batch_count}

        def load_state_dict(self, state):
            self.token_count, self.batch_count = state["token_count"], state["batch_count"]

    with pytest.raises(KeyboardInterrupt):
        callbacks = [TokenCounter(), Checkpoints(tmp_path, save_seconds=0), Interrupt((1, 5))]
        build_learner(dls, RESUME_SETTINGS).fit_preset(cbs=callbacks)
    build_learner(dls, RESUME_SETTINGS).fit_preset(cbs=[resumed := TokenCounter(), Checkpoints(tmp_path)])
    build_learner(dls, RESUME_SETTINGS).fit_preset(cbs=[uninterrupted := TokenCounter()])
    assert resumed.batch_count == 2 * BATCH_COUNT and resumed.token_count == uninterrupted.token_count


def test_non_finite_weights_do_not_replace_the_last_checkpoint(dls, tmp_path):
    learn = build_learner(dls)
    learn.fit_preset(1, cbs=[Checkpoints(tmp_path)])
    expected = (tmp_path / LAST).read_bytes()
    learn.model.output.weight.data[0, 0] = torch.nan
    with pytest.raises(UserError, match="no longer finite"):
        save_training_state(learn, tmp_path / LAST)
    assert (tmp_path / LAST).read_bytes() == expected


def test_a_run_that_stopped_early_trains_no_further_when_resumed(dls, tmp_path):
    for _ in range(2):
        build_learner(dls, lr=1e-30, epochs=10, patience=2).fit_preset(cbs=[checkpoints := Checkpoints(tmp_path)])
        assert len(checkpoints.history) == 3


def test_the_best_checkpoint_holds_the_best_epoch_and_not_the_last(dls, tmp_path):
    class DecreasingBleu(Callback):
        order = FreeRunning.order + 1

        def after_validate(self):
            self.free_running.scores["bleu"] = 30.0 - self.epoch

    build_learner(dls, RESUME_SETTINGS).fit_preset(cbs=[Checkpoints(tmp_path), DecreasingBleu()])
    (first_epoch := build_learner(dls, RESUME_SETTINGS)).fit_preset(1)
    actual = {name: tensor for name, tensor in read_tensors(tmp_path / BEST)[0].items() if "/" not in name}
    torch.testing.assert_close(actual, get_weights(first_epoch.model), atol=0, rtol=0)
