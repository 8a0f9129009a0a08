"""The `hw5` program, and `Translator` on any text."""

import json
import signal
import subprocess
import sys
from collections import defaultdict
from functools import partial
from itertools import count
from pathlib import Path

import pytest
import torch
from conftest import HW5, hw5, restore_sigint_handler
from hypothesis import example, given, settings
from hypothesis import strategies as st

from hw5lib import search
from hw5lib.cli import gpu_check, run
from hw5lib.data.cleaning import normalize_text
from hw5lib.data.corpus import open_corpus
from hw5lib.data.phrases import phrases
from hw5lib.data.tables import write_pairs
from hw5lib.lm import Dropout
from hw5lib.models.modules import map_tensors
from hw5lib.train.callbacks import HalfPrecision
from hw5lib.train.compiled import Graphed
from hw5lib.train.records import Records
from hw5lib.translate import Translator

STORED = Path(__file__).parent / "format-1"
MODEL = STORED / "transformer"


@pytest.fixture(scope="module")
def translator():
    return Translator.load(MODEL)


@settings(max_examples=25, derandomize=True, deadline=None, database=None)
@given(st.lists(st.text(max_size=30), max_size=5))
@example(["", " \t", "😀", "𠮷", "<unk>", "▁", "a\u2028b\x0cc\x85d", "\u200b", "I bought two books.", "\ud800"])
def test_lines_in_equal_lines_out(translator, lines):
    translations = translator.translate(lines, beam=2)
    assert [bool(text) for text in translations] == [bool(normalize_text(line)) for line in lines]
    for line, text in zip(lines, translations):
        assert len(text.splitlines()) <= 1 and not any(m in text and m not in line for m in ("▁", "⁇", "\ufffd", "<0x"))


def test_a_paragraph_is_translated_whole(translator):
    sentences = [source for source, _ in phrases(200) if len(source.split()) < 8][:30]
    assert len(sentences) == 30
    assert translator.translate([" ".join(sentences)]) == ["".join(translator.translate(sentences))]


def test_translate_a_pipe_and_a_file(translator, tmp_path):
    lines = ["I bought two books.", "", "a\u2028b", "She will not go to Taipei."]
    expected = "".join(line + "\n" for line in translator.translate(lines))
    assert hw5("translate", MODEL, stdin="\n".join(lines)).stdout == expected
    (tmp_path / "in.txt").write_bytes("\r\n".join(lines).encode("utf-8-sig"))
    assert run(["translate", str(MODEL), str(tmp_path / "in.txt"), "-o", str(tmp_path / "out.txt")]) == 0
    assert (tmp_path / "out.txt").read_bytes() == expected.encode()


def test_each_typed_line_is_answered_before_the_next(translator):
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen([*HW5, "translate", MODEL], encoding="utf-8", **pipes) as process:
        for line in "I bought two books.", "", "We ate lunch.":
            print(line, file=process.stdin, flush=True)
            assert process.stdout.readline() == translator.translate([line])[0] + "\n"
        process.stdout.close()  # as `head` does
        print("One more.", file=process.stdin, flush=True)
        assert process.stderr.read() == "" and process.wait() == 141


def test_an_interrupt_exits_cleanly_while_stdin_is_open():
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen([*HW5, "translate", MODEL], text=True, preexec_fn=restore_sigint_handler, **pipes) as process:
        print("I bought two books.", file=process.stdin, flush=True)
        assert process.stdout.readline()
        process.send_signal(signal.SIGINT)
        assert process.stderr.read() == "\nhw5: interrupted\n" and process.wait() == 130


def test_score(tmp_path, capsys):
    (tmp_path / "ours.txt").write_text("我買了兩本書，很好。\n", encoding="utf-8")
    (tmp_path / "spare.txt").write_text("我買了兩本書，很好。\n\n \n", encoding="utf-8")
    (tmp_path / "table.csv").write_text('English,Chinese\nTwo books.,"我買了兩本書，很好。"\n', encoding="utf-8")
    (tmp_path / "course.txt").write_text("我買了兩本書 , 很好 。 (笑聲)\n", encoding="utf-8")
    for references, flags, perfect in [
        ("ours.txt", [], True), ("table.csv", [], True), ("table.csv", ["--column", "2"], True),
        ("course.txt", [], False), ("course.txt", ["--course"], True), ("spare.txt", [], True),
    ]:
        assert run(["score", str(tmp_path / "ours.txt"), str(tmp_path / references), "--json", *flags]) == 0
        scores = json.loads(capsys.readouterr().out)
        assert list(scores) == ["bleu", "chrf", "signature"] and (scores["bleu"] == 100) == perfect


