"""Every method of the language models' Learner, on a text file and on human numbers, and saved language models."""

import json
import math
import random
import re
import shutil
import subprocess
import sys
from copy import deepcopy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from fastai.callback.core import Callback, FetchPredsCallback
from fastai.data.core import DataLoaders
from fastai.learner import Learner
from fastai.losses import CrossEntropyLossFlat, LabelSmoothingCrossEntropyFlat
from fastai.metrics import Perplexity, accuracy
from torch import nn

from hw5lib import lm
from hw5lib.errors import UserError
from hw5lib.plots import Table
from hw5lib import language_model
from hw5lib.language_model import LanguageModel

ARGUMENTS = {
    lm.LMModel1: (),
    lm.LMModel2: (),
    lm.LMModel3: (),
    lm.LMModel4: (),
    lm.LMModel5: (2,),
    lm.LMModel6: (2,),
    lm.LMModel7: (2, 0.3),
    lm.LMModel8: (2, 0.3, 5),
}
LAST_WORD_MODELS = lm.LMModel1, lm.LMModel2, lm.LMModel3
LENGTH, BATCH_SIZE = 5, 4
WORDS = ["the", "cat", "dog", "sees", "a", "red", "bird", "貓", ",", "runs"]
rng = random.Random(0)
LINES = {
    "text file": [" ".join(rng.choices(WORDS, k=rng.randint(2, 7))) for _ in range(70)],
    "human numbers": lm.human_numbers()[:130],
}
TOKENS = {
    "text file": [token for line in LINES["text file"] for token in [*line.split(), "¶"]],
    "human numbers": lm.join_lines(LINES["human numbers"]),
}


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "text.txt").write_text("\n".join(LINES["text file"]), encoding="utf-8")


@pytest.fixture(params=LINES)
def source(request):
    return request.param


@pytest.fixture(params=ARGUMENTS)
def learn(request, source):
    return build_learner(request.param, source)


@pytest.fixture
def tables(monkeypatch):
    shown = []
    monkeypatch.setattr(Table, "show", lambda table: shown.append(table.rows))
    return shown


def build_dls(source="text file", every_word=True):
    if source == "text file":
        return lm.text_file_dls("text.txt", LENGTH, BATCH_SIZE, every_word=every_word)[0]
    vocab = lm.WordVocab(TOKENS[source])
    return lm.stream_dls(vocab.encode(TOKENS[source]), LENGTH, every_word, BATCH_SIZE, vocab)


def build_learner(model_class, source="text file", **options):
    torch.manual_seed(0)
    dls = build_dls(source, every_word=model_class not in LAST_WORD_MODELS)
    return lm.lm_learner(dls, model_class(len(dls.vocab), 12, *ARGUMENTS.get(model_class, ())), **options)


def split_text(learn, source):
    return lm.split_samples(lm.make_samples(learn.dls.vocab.encode(TOKENS[source]), LENGTH, is_every_word(learn)))


def is_every_word(learn):
    return not isinstance(learn.model, LAST_WORD_MODELS) or isinstance(learn.model, lm.LMModel4)


@torch.no_grad()
def compute_reference_logits(model, inputs):
    """Return the logits of each of the consecutive `inputs`, read as one row by a copy of `model`."""
    model = deepcopy(model).eval()
    if hasattr(model, "reset"):
        model.reset()
    outputs = [model(ids[None]) for ids in inputs]
    return [(output[0] if isinstance(output, tuple) else output)[0] for output in outputs]


def compute_reference_results(learn, samples):
    """Return the inputs, logits and targets of the `samples` that fill the rows, in the order of the text."""
    row_length = len(samples) // BATCH_SIZE
    inputs, targets = map(torch.stack, zip(*samples[: row_length * BATCH_SIZE]))
    logits = [item for row in inputs.split(row_length) for item in compute_reference_logits(learn.model, row)]
    return inputs, torch.stack(logits), targets


def compute_perplexity(logits, targets):
    return math.exp(F.cross_entropy(logits.reshape(targets.numel(), -1), targets.flatten()))


def decode(learn, ids):
    return " ".join(learn.dls.vocab.decode(ids.flatten()))


