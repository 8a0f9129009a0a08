"""A run directory stays right about itself through kills, deleted files, failed resumes and extensions."""

import json
import os
import random
import shutil
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
import torch
from conftest import SMALL

from hw5lib.cli import run as run_command
from hw5lib.data.batches import translation_dls
from hw5lib.data.phrases import phrases
from hw5lib.errors import UserError
from hw5lib.language_model import LanguageModel
from hw5lib.lm import LMModel7, WordVocab
from hw5lib.score import score
from hw5lib.settings import get_settings
from hw5lib.storage.description import read_settings
from hw5lib.storage.directory import BEST, LAST, MODEL, PREVIOUS, find_weights_file, list_weights_files
from hw5lib.storage.tensors import read_tensors
from hw5lib.train import run as runs
from hw5lib.train.checkpoints import Checkpoints
from hw5lib.train.history import rank_epoch
from hw5lib.train.run import train
from hw5lib.translate import Translator

FORMAT_1 = Path(__file__).parent / "format-1"
QUICK = SMALL | {"beam": 1, "lr": 0.02, "dropout": 0, "average": 2}


@pytest.fixture(autouse=True)
def skip_figures(monkeypatch):
    "Drawing takes longer than these runs train."
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda self, path, **_: path.touch())


@pytest.fixture(scope="module")
def finished(corpus, tmp_path_factory):
    directory = tmp_path_factory.mktemp("finished")
    train(corpus, directory, epochs=4, **QUICK)
    return directory


@pytest.fixture
def run(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "run")


@contextmanager
def interrupt_at(epoch, iteration=0):
    "Expect the block to be interrupted after that batch of that epoch, both counted from 0."
    after_batch = Checkpoints.after_batch

    def interrupt(self):
        after_batch(self)
        if self.training and (self.epoch, self.iter) == (epoch, iteration):
            raise KeyboardInterrupt

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Checkpoints, "after_batch", interrupt)
        yield


class Killed(BaseException):
    pass


@contextmanager
def kill_at(operation_index):
    "Stop the block as SIGKILL would: from that rename or deletion on, none takes effect. Yields those attempted."
    operations = []

    def intercept(function):
        def call(path, *arguments, **options):
            operations.append(path)
            if len(operations) > operation_index:
                raise Killed
            return function(path, *arguments, **options)
        return call

    with pytest.MonkeyPatch.context() as patch, suppress(Killed):
        for name in "replace", "rename", "unlink", "rmdir":
            patch.setattr(os, name, intercept(getattr(os, name)))
        yield operations


def read_history(path):
    return read_tensors(path)[1]["history"]


def read_scores(directory):
    return json.loads((directory / "scores.json").read_text())


def read_weights(path):
    return {name: tensor for name, tensor in read_tensors(path)[0].items() if "/" not in name}


def has_weights(translator, path):
    state = translator.model.state_dict()
    return all(torch.equal(state[name].cpu(), tensor) for name, tensor in read_weights(path).items())


def test_an_interrupted_extension_translates_with_its_better_weights(corpus, run):
    old_weights, old_bleu = read_weights(run / MODEL), read_scores(run)["valid"]["bleu"]
    with interrupt_at(epoch=12):
        train(corpus, run, resume=True, epochs=20)
    assert read_history(run / BEST)[-1]["bleu"] > old_bleu + 5
    assert has_weights(Translator.load(run), run / BEST)
    assert not any((run / name).exists() for name in (MODEL, "scores.json", "predictions.txt"))
    torch.testing.assert_close(read_weights(run / PREVIOUS), old_weights, atol=0, rtol=0)
    train(corpus, run, resume=True)
    assert len(read_history(run / LAST)) == 20 and not (run / PREVIOUS).exists()
    assert read_scores(run)["valid"]["bleu"] > old_bleu + 5


def test_an_extension_that_has_not_improved_keeps_the_model_and_its_scores(corpus, finished, run):
    with interrupt_at(epoch=5):
        train(corpus, run, resume=True, epochs=8, lr=1e-30)
    assert all((run / name).read_bytes() == (finished / name).read_bytes() for name in (MODEL, "scores.json"))


def test_a_completed_extension_is_never_worse(corpus, run):
    (run / BEST).unlink()  # so that only the final model remembers the good weights
    for path in run.glob("checkpoints/epoch-*"):
        path.unlink()
    train(corpus, better := shutil.copytree(run, run.with_name("better")), resume=True, epochs=14)
    shutil.copy(better / MODEL, run / MODEL)
    learn = train(corpus, run, resume=True, epochs=5)
    assert learn.scores["chosen"] == "previous" and learn.scores["valid"] == read_scores(better)["valid"]
    assert has_weights(Translator.load(run), better / MODEL)