def test_backtranslate_writes_ordinary_pairs(tmp_path):
    lines = [source for source, _ in phrases(30)]
    (tmp_path / "mono.en").write_text("\n\n".join(lines))
    outputs = []
    for flags in [], ["--sample"], ["--sample"], ["--sample", "--seed", "1"]:
        assert run(["backtranslate", str(MODEL), str(tmp_path / "mono.en"), "-o", str(tmp_path / "p.tsv"), *flags]) == 0
        outputs.append(list(open_corpus(tmp_path / "p.tsv").pairs()))
        assert [english for english, _ in outputs[-1]] == lines
    assert outputs[0] != outputs[1] == outputs[2] != outputs[3]


def test_ctranslate2_gives_our_greedy_output(translator, tmp_path):
    import ctranslate2
    import sentencepiece

    def is_one_segment(source):
        return [segment.text for segment in translator.handler.parse_line(source)[0].segments] == [source]

    assert run(["export", str(MODEL), "--ctranslate2", str(tmp_path)]) == 0
    pieces = sentencepiece.SentencePieceProcessor(model_file=str(tmp_path / "tokenizer.model"))
    sources = [source for source, _ in phrases(100, seed=3) if is_one_segment(source)]
    assert len(sources) >= 50
    results = ctranslate2.Translator(str(tmp_path)).translate_batch(pieces.encode(sources, out_type=str), beam_size=1)
    assert [pieces.decode(result.hypotheses[0]) for result in results] == translator.translate(sources, beam=1)


@pytest.mark.parametrize("command, message", [
    ("", "COMMAND"),
    ("train phrases", "--out"),
    ("train nowhere --out new", "nowhere"),
    ("train phrases --out new --preset huge", "transformer-tiny"),
    ("train phrases --out new --epochs many", "epochs must be a whole number"),
    ("train phrases --out new --set dropout", "KEY=VALUE"),
    ("train phrases --out new --set dropot=0.1", "nearest is dropout"),
    ("train phrases --out new --set warmup=10", "would have no effect: it needs schedule=noam"),
    ("train phrases --out new --set model=gru", "model is not a setting"),
    ("train phrases --out new --set init=nowhere", "nowhere is not a trained run"),
    ("train phrases --out new --preset boss", "mono.zh"),
    ("train phrases --out one.txt", "is a file"),
    ("train phrases --out .", "holds other files"),
    ("translate nowhere one.txt", "nowhere is not a trained run"),
    ("translate MODEL nowhere.txt -o new", "nowhere.txt"),
    ("translate MODEL one.txt --beam 0", "beam must be above 0"),
    ("translate MODEL one.txt -o one.txt", "would be lost"),
    ("translate MODEL one.txt -o no/where.txt", "does not exist"),
    ("translate MODEL long.txt -o new", "line 2 has 100,001 characters"),
    ("translate MODEL big5.txt", "--encoding"),
    ("score one.txt long.txt", "1 translations cannot be scored against 2"),
    ("backtranslate MODEL one.txt -o new", ".tsv"),
    ("export GRU --ctranslate2 new", "Transformers only"),
])
def test_a_mistake_gives_one_line_and_writes_nothing(command, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    files = {"one.txt": b"Hello.\n", "long.txt": b"Hi.\n" + b"x" * 100_001, "big5.txt": "兩本書".encode("big5")}
    for name, content in files.items():
        Path(name).write_bytes(content)
    paths = {"MODEL": str(MODEL), "GRU": str(STORED / "gru")}
    assert run([paths.get(word, word) for word in command.split()]) == 2
    out, error = capsys.readouterr()
    assert out == "" and error.count("\n") == 1 and message in error
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == files


@pytest.mark.parametrize("arguments, forbidden_modules", [
    (["--help"], {"torch", "fastai"}),
    (["score", __file__, __file__], {"torch", "fastai"}),
    (["translate", str(MODEL), "-"], {"fastai", "matplotlib", "sacrebleu"}),
])
def test_commands_import_only_what_they_need(arguments, forbidden_modules):
    program = "import atexit, sys, hw5lib.cli; atexit.register(lambda: print(*sys.modules, file=sys.stderr)); "
    process = hw5(*arguments, launcher=[sys.executable, "-c", program + "hw5lib.cli.main()"], stdin="Hi.")
    modules = set(process.stderr.split())
    assert process.stdout and "hw5lib.cli" in modules and not forbidden_modules & modules


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
def test_gpu_check_passes_on_a_gpu(capsys):
    assert run(["gpu-check"]) == 0
    assert "batches were replayed" in capsys.readouterr().out


def test_gpu_check_says_that_there_is_no_gpu(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert run(["gpu-check"]) == 0
    assert capsys.readouterr().out == "SKIPPED: torch finds no CUDA GPU, so nothing was checked\n"


@pytest.fixture
def run_small_gpu_check(tmp_path, monkeypatch, capsys):
    """A function that runs the real checks on the CPU, and returns the exit status, the rows by result and stderr."""
    write_pairs(tmp_path / "pairs.tsv", phrases(100), "en", "zh")
    get_check_settings = gpu_check._get_check_settings
    size = {"width": 16, "hidden": 16, "encoder_layers": 1, "decoder_layers": 1, "max_tokens": 256, "lr": 0.02}
    monkeypatch.setattr(gpu_check, "_get_check_settings", lambda name, **rest: get_check_settings(name, **rest | size))
    monkeypatch.setattr(search, "beam_search", partial(search.beam_search, max_length=4))
    monkeypatch.setattr(gpu_check, "human_numbers", lambda: ["one two three"] * 1400)
    monkeypatch.setattr(gpu_check, "get_training_dtype", lambda *_: torch.float32)  # as on a CPU without bfloat16
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="eager"))  # traces, but generates no code
    monkeypatch.setattr(Records, "write", lambda *_, **__: None)  # drawing takes longer than these runs
    monkeypatch.setattr("hw5lib.train.run.compute_position_vectors", lambda *_: None)

    def run_check():
        status, rows = run(["gpu-check", str(tmp_path / "pairs.tsv"), "--device", "cpu"]), defaultdict(list)
        output = capsys.readouterr()
        for line in output.out.splitlines():
            result, description = line.split(maxsplit=1)
            rows[result].append(description)
        return status, rows, output.err

    return run_check