class InPlaceStateModel(nn.Module):
    """A student's model with its state in a plain attribute, a buffer, and tied weights."""

    def __init__(self, vocab_size, hidden_size=12, activation=torch.tanh):
        super().__init__()
        self.embedding, self.output = nn.Embedding(vocab_size, hidden_size), nn.Linear(hidden_size, vocab_size)
        self.output.weight, self.activation = self.embedding.weight, activation
        self.register_buffer("offset", torch.randn(hidden_size))
        self.hidden = torch.zeros(BATCH_SIZE, 1, hidden_size)

    def forward(self, x):
        states = self.activation(self.embedding(x).cumsum(1) + self.hidden[: len(x)] + self.offset)
        self.hidden[: len(x)] = states[:, -1:].detach()
        return self.output(states)

    def reset(self):
        self.hidden.zero_()


def test_show_batch_decodes_the_first_sample_of_each_row(learn, source, tables):
    train, _ = split_text(learn, source)
    learn.dls.show_batch(max_n=3)
    assert tables == [[[decode(learn, ids) for ids in sample] for sample in train[:: len(train) // BATCH_SIZE][:3]]]


def test_show_results_follows_the_text_with_its_context(learn, source, tables):
    inputs, logits, targets = compute_reference_results(learn, split_text(learn, source)[1])
    expected = [[decode(learn, ids) for ids in sample] for sample in zip(inputs, targets, logits.argmax(-1))]
    learn.show_results(max_n=6)
    learn.show_results(max_n=len(expected), shuffle=True)
    assert tables[0] == expected[:6]
    assert tables[1] != expected and sorted(tables[1]) == sorted(expected)


def test_predict_continues_the_prompt_greedily(learn, source):
    tokens = TOKENS[source][:7]
    for _ in range(6):
        ids = learn.dls.vocab.encode(tokens if isinstance(learn.model, lm.StatefulModel) else tokens[-LENGTH:])
        logits = compute_reference_logits(learn.model, [ids])[0].reshape(-1, len(learn.dls.vocab))
        ranked_words = learn.dls.vocab.decode(logits[-1].argsort(descending=True))
        tokens.append(next(word for word in ranked_words if word != "<unk>"))
    prompt, expected = (re.sub(" ?¶ ?", "\n", " ".join(part)) for part in (tokens[:7], tokens))
    assert learn.predict(prompt, 6) == expected


def test_predict_gives_a_stateless_model_a_whole_sample():
    learn, lengths = build_learner(lm.LMModel2), []
    learn.model.register_forward_pre_hook(lambda _, inputs: lengths.append(inputs[0].shape[1]))
    learn.predict("the cat sees a", 3)
    assert lengths == [4, LENGTH, LENGTH]


@pytest.mark.parametrize("ds_idx", [0, 1])
def test_get_preds_is_in_the_order_of_the_text(learn, source, ds_idx):
    inputs, logits, targets = compute_reference_results(learn, split_text(learn, source)[ds_idx])
    losses = F.cross_entropy(logits.movedim(-1, 1), targets, reduction="none").reshape(len(targets), -1).mean(1)
    actual = learn.get_preds(ds_idx, with_input=True, with_decoded=True, with_loss=True)
    torch.testing.assert_close(actual, (inputs, logits, targets, logits.argmax(-1), losses))


def test_get_preds_of_stacked_dls_includes_the_incomplete_batch():
    ids = torch.randint(7, (300,))
    train, valid = lm.split_samples(lm.make_samples(ids))
    learn = lm.lm_learner(lm.stacked_dls(train, valid, bs=8), lm.LMModel2(7, 12))
    assert torch.equal(torch.cat([learn.get_preds(ds_idx)[1] for ds_idx in (0, 1)]), ids[3::3])


def test_a_stock_learner_orders_and_shows_our_batches(tables):
    ours = build_learner(lm.LMModel6)
    stock = Learner(ours.dls, ours.model, loss_func=CrossEntropyLossFlat())
    _, logits, targets = compute_reference_results(ours, split_text(ours, "text file")[1])
    torch.testing.assert_close(stock.get_preds(), (logits.softmax(-1), targets))
    stock.show_results(max_n=1, shuffle=False)
    assert tables[0][0][1:] == [decode(ours, targets[0]), decode(ours, logits[0].argmax(-1))]


def test_test_dl_reads_a_new_text_as_one_row(learn, source):
    lines = LINES[source][40:48]
    tokens = lm.join_lines(lines) if source == "human numbers" else f"{' ¶ '.join(lines)} ¶".split()
    ids = learn.dls.vocab.encode(tokens)
    assert (len(ids) - 1) % LENGTH  # the last sample is short
    if is_every_word(learn):
        logits, targets = compute_reference_logits(learn.model, [ids[:-1]])[0][None], ids[None, 1:]
    else:
        targets = ids[LENGTH::LENGTH]
        logits = torch.stack(compute_reference_logits(learn.model, ids.split(LENGTH)[: len(targets)]))
    for text in lines, "\n".join(lines):
        torch.testing.assert_close(learn.get_preds(dl=learn.dls.test_dl(text)), (logits, targets))
    dl, perplexity = learn.dls.test_dl(lines), compute_perplexity(logits, targets)
    assert learn.get_perplexity(dl=dl) == pytest.approx(perplexity, rel=1e-5)
    expected = [math.log(perplexity), float(lm.lm_accuracy(logits, targets))]
    assert list(learn.validate(dl=dl)) == pytest.approx(expected, rel=1e-5)
    assert learn.get_preds(dl=dl, with_loss=True)[-1].mean().exp() == pytest.approx(perplexity, rel=1e-5)


def test_test_dl_reads_a_file_and_maps_unknown_words_as_training_did(tmp_path):
    dls, vocab = lm.text_file_dls("text.txt", LENGTH, BATCH_SIZE, max_words=6)
    (tmp_path / "test.txt").write_text("zebra giraffe\n")
    assert vocab.decode(dls.test_dl(tmp_path / "test.txt").dataset[0][1]) == ["<unk>", "¶"]


@pytest.mark.parametrize(
    ("text", "message"), [("", "needs at least 2"), ("one zebra", "'zebra' is not in"), ([1, 2], "takes a string")]
)
def test_test_dl_refuses_unusable_text(text, message):
    with pytest.raises(UserError, match=message):
        build_dls("human numbers").test_dl(text)


def test_perplexity_is_over_tokens_and_excludes_the_penalties(learn, source):
    learn.fit(1)
    _, logits, targets = compute_reference_results(learn, split_text(learn, source)[1])
    assert learn.get_perplexity() == pytest.approx(compute_perplexity(logits, targets), rel=1e-5)


def test_the_perplexity_column_ignores_the_loss_function():
    learn = build_learner(lm.LMModel7, quiet=False, loss_func=LabelSmoothingCrossEntropyFlat(eps=0.5))
    learn.fit(2, 3e-2)
    logits, targets = learn.get_preds(act=torch.clone)
    assert learn.recorder.metric_names[2:5] == ["valid_loss", "perplexity", "lm_accuracy"]
    valid_loss, perplexity = learn.recorder.values[-1][1:3]
    assert perplexity == pytest.approx(compute_perplexity(logits, targets), rel=1e-5)
    assert perplexity != pytest.approx(math.exp(valid_loss), rel=1e-3)


def test_last_accuracy_finds_its_column_and_survives_evaluation():
    learn = build_learner(lm.LMModel6, metrics=[accuracy, Perplexity()])
    learn.fit(2)
    history = lm.get_accuracy_history(learn)
    assert lm.last_accuracy(learn) == round(float(lm.lm_accuracy(*learn.get_preds())), 3)
    learn.validate(dl=learn.dls.test_dl("the cat runs"))
    assert lm.get_accuracy_history(learn) == history and len(history) == 2
    learn.lr_find(num_it=40, show_plot=False)
    with pytest.raises(UserError, match="no validated epoch"):
        lm.last_accuracy(learn)


def test_summary_counts_each_parameter_once(learn):
    parameter_count = sum(parameter.numel() for parameter in learn.model.parameters())
    learn.freeze()
    summary = learn.summary()
    assert f"Total params: {parameter_count:,}\n" in summary
    assert f"Total trainable params: {13 * len(learn.dls.vocab):,}\n" in summary
    assert f"{BATCH_SIZE} x {f'{LENGTH} x ' * is_every_word(learn)}{len(learn.dls.vocab)}" in summary


def test_freeze_trains_only_the_output_layer(learn):
    def fit_and_list_changes():
        before = deepcopy(learn.model.state_dict())
        learn.fit_one_cycle(1, 1e-2)
        return {name for name, tensor in learn.model.state_dict().items() if not torch.equal(tensor, before[name])}

    tied = {"i_h.weight"} if isinstance(learn.model, lm.LMModel7) else set()
    learn.freeze()
    assert fit_and_list_changes() == {"h_o.weight", "h_o.bias"} | tied
    learn.unfreeze()
    assert fit_and_list_changes() == set(learn.model.state_dict())


def test_a_replaced_model_is_trained():
    learn = build_learner(lm.LMModel4)
    learn.fit(1)
    learn.model = lm.LMModel6(len(learn.dls.vocab), 12, 1)
    before = learn.model.h_o.weight.clone()
    learn.fit(1)
    assert not torch.equal(learn.model.h_o.weight, before)


def test_save_and_load_resume_training(learn, source):
    learn.fit(1)
    learn.save("checkpoint")
    resumed = build_learner(type(learn.model), source).load("checkpoint")
    for learner in learn, resumed:
        torch.manual_seed(1)
        learner.fit(1)
    torch.testing.assert_close(resumed.model.state_dict(), learn.model.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("model_class", [lm.LMModel4, lm.LMModel8])
def test_load_refuses_a_checkpoint_of_another_vocabulary(model_class):
    learn, other = build_learner(model_class), build_learner(model_class)
    learn.fit(1)
    learn.save("checkpoint")
    other.dls.vocab = lm.WordVocab(reversed(learn.dls.vocab.words))
    with pytest.raises(UserError, match="another vocabulary"):
        other.load("checkpoint")
    torch.testing.assert_close(other.model.state_dict(), build_learner(model_class).model.state_dict())


def test_lr_find_restores_the_weights(learn):
    before = deepcopy(learn.model.state_dict())
    assert 1e-7 < learn.lr_find(num_it=40, show_plot=False).valley < 10
    torch.testing.assert_close(learn.model.state_dict(), before, rtol=0, atol=0)


def test_export_points_to_the_way_to_save(learn):
    with pytest.raises(UserError, match=r"LanguageModel.from_learner\(learn\).save"):
        learn.export()


def test_methods_that_do_not_apply_say_why():
    learn = build_learner(lm.LMModel7, splitter=lambda model: list(model.parameters()))
    calls = {"no augmentation": learn.tta, "no separate encoder": learn.save_encoder, "splitter=": learn.freeze}
    for message, call in calls.items():
        with pytest.raises(UserError, match=message):
            call()


@pytest.mark.parametrize(("model_class", "every_word"), [(lm.LMModel1, False), (lm.LMModel4, True)])
def test_targets_that_do_not_fit_the_model_name_the_option(model_class, every_word):
    dls = build_dls(every_word=not every_word)
    with pytest.raises(UserError, match=f"every_word={every_word}"):
        lm.lm_learner(dls, model_class(len(dls.vocab), 12)).fit(1)


def test_batches_without_a_vocabulary_say_how_to_add_it(tables):
    vocab = lm.WordVocab("abcde")
    ids = vocab.encode("abcde" * 100)
    ours = lm.stream_dls(ids, LENGTH, bs=BATCH_SIZE)
    stock = DataLoaders.from_dsets(*lm.split_samples(lm.make_samples(ids, LENGTH, True)), bs=4, shuffle=False)
    for call in ours.show_batch, partial(ours.test_dl, "a b"):
        with pytest.raises(UserError, match="vocab="):
            call()
    for dls in ours, stock:
        learn = lm.lm_learner(dls, lm.LMModel4(len(vocab), 12))
        for call in learn.show_results, partial(learn.predict, "a"), partial(LanguageModel.from_learner, learn):
            with pytest.raises(UserError, match="vocab="):
                call()
        dls.vocab = vocab
        learn.show_results(max_n=1)
        assert tables.pop()[0][:2] == ["a b c d e", "b c d e a"] and len(learn.predict("a", 3).split()) == 4


@pytest.mark.parametrize("event", ["after_pred", "before_backward", "after_batch", "after_validate", "after_epoch"])
@pytest.mark.parametrize("model_class", [lm.LMModel3, lm.LMModel8, InPlaceStateModel])
def test_inference_in_the_middle_of_training_changes_nothing(model_class, event, tables):
    def run_inference(callback):
        if callback.iter in (1, callback.n_iter - 1):
            learn.predict("the cat sees", 3)
            learn.summary()
            learn.show_results()
            learn.get_preds(dl=learn.dls.test_dl("the cat sees a red bird"))
            LanguageModel.from_learner(learn).save("model")
            perplexities.append(learn.get_perplexity())

    reference, perplexities = build_learner(model_class), []
    reference.fit_one_cycle(2, 1e-2)
    callback = Callback(**{event: run_inference})
    callback.remove_on_fetch = True
    learn = build_learner(model_class, quiet=event != "after_batch", metrics=lm.lm_accuracy)
    learn.fit_one_cycle(2, 1e-2, cbs=callback)
    torch.testing.assert_close(learn.model.state_dict(), reference.model.state_dict(), rtol=0, atol=0)
    assert learn.recorder.values == reference.recorder.values
    assert perplexities[0] != perplexities[-1] and tables


def test_fetch_preds_callback_works():
    learn, callback = build_learner(lm.LMModel8), FetchPredsCallback()
    learn.fit(2, cbs=callback)
    torch.testing.assert_close(callback.preds, learn.get_preds())
    assert len(learn.recorder.values) == 2


def test_a_recursive_evaluation_is_refused_and_leaves_the_learner_usable():
    learn = build_learner(lm.LMModel6)
    with pytest.raises(UserError, match="remove_on_fetch"):
        learn.fit(1, cbs=Callback(after_validate=lambda callback: callback.learn.get_preds()))
    learn.fit(2)
    assert len(lm.get_accuracy_history(learn)) == 2


def test_the_state_of_a_stateful_child_does_not_reach_validation():
    dls, states = build_dls(), []
    model = nn.Sequential(lm.LMModel6(len(dls.vocab), 12, 1))
    callback = Callback(before_batch=lambda callback: callback.iter or states.append(model[0].state))
    lm.lm_learner(dls, model).fit(2, cbs=callback)
    assert states == [None] * 4


def test_saved_models_load_in_a_new_process(tmp_path):
    expected = []
    for model_class in ARGUMENTS:
        learn = build_learner(model_class)
        learn.fit(1, 1e-2)
        LanguageModel.from_learner(learn).save(tmp_path / "saved" / model_class.__name__)
        torch.manual_seed(0)
        expected.append(learn.predict("the 貓 sees", temperature=1))
    program = """
import json, pathlib, torch
from hw5lib.language_model import LanguageModel
for directory in sorted(pathlib.Path("saved").iterdir()):
    torch.manual_seed(0)
    print(json.dumps(LanguageModel.load(directory).predict("the \\u8c93 sees", temperature=1)))
"""
    output = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout
    assert list(map(json.loads, output.splitlines())) == expected


def save_model(model_class, directory="model"):
    learn = build_learner(model_class)
    learn.fit(1, 1e-2)
    return learn, LanguageModel.from_learner(learn).save(directory)


def test_a_loaded_model_keeps_its_arguments_and_its_tied_weights():
    learn, directory = save_model(lm.LMModel8)
    loaded = LanguageModel.load(directory)
    assert loaded.model.h_o.weight is loaded.model.i_h.weight and not loaded.model.training
    assert (loaded.model.drop.p, loaded.model.pointer.window, loaded.context_length) == (0.3, 5, LENGTH)
    assert loaded.vocab.words == learn.dls.vocab.words
    assert sorted(path.name for path in directory.iterdir()) == ["language_model.json", "language_model.safetensors"]


def test_a_custom_model_loads_with_its_code_and_its_buffers():
    learn, directory = save_model(InPlaceStateModel)
    with pytest.raises(UserError, match="custom InPlaceStateModel.*model="):
        LanguageModel.load(directory)
    with pytest.raises(UserError, match="vocabulary size alone"):
        LanguageModel.load(directory, model=lm.LMModel7)
    for model in InPlaceStateModel, InPlaceStateModel(len(learn.dls.vocab)):
        loaded = LanguageModel.load(directory, model=model)
        torch.testing.assert_close(loaded.model.state_dict(), learn.model.state_dict(), rtol=0, atol=0)
        assert loaded.predict("the cat") == learn.predict("the cat")


@pytest.mark.parametrize(
    ("options", "message"), [({"activation": torch.relu}, "computes something else"), ({"hidden_size": 8}, "not fit")]
)
def test_another_model_is_refused_and_keeps_its_weights(options, message):
    learn, directory = save_model(InPlaceStateModel)
    model = InPlaceStateModel(len(learn.dls.vocab), **options)
    before = deepcopy(model.state_dict())
    with pytest.raises(UserError, match=message):
        LanguageModel.load(directory, model=model)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_the_probe_detects_a_model_that_drops_its_state():
    class StatelessModel(lm.LMModel6):
        def remember(self, state):
            pass

    learn, directory = save_model(lm.LMModel6)
    with pytest.raises(UserError, match="computes something else"):
        LanguageModel.load(directory, model=StatelessModel(len(learn.dls.vocab), 12, 2))


def test_an_edited_model_of_our_class_is_saved_as_custom():
    learn = build_learner(lm.LMModel5)
    learn.model.rnn = nn.RNN(12, 12, 2, nonlinearity="relu", batch_first=True)
    directory = LanguageModel.from_learner(learn).save("model")
    with pytest.raises(UserError, match="custom LMModel5"):
        LanguageModel.load(directory)


def test_a_bfloat16_model_loads_in_float32():
    learn = build_learner(lm.LMModel7)
    learn.model.bfloat16()
    loaded = LanguageModel.load(LanguageModel.from_learner(learn).save("model"))
    assert learn.model.i_h.weight.dtype == torch.bfloat16
    torch.testing.assert_close(loaded.model.i_h.weight, learn.model.i_h.weight.float(), rtol=0, atol=0)


def test_weights_are_tied_to_their_vocabulary():
    learn, directory = save_model(lm.LMModel4)
    other = LanguageModel(learn.model, lm.WordVocab(reversed(learn.dls.vocab.words)), LENGTH).save("other")
    shutil.copy(other / "language_model.safetensors", directory)
    with pytest.raises(UserError, match="another vocabulary"):
        LanguageModel.load(directory)
    with pytest.raises(UserError, match="the vocabulary has 13"):
        LanguageModel(learn.model, lm.WordVocab("abcdefghijklm")).save("third")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("language_model.json", b'{"format": 99}', "upgrade hw5lib"),
        ("language_model.json", b"{", "damaged"),
        ("language_model.safetensors", b"\0" * 20, "damaged"),
    ],
)
def test_unreadable_files_are_refused(name, content, message):
    _, directory = save_model(lm.LMModel2)
    (directory / name).write_bytes(content)
    with pytest.raises(UserError, match=message):
        LanguageModel.load(directory)


def test_save_refuses_a_directory_of_other_files(tmp_path):
    model = LanguageModel.from_learner(build_learner(lm.LMModel2))
    for path, message in {".": "other files", "text.txt": "is a file", "text.txt/model": "cannot write"}.items():
        with pytest.raises(UserError, match=message):
            model.save(path)
    with pytest.raises(UserError, match="not a saved language model"):
        LanguageModel.load(".")
    assert [path.name for path in tmp_path.iterdir()] == ["text.txt"]


def test_save_replaces_a_model_only_if_it_succeeds(monkeypatch):
    def fail_to_write(*args, **notes):
        raise OSError(28, "No space left on device")

    save_model(lm.LMModel2)
    _, directory = save_model(lm.LMModel4)
    monkeypatch.setattr(language_model, "write_tensors", fail_to_write)
    with pytest.raises(UserError, match="No space left"):
        save_model(lm.LMModel5)
    assert type(LanguageModel.load(directory).model) is lm.LMModel4 and len(list(directory.iterdir())) == 2