def test_without_the_last_checkpoint_a_run_continues_from_its_newest_epoch(corpus, finished, run, caplog):
    for name in LAST, MODEL:
        (run / name).unlink()
    learn = train(corpus, run, resume=True, epochs=5, lr=0.5)
    assert learn.train_iter == len(learn.dls.train) and "with a new optimiser" in caplog.text
    assert learn.update_state.update_count == 5 * len(learn.dls.train)
    assert read_history(run / LAST)[:4] == read_history(finished / LAST)
    assert rank_epoch(read_history(run / BEST)[-1]) >= rank_epoch(read_history(finished / BEST)[-1])


def test_a_format_1_run_without_its_last_checkpoint_is_refused_unchanged(tmp_path):
    directory = shutil.copytree(FORMAT_1 / "transformer", tmp_path / "run")
    for name in LAST, MODEL:
        (directory / name).unlink()
    with pytest.raises(UserError, match="no checkpoint to resume: fine-tune"):
        train(FORMAT_1 / "pairs.tsv", directory, resume=True)
    assert (directory / BEST).read_bytes() == (FORMAT_1 / "transformer" / BEST).read_bytes()


@pytest.mark.parametrize("pattern", ["epoch-*", "best*", "[eb]*"])
@pytest.mark.parametrize("extra_epochs", [0, 1])
def test_a_run_resumes_after_checkpoints_were_deleted(pattern, extra_epochs, corpus, finished, run):
    for path in (run / "checkpoints").glob(pattern):
        path.unlink()
    learn = train(corpus, run, resume=True, epochs=4 + extra_epochs)
    assert learn.scores["valid"]["bleu"] >= read_scores(finished)["valid"]["bleu"] and (run / BEST).exists()


def test_a_format_1_run_gets_its_best_checkpoint_back(tmp_path):
    directory = shutil.copytree(FORMAT_1 / "untidy", tmp_path / "run")
    (directory / BEST).unlink()
    train(FORMAT_1 / "untidy.csv", directory, resume=True)
    assert read_history(directory / BEST)[-1] == max(read_history(directory / LAST)[-2:], key=rank_epoch)


def test_an_older_last_checkpoint_does_not_cost_the_best_weights(corpus, run):
    old_last = (run / LAST).read_bytes()
    train(corpus, run, resume=True, epochs=14)
    best = (run / BEST).read_bytes()
    (run / LAST).write_bytes(old_last)
    train(corpus, run, resume=True, epochs=6)
    assert (run / BEST).read_bytes() == best


@pytest.mark.parametrize("preset", ["transformer-tiny", "gru-tiny", pytest.param(get_settings(clip=2), id="value")])
def test_repeating_the_preset_keeps_the_changes_to_it(preset, corpus, tmp_path):
    with interrupt_at(epoch=1):
        train(corpus, tmp_path, None if preset == "transformer-tiny" else preset, epochs=2, **QUICK)
    expected = read_settings(tmp_path)[0]
    assert train(corpus, tmp_path, preset, resume=True).settings == expected == read_settings(tmp_path)[0]
    with pytest.raises(UserError, match="with other settings: .*vocab_size was 6000"):
        train(corpus, tmp_path, "transformer-small", resume=True)


def test_a_format_1_run_keeps_its_rate_and_epochs_under_its_preset(tmp_path):
    directory = shutil.copytree(FORMAT_1 / "transformer", tmp_path / "run")
    expected, default = read_settings(directory)[0], get_settings()
    fixed = {name: value for name, value in vars(expected).items() if name not in ("lr", "epochs", "max_tokens")}
    assert expected.epochs != default.epochs
    assert train(FORMAT_1 / "pairs.tsv", directory, "transformer-tiny", resume=True, **fixed).settings == expected


def test_another_settings_value_extends_a_run(corpus, run):
    assert train(corpus, run, get_settings(epochs=5, **QUICK), resume=True).settings.epochs == 5


def test_fewer_epochs_than_were_trained_end_the_run_where_it_is(corpus, run):
    train(corpus, run, resume=True, epochs=2)
    assert read_settings(run)[0].epochs == len(read_history(run / LAST)) == 4


@pytest.mark.parametrize("lr", [30, 1e30])
def test_a_resume_that_fails_leaves_neither_settings_nor_weights(lr, corpus, finished, run):
    with pytest.raises(UserError, match="diverged"):
        train(corpus, run, resume=True, epochs=30, lr=lr, max_tokens=256)
    for path in [finished / "settings.json", *list_weights_files(finished)]:
        assert (run / path.relative_to(finished)).read_bytes() == path.read_bytes()


