"""What every language model promises as library code. The lessons test the mathematics."""

import pkgutil
from importlib import import_module

import pytest
import torch
from fastai.callback.rnn import ModelResetter
from fastai.data.core import DataLoaders
from fastai.learner import Learner
from fastai.losses import CrossEntropyLossFlat
from fastai.metrics import accuracy
from fastai.text.learner import TextLearner

from hw5lib import lm
from hw5lib.errors import UserError

ARGUMENTS = {
    lm.LMModel1: (),
    lm.LMModel2: (),
    lm.LMModel3: (),
    lm.LMModel4: (),
    lm.LMModel5: (2,),
    lm.LMModel6: (2,),
    lm.LMModel7: (2, 0.1),
    lm.LMModel8: (2, 0.1),
}
every_model = pytest.mark.parametrize("kind", ARGUMENTS)
stateful_models = pytest.mark.parametrize("kind", [kind for kind in ARGUMENTS if issubclass(kind, lm.StatefulModel)])
VOCAB = lm.WordVocab("abcde")
CYCLE = VOCAB.encode("abcde" * 200)


def build(kind):
    torch.manual_seed(0)
    return kind(len(VOCAB), 16, *ARGUMENTS[kind])


def words(rows, length):
    return torch.randint(len(VOCAB), (rows, length))


def logits(model, x):
    output = model(x)
    return output[0] if isinstance(output, tuple) else output


def last_logits(model, x):
    return logits(model, x).reshape(len(x), -1, len(VOCAB))[:, -1]


def test_star_import_gives_every_public_name():
    modules = [import_module(f"hw5lib.lm.{module.name}") for module in pkgutil.iter_modules(lm.__path__)]
    assert sorted(lm.__all__) == sorted(name for module in modules for name in module.__all__)


def test_star_import_replaces_none_of_fastais_names():
    assert set(lm.__all__) & set(vars(import_module("fastai.text.all"))) == set()


@every_model
def test_batch_size_and_length_may_change_between_calls(kind):
    model = build(kind).eval()
    for rows, length in (4, 3), (1, 20), (7, 5):
        x = words(rows, length)
        torch.testing.assert_close(logits(model, x), logits(build(kind).eval(), x))


@stateful_models
def test_reading_in_pieces_equals_reading_at_once_until_reset(kind):
    model, x = build(kind).eval(), words(3, 14)
    at_once = last_logits(model, x)
    assert not torch.allclose(last_logits(model, x[:, :1]), last_logits(build(kind).eval(), x[:, :1]))
    model.reset()
    in_pieces = [last_logits(model, piece) for piece in x.split([1, 9, 3, 1], dim=1)][-1]
    torch.testing.assert_close(in_pieces, at_once)


@stateful_models
def test_state_is_not_saved(kind):
    used, new = build(kind).eval(), build(kind).eval()
    used(words(3, 5))
    assert used.state is not None
    new.load_state_dict(used.state_dict())
    assert set(used.state_dict()) == set(dict(used.named_parameters(remove_duplicate=False)))
    assert new.state is None


@stateful_models
@pytest.mark.parametrize("device", ["meta", *["cuda"] * torch.cuda.is_available()])
def test_state_follows_the_device(kind, device):
    model, x = build(kind), words(3, 5)
    model(x)
    model.to(device)
    assert {state.device.type for state in model.buffers()} == {device}
    assert logits(model, x.to(device)).device.type == device


@every_model
def test_training_goes_on_across_autocast_and_inference_mode(kind, monkeypatch):
    if not torch.ops.mkldnn._is_mkldnn_bf16_supported():  # on AVX2, autocast sends any nn.LSTM to a missing kernel
        monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    model, x = build(kind), words(3, 5)
    with torch.autocast("cpu", torch.bfloat16):
        for _ in range(2):
            assert logits(model, x).dtype == torch.bfloat16
    logits(model, x).sum().backward()
    with torch.inference_mode():
        model(x)
    logits(model, x).sum().backward()
    assert all(weight.grad.isfinite().all() and weight.grad.any() for weight in model.parameters())


@every_model
def test_learns_under_the_books_calls_and_then_writes(kind):
    model = build(kind)
    parts = lm.split_samples(lm.make_samples(CYCLE, 3, every_word=logits(model, words(1, 3)).ndim == 3))
    dls = DataLoaders.from_dsets(*[lm.group_chunks(part, 16) for part in parts], bs=16, drop_last=True, shuffle=False)
    options = {"loss_func": CrossEntropyLossFlat(), "metrics": accuracy}
    if isinstance(model, lm.LMModel7):
        learn = TextLearner(dls, model, **options)
    else:
        learn = Learner(dls, model, cbs=ModelResetter if hasattr(model, "reset") else None, **options)
    learn.fit_one_cycle(3, 3e-2)
    assert lm.last_accuracy(learn) > 0.95
    assert lm.generate(model.train(), VOCAB, "a b c", 6) == "d e a b c d"
    assert model.training and not list(model.buffers())  # generate left no state behind


def test_lmmodel7_in_a_plain_learner_says_what_to_use():
    learn = Learner(lm.stream_dls(CYCLE, 4, bs=8), build(lm.LMModel7), loss_func=CrossEntropyLossFlat())
    with pytest.raises(UserError, match="TextLearner"):
        learn.fit(1)


@pytest.mark.parametrize("kind", [lm.LMModel4, lm.LMModel8])
def test_lm_learner_works_with_fastais_tools(kind, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    learn = lm.lm_learner(lm.stream_dls(CYCLE, 4, bs=8), build(kind), quiet=False)
    assert 1e-7 < learn.lr_find(show_plot=False).valley < 10
    torch.testing.assert_close(learn.model.state_dict(), build(kind).state_dict())
    learn.fit_one_cycle(2, 3e-2)
    learn.save("model")
    again = lm.lm_learner(learn.dls, build(kind)).load("model")
    predictions, targets = again.get_preds()
    assert torch.equal(targets.flatten(), CYCLE[797 : 797 + 6 * 8 * 4])  # all six validation batches
    assert lm.lm_accuracy(predictions, targets) == pytest.approx(lm.last_accuracy(learn), abs=1e-3)
    assert lm.last_accuracy(learn) > 0.9


@every_model
def test_generate_ignores_and_keeps_the_state_of_an_earlier_call(kind):
    used, reference, x = build(kind).eval(), build(kind).eval(), words(1, 5)
    used(x), reference(x)
    received_states = []
    hook = used.register_forward_pre_hook(lambda model, _: received_states.append(list(model.buffers())))
    lm.generate(used, VOCAB, "a b c", 1)
    hook.remove()
    assert received_states == [[]]
    torch.testing.assert_close(logits(used, x), logits(reference, x), rtol=0, atol=0)
