"""The four rungs, at reduced size, from the course's archives on a local server to the prediction file."""

import pytest
from course_archives import serve, write_course_archives

from hw5lib.cli import run
from hw5lib.data.subwords import TAG
from hw5lib.errors import UserError
from hw5lib.score import score
from hw5lib.settings import PRESETS, find_inactive_fields
from hw5lib.storage.description import Description
from hw5lib.train import run as runs
from hw5lib.translate import Translator

REDUCED = {
    "width": 32, "hidden": 32, "heads": 2, "encoder_layers": 1, "decoder_layers": 1, "max_tokens": 512,
    "accumulate": 1, "warmup": 150, "lr": 0.02, "dropout": 0, "epochs": 8, "held_out": 20, "beam": 1,
}


@pytest.fixture
def references(tmp_path, monkeypatch):
    withheld = write_course_archives(tmp_path / "server" / "hw5", pairs=600, test=4000, monolingual=200)
    with serve(tmp_path / "server") as address:
        monkeypatch.setenv("HW5_MIRROR", address)
        monkeypatch.setenv("HW5_DATA", str(tmp_path / "data"))
        yield [chinese for _, chinese in withheld]


@pytest.mark.parametrize("rung", ["simple", "medium", "strong", "boss"])
def test_rung(rung, references, tmp_path):
    inactive_fields = find_inactive_fields(vars(PRESETS[rung]))
    changes = [f"{name}={value}" for name, value in REDUCED.items() if name not in inactive_fields]
    assert run(["train", "hw5", "--preset", rung, "--out", str(tmp_path / "run"), "--set", *changes]) == 0
    predictions = (tmp_path / "run" / "predictions.txt").read_text(encoding="utf-8").split("\n")
    assert predictions.pop() == "" and len(predictions) == 4000 and all(predictions)
    assert score(predictions, references, course=True)["chrf"] > 3
    assert (tmp_path / "run" / "backtranslated.jsonl").exists() == (rung == "boss")


def test_boss_resumes_at_the_interrupted_stage(references, tmp_path, monkeypatch):
    out = tmp_path / "run"

    def interrupt(*_, **__):
        raise KeyboardInterrupt

    for stage, output_name in [
        ("choose_final_weights", "reverse/checkpoints"), ("backtranslate", "reverse/model.safetensors"),
        ("choose_final_weights", "backtranslated.jsonl"),
    ]:
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(runs, stage, interrupt)
            runs.train("hw5", out, "boss", resume=True, **REDUCED)
        assert (out / output_name).exists() and not (out / "model.safetensors").exists()
    learn = runs.train("hw5", out, resume=True)
    log = (out / "log.txt").read_text()
    assert (log.count("epoch 1:"), log.count("epoch 8:"), log.count("Stage 2")) == (2, 2, 2)  # each epoch once a model
    assert Description.read(out / "reverse").settings.src == "zh"
    tagged, real = (sum(int(((s[:, 0] == TAG) == x).sum()) for s, *_ in learn.dls.train) for x in (True, False))
    assert tagged == 2 * real > 0 and not any((source == TAG).any() for source, *_ in learn.dls.valid)


def test_boss_leaves_out_back_translations_that_are_chinese(references, tmp_path, monkeypatch):
    def translate_to_chinese(self, lines, *options):
        return ["是是是" if index >= english_count else "yes" for index, _ in enumerate(lines)]

    monkeypatch.setattr(Translator, "translate", translate_to_chinese)
    english_count = 0
    with pytest.raises(UserError, match="translated no monolingual line into en"):
        runs.train("hw5", tmp_path / "run", "boss", **REDUCED | {"epochs": 1})
    english_count = 30
    runs.train("hw5", tmp_path / "run", resume=True)
    assert (tmp_path / "run" / "backtranslated.jsonl").read_text(encoding="utf-8").count("\n") == english_count