def test_gpu_check_passes_on_a_cpu(run_small_gpu_check):
    status, rows, _ = run_small_gpu_check()
    assert (status, rows["FAILED"], len(rows["ok"]), len(rows["SKIPPED"])) == (0, [], 11, 2)


def test_gpu_check_reports_each_injected_fault(run_small_gpu_check, monkeypatch):
    unscale_gradients, load_translator, counter = HalfPrecision.before_step, Translator.load, count()

    def negate_gradients(self):
        unscale_gradients(self)
        if self.autocast_dtype == torch.float16 or self.n_epoch == 3:  # the third epoch is the one resumed on the CPU
            torch._foreach_neg_(self.update_state.get_gradients())

    def load_with_unique_outputs(directory, device):
        translator = load_translator(directory, device)
        translator.tokenizer.decode = lambda rows: [str(next(counter)) for _ in rows]
        return translator

    def compile_incorrectly(forward, **_):
        return lambda *arguments: map_tensors(lambda x: x * 0, forward(*arguments))

    monkeypatch.setattr(HalfPrecision, "before_step", negate_gradients)
    monkeypatch.setattr(Translator, "load", load_with_unique_outputs)
    monkeypatch.setattr(torch, "compile", compile_incorrectly)
    monkeypatch.setattr(Dropout, "forward", lambda self, x: torch.randn_like(x))
    status, rows, error = run_small_gpu_check()
    assert (status, rows["ok"], len(rows["FAILED"])) == (2, [], 11)
    assert error.endswith("hw5: 11 of the checks failed\n")


@pytest.mark.parametrize("is_enabled, shape_count, expected", [(True, 4, True), (False, 4, False), (True, 3, None)])
def test_gpu_check_notices_training_without_graphs(is_enabled, shape_count, expected):
    graphed = Graphed()
    graphed.is_enabled, graphed.shape_counts = is_enabled, {(8, 8): shape_count}
    assert gpu_check._check_replays(graphed)[0] is expected