def test_a_new_run_that_fails_leaves_no_settings(corpus, tmp_path):
    with pytest.raises(UserError, match="diverged"):
        train(corpus, tmp_path, resume=True, **QUICK | {"lr": 1e30})
    assert train(corpus, tmp_path, resume=True, epochs=1, **SMALL).settings == get_settings(
        epochs=1, src="en", tgt="zh", **SMALL
    )


@pytest.mark.parametrize("stage", ["translation_dls", "_fit"])
def test_a_run_killed_before_its_first_checkpoint_keeps_its_settings(stage, corpus, tmp_path, monkeypatch):
    def kill(*_, **__):
        raise Killed

    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(runs, stage, kill)
        train(corpus, tmp_path / "run", "gru-tiny", epochs=1, **QUICK)
    with pytest.raises(UserError, match="no tokenizer.model|no checkpoint yet"):
        Translator.load(tmp_path / "run")
    changed, restarted = (shutil.copytree(tmp_path / "run", tmp_path / name) for name in ("changed", "restarted"))
    expected = get_settings("gru-tiny", epochs=1, src="en", tgt="zh", **QUICK)
    assert train(corpus, tmp_path / "run", resume=True).settings == expected
    assert train(phrases(200), changed, resume=True, width=16).settings == get_settings(expected, width=16)
    assert train(corpus, restarted, epochs=1, **SMALL).settings.arch == "transformer"


def test_a_resumed_run_reports_the_same_losses_and_prepares_once(corpus, finished, tmp_path, monkeypatch):
    monkeypatch.setenv("HW5_CACHE", str(tmp_path / "cache"))
    for position in (1, 3), (3, 0):
        with interrupt_at(*position):
            train(corpus, tmp_path / "run", resume=True, epochs=4, save_seconds=0, **QUICK)
    learn = train(corpus, tmp_path / "run", resume=True)
    histories = read_history(tmp_path / "run" / LAST), read_history(finished / LAST)
    actual, expected = ([row["train_loss"] for row in history] for history in histories)
    assert actual == expected and learn.recorder.iters[-1] == len(learn.recorder.losses)
    assert len(list((tmp_path / "cache").rglob("train.ids"))) == 1


@pytest.fixture
def monolingual_corpus(tmp_path, monkeypatch):
    "A corpus directory with monolingual text. Back-translating a line gives one sentence that differs by its length."
    def backtranslate(_, lines, **__):
        return ((f"This has {len(line)} characters.", line) for line in lines if line.strip())

    monkeypatch.setattr(runs, "backtranslate", backtranslate)
    (directory := tmp_path / "data").mkdir()
    for language, lines in zip(("en", "zh"), zip(*phrases(120))):
        (directory / f"train.{language}").write_text("\n".join(lines), encoding="utf-8")
    write_monolingual(directory, 30)
    return directory


def write_monolingual(directory, count, line_end="\n"):
    (directory / "mono.zh").write_bytes(line_end.join(target for _, target in phrases(count, seed=9)).encode())


@pytest.mark.parametrize("has_hash", [True, False], ids=["format 2", "format 1"])
def test_other_monolingual_text_is_translated_again_or_refused(has_hash, monolingual_corpus, tmp_path):
    directory, options = tmp_path / "run", {"resume": True, "backtranslate": True, "epochs": 1, **QUICK}

    def resume():
        record = json.loads((directory / "settings.json").read_text())
        (directory / "settings.json").write_text(json.dumps(record if has_hash else record | {"monolingual": ""}))
        return train(monolingual_corpus, directory, **options)

    train(monolingual_corpus, directory, **options)
    for path in list_weights_files(directory):  # as if killed after back-translating
        path.unlink()
    write_monolingual(monolingual_corpus, 50)
    resume()
    assert (directory / "backtranslated.jsonl").read_bytes().count(b"\n") == 50
    assert (directory / "log.txt").read_text().count("Stage 1") == 1
    write_monolingual(monolingual_corpus, 50, "\r\n\r\n")
    resume()
    for count in 40, 70:
        write_monolingual(monolingual_corpus, count)
        with pytest.raises(UserError, match="other monolingual text"):
            resume()


def test_one_checkpoint_can_be_opened(corpus, finished, tmp_path, capsys):
    for checkpoint, name in (3, "epoch-3"), ("epoch-3", "epoch-3"), ("best", "best"), ("last.safetensors", "last"):
        path = finished / "checkpoints" / f"{name}.safetensors"
        assert has_weights(Translator.load(finished, checkpoint=checkpoint), path)
        assert has_weights(Translator.load(path), path)
    path = finished / "checkpoints" / "epoch-3.safetensors"
    assert not has_weights(Translator.load(finished), path)
    for arguments in {"directory": finished, "checkpoint": 1}, {"directory": path.with_stem("epoch-1")}:
        with pytest.raises(UserError, match="no checkpoint 'epoch-1': it has model, best, last, epoch-4, epoch-3"):
            Translator.load(**arguments)
    (tmp_path / "input.txt").write_text("I bought two books.\n")
    assert run_command(["translate", str(path), str(tmp_path / "input.txt")]) == 0
    assert capsys.readouterr().out.splitlines() == Translator.load(path).translate(["I bought two books."])
    train(corpus, tmp_path / "tuned", init=path, epochs=1, lr=1e-30, held_out=12)
    assert has_weights(Translator.load(tmp_path / "tuned"), path)


def build_saved_models(kind):
    "Return two different models that can be saved, and a function that says which of them a directory holds."
    if kind == "translator":
        models = [Translator.load(FORMAT_1 / name) for name in ("untidy", "gru")]
        return models, lambda path: [model.settings for model in models].index(Translator.load(path).settings)
    models = [LanguageModel(LMModel7(len(words), 4, 1, 0.0), WordVocab(words)) for words in ("abc", "wxyz")]
    return models, lambda path: [model.vocab.words for model in models].index(LanguageModel.load(path).vocab.words)


@pytest.mark.parametrize("kind", ["translator", "language model"])
def test_saving_over_a_model_is_atomic(kind, tmp_path):
    (old, new), identify = build_saved_models(kind)
    old.save(tmp_path)
    (tmp_path / "README.md").write_text("mine")
    next(tmp_path.glob("*.safetensors")).chmod(0o640)
    expected_modes, loaded = {path: path.stat().st_mode for path in tmp_path.iterdir()}, []
    for index in range(100):
        with kill_at(index) as operations:
            new.save(tmp_path)
        loaded.append(identify(tmp_path))
        old.save(tmp_path)
        assert identify(tmp_path) == 0 and {path: path.stat().st_mode for path in tmp_path.iterdir()} == expected_modes
        if len(operations) <= index:
            break
    assert loaded == sorted(loaded) and loaded.count(0) > 2 and loaded.count(1) > 2


@pytest.mark.parametrize("seed", range(int(os.environ.get("SEQUENCES", 3))))
def test_no_sequence_of_actions_loses_the_best_weights(seed, corpus, tmp_path):
    "The best validation BLEU among the files of a run falls only when the user deletes the file that has it."
    rng, directory = random.Random(seed), tmp_path / "run"
    sources, references = zip(*translation_dls(corpus, held_out=QUICK["held_out"]).held_out["valid"])
    bleus = {}

    def compute_bleu(path):
        if (content := path.read_bytes()) not in bleus:
            bleus[content] = score(Translator.load(path).translate(sources), references)["bleu"]
        return bleus[content]

    def compute_best_bleu():
        "The last checkpoint counts only at the end of an epoch, where it has been validated."
        paths = [path for path in list_weights_files(directory) if not read_tensors(path)[1].get("share")]
        return max(map(compute_bleu, paths), default=0)

    epochs, actions = 3, []
    for _ in range(10):
        paths = list_weights_files(directory)
        action = rng.choice(["resume", "extend", "extend", "delete", "delete"]) if paths else "train"
        if action == "delete":
            for path in rng.sample(paths, rng.randint(1, max(1, len(paths) - 2))):
                path.unlink()
                actions.append(f"delete {path.stem}")
            continue
        epochs += 2 * (action == "extend")
        changes = QUICK | {"save_seconds": 0} if action == "train" else {}
        changes |= {"lr": rng.choice([0.005, 0.03, 0.4])} if action == "extend" else {}
        best_bleu, kill_index = compute_best_bleu(), rng.choice([rng.randrange(70), 10**6])
        preferred_bleu = compute_bleu(paths[0]) if paths and paths[0].stem in ("model", "best") else 0
        actions.append(f"{action} to {epochs} epochs at {changes.get('lr')}, killed at {kill_index}")
        try:
            with kill_at(kill_index) as operations:
                train(corpus, directory, resume=True, epochs=epochs, **changes)
        except UserError as error:
            is_final_only = {path.stem for path in paths} <= {"model", "previous"}
            assert ("no checkpoint to resume" if is_final_only else "diverged") in str(error), actions
            operations, kill_index = [None], 0
        assert compute_best_bleu() >= best_bleu, actions
        assert not preferred_bleu or compute_bleu(find_weights_file(directory)) >= preferred_bleu, actions
        if len(operations) <= kill_index:
            assert compute_bleu(find_weights_file(directory)) == compute_best_bleu(), actions
        if (directory / "scores.json").exists() and (directory / MODEL).exists():
            assert read_scores(directory)["valid"]["bleu"] == compute_bleu(directory / MODEL), actions
