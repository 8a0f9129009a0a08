"""Writing a file destroys nothing and exposes nothing: `atomic_path`, `-o`, signals and full disks."""

import errno
import os
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
from conftest import HW5, SMALL, restore_sigint_handler

from hw5lib.cli import run
from hw5lib.cli.signals import interrupt_on_signals
from hw5lib.data.tables import write_pairs
from hw5lib.errors import UserError
from hw5lib.lm import LMModel1, WordVocab, lm_learner, stream_dls
from hw5lib.train.run import train
from hw5lib.translate import Translator
from hw5lib.writing import atomic_path, limit_permissions, name_write_errors

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX permissions, descriptors and signals")
MODEL = Path(__file__).parent / "format-1" / "transformer"
SENTENCE = "I bought two books.\n"
WRITER = """
import sys
from hw5lib.writing import atomic_path
with atomic_path(sys.argv[1]) as partial:
    partial.write_text("from the other process")
    print(flush=True)
    sys.stdin.read()
"""


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("in.txt").write_text(SENTENCE)
    umask = os.umask(0o022)
    yield
    os.umask(umask)


@pytest.fixture(scope="module")
def translation():
    return Translator.load(MODEL).translate([SENTENCE])[0] + "\n"


@pytest.fixture(scope="module")
def trained_run(corpus, tmp_path_factory):
    train(corpus, directory := tmp_path_factory.mktemp("run"), epochs=1, **SMALL)
    return directory


def get_mode(path):
    return Path(path).stat().st_mode & 0o777


def list_partials():
    return sorted(Path().rglob(".partial-*"))


def read_files(directory):
    return {path: path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}


@contextmanager
def limit_file_size(size):
    import resource

    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize("mode", [0o600, 0o640, 0o666, 0o755], ids=oct)
def test_a_replaced_file_and_its_partial_file_keep_its_permissions(mode):
    Path("in.txt").chmod(mode)
    Path("link").symlink_to("in.txt")
    with atomic_path("link") as partial:
        assert get_mode(partial) == mode
        partial.write_text("new")
    assert (get_mode("in.txt"), Path("in.txt").read_text(), Path("link").is_symlink()) == (mode, "new", True)


def test_a_replaced_file_keeps_its_group():
    groups = [12345] if os.geteuid() == 0 else [group for group in os.getgroups() if group != os.getegid()]
    if not groups:
        pytest.skip("needs a second group")
    os.chown("in.txt", -1, groups[0])
    with atomic_path("in.txt") as partial:
        partial.write_text("new")
    assert Path("in.txt").stat().st_gid == groups[0]


def test_a_read_only_file_is_refused():
    Path("in.txt").chmod(0o444)
    with pytest.raises(UserError, match="in.txt: it is read-only"), atomic_path("in.txt") as partial:
        partial.write_text("new")
    assert Path("in.txt").read_text() == SENTENCE


@pytest.mark.parametrize("input_mode, expected", [(0o600, 0o600), (0o400, 0o600), (0o640, 0o600), (0o444, 0o644)])
@pytest.mark.parametrize("command, name", [("translate", "o.txt"), ("translate", "o.csv"), ("backtranslate", "o.tsv")])
def test_a_new_output_is_as_private_as_the_input(command, name, input_mode, expected):
    Path("in.txt").chmod(input_mode)
    assert run([command, str(MODEL), "in.txt", "-o", name]) == 0
    assert get_mode(name) == expected


def test_the_permission_limit_covers_the_partial_file_and_ends_with_its_block():
    with limit_permissions(0o600), atomic_path("private") as partial:
        assert get_mode(partial) == 0o600
    with atomic_path("public") as partial:
        partial.touch()
    assert (get_mode("private"), get_mode("public")) == (0o600, 0o644)


@pytest.mark.parametrize("name, stream", [("/dev/stdout", "stdout"), ("/dev/stderr", "stderr")])
def test_a_standard_stream_is_appended_to(name, stream, translation):
    Path("log").write_text("earlier\n")
    with open("log", "a") as log:
        subprocess.run([*HW5, "translate", MODEL, "in.txt", "-o", name], check=True, **{stream: log})
    assert Path("log").read_text(encoding="utf-8") == "earlier\n" + translation


def test_a_link_to_a_descriptor_is_written_at_its_offset():
    with open("log", "wb", buffering=0) as log:
        Path("first").symlink_to(f"/dev/fd/{log.fileno()}")
        Path("pairs.tsv").symlink_to("first")
        log.write(b"earlier\n")
        write_pairs("pairs.tsv", [("a", "b")], "en", "zh")
        log.write(b"later\n")
    assert Path("log").read_text() == "earlier\nen\tzh\na\tb\nlater\n"


@pytest.fixture
def forbid_loading(monkeypatch):
    monkeypatch.setattr(Translator, "load", lambda *_, **__: pytest.fail("the model was loaded"))


@pytest.mark.parametrize("command", [
    "translate run in.txt -o", "backtranslate run in.txt -o", "export run --ctranslate2",
])
def test_no_file_of_a_run_can_be_the_output(command, trained_run, forbid_loading, capsys):
    shutil.copytree(trained_run, "run")
    shutil.copytree(MODEL, "other")
    Path("symbolic.tsv").symlink_to("run/model.safetensors")
    Path("hard.tsv").hardlink_to("run/checkpoints/last.safetensors")
    Path("directory").symlink_to("run/checkpoints")
    files = read_files(".")
    names = [str(path) for path in files if path.parts[0] == "run"]
    assert len(names) > 10
    names += ["symbolic.tsv", "hard.tsv", "directory/../settings.json", "directory/new.tsv", "other/tokenizer.model"]
    for name in [*names, "run/backtranslated.jsonl"]:
        assert run([*command.split(), name]) == 2
        assert f"hw5: {name} would overwrite" in capsys.readouterr().err
    assert read_files(".") == files


def test_a_users_own_file_in_a_models_directory_is_allowed(translation):
    shutil.copytree(MODEL, "run")
    Translator.load(MODEL).save("saved")
    for directory, name in 2 * [("run", "run/mine.txt"), ("saved", "saved/predictions.txt")]:
        assert run(["translate", directory, "in.txt", "-o", name]) == 0
        assert Path(name).read_text(encoding="utf-8") == translation


@pytest.mark.parametrize("arguments, stream, name, message", [
    ("translate run in.txt -o hard.tsv", "stdin", os.devnull, "hard.tsv is the input"),
    ("backtranslate run in.txt -o hard.tsv", "stdin", os.devnull, "hard.tsv is the input"),
    ("translate run -o in.txt", "stdin", "in.txt", "in.txt is the input"),
    ("translate run in.txt", "stdout", "in.txt", "standard output is the input"),
    ("translate run in.txt", "stdout", "run/settings.json", "standard output would overwrite a model"),
])
def test_links_and_redirections_are_followed(arguments, stream, name, message, forbid_loading, capsys):
    shutil.copytree(MODEL, "run")
    Path("hard.tsv").hardlink_to("in.txt")
    files = read_files(".")
    with open(name, "a" if stream == "stdout" else "r") as file, pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, stream, file)
        assert run(arguments.split()) == 2
    assert message in capsys.readouterr().err and read_files(".") == files


def test_a_device_may_be_both_input_and_output():
    assert run(["translate", str(MODEL), os.devnull, "-o", os.devnull]) == 0


@pytest.mark.parametrize("name, expected", [("SIGTERM", 143), ("SIGHUP", 129), ("SIGINT", 130)])
def test_a_signal_ends_the_program_after_its_cleanup(name, expected):
    def restore_handlers():
        restore_sigint_handler()
        signal.signal(signal.SIGHUP, signal.SIG_DFL)

    os.mkfifo("pipe")
    arguments = [*HW5, "translate", MODEL, "pipe", "-o", "in.txt"]
    process = subprocess.Popen(arguments, stderr=subprocess.PIPE, text=True, preexec_fn=restore_handlers)
    with process, open("pipe", "w"):  # blocks until the program reads
        assert list_partials()
        process.send_signal(signal.Signals[name])
        assert (process.stderr.read(), process.wait()) == ("\nhw5: interrupted\n", expected)
    assert list_partials() == [] and Path("in.txt").read_text() == SENTENCE


@pytest.mark.parametrize("reaction", ["raise while handling", "raise afterwards", "continue"])
def test_a_masked_interrupt_still_gives_the_signals_status(reaction, monkeypatch, capsys):
    def mask_interrupt(args):
        try:
            signal.raise_signal(signal.SIGTERM)
        except KeyboardInterrupt:
            if reaction == "raise while handling":
                raise AttributeError from None
        if reaction == "raise afterwards":
            raise AttributeError

    monkeypatch.setattr("hw5lib.cli.run_demo", mask_interrupt)
    with interrupt_on_signals(received := []):
        assert run(["demo"], received) == 143
    assert capsys.readouterr().err == "\nhw5: interrupted\n"


def test_a_repeated_or_ignored_signal_does_not_interrupt():
    previous_handler, steps = signal.signal(signal.SIGHUP, signal.SIG_IGN), []
    with pytest.raises(KeyboardInterrupt), interrupt_on_signals([]):
        signal.raise_signal(signal.SIGHUP)
        steps.append("ignored")
        try:
            signal.raise_signal(signal.SIGTERM)
        finally:
            signal.raise_signal(signal.SIGTERM)
            steps.append("cleaned")
    signal.signal(signal.SIGHUP, previous_handler)
    assert steps == ["ignored", "cleaned"]


@pytest.mark.parametrize("is_killed", [True, False])
def test_the_next_write_removes_only_a_dead_writers_partial_file(is_killed):
    pipes = dict.fromkeys(["stdin", "stdout"], subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", WRITER, "out"], **pipes) as other:
        assert other.stdout.readline() and (partials := list_partials())
        if is_killed:
            other.kill()
            other.wait()
        with atomic_path("out") as partial:
            partial.write_text("from this process")
        assert list_partials() == ([] if is_killed else partials)
    assert Path("out").read_text() == ("from this process" if is_killed else "from the other process")
    assert list_partials() == []


def test_two_writers_in_one_process_do_not_share_a_partial_file():
    with atomic_path("out") as outer:
        outer.write_text("outer")
        with atomic_path("out") as inner:
            inner.write_text("inner")
    assert Path("out").read_text() == "outer"


@pytest.mark.parametrize("name", ["x" * 251 + ".tsv", "𠮷" * 62 + ".tsv", "[a]*.tsv"], ids=["ascii", "astral", "glob"])
def test_any_valid_name_can_be_written(name):
    write_pairs(name, [("a", "b")], "en", "zh")
    assert Path(name).read_text() == "en\tzh\na\tb\n" and list_partials() == []


def test_errors_name_the_users_file():
    with pytest.raises(FileNotFoundError) as caught, atomic_path("out"):
        pass
    assert (caught.value.filename, caught.value.filename2) == ("out", None)
    with pytest.raises(FileNotFoundError, match="'missing'"), atomic_path("out"):
        Path("missing").read_text()


@pytest.mark.parametrize("number", [errno.ENOSPC, errno.EDQUOT, errno.EFBIG])
def test_a_full_disk_behind_a_runtime_error_names_the_innermost_file(number):
    with pytest.raises(OSError) as caught, name_write_errors("outer"), name_write_errors("inner"):
        try:
            raise OSError(number, os.strerror(number))
        finally:
            raise RuntimeError("unexpected pos")
    assert (caught.value.errno, caught.value.filename) == (number, "inner")


@pytest.mark.parametrize("name", ["out.txt", "out.jsonl", "out.tsv.gz"])
def test_a_full_disk_gives_one_line_and_keeps_the_old_file(name, capsys):
    Path(name).write_text("old")
    with limit_file_size(5):
        status = run(["translate", str(MODEL), "in.txt", "-o", name])
    assert (status, capsys.readouterr().err) == (2, f"hw5: {name}: File too large\n")
    assert Path(name).read_text() == "old" and list_partials() == []


def test_a_full_disk_names_a_language_models_checkpoint():
    vocab = WordVocab(words := list("abcdefg" * 100))
    learn = lm_learner(stream_dls(vocab.encode(words), bs=2, vocab=vocab), LMModel1(len(vocab), 64))
    content = learn.save("weights").read_bytes()
    with pytest.raises(OSError, match="weights.pth") as caught, limit_file_size(5000):
        learn.save("weights")
    assert caught.value.errno == errno.EFBIG and Path("models/weights.pth").read_bytes() == content


def test_a_full_disk_names_the_temporary_directory_of_score(capsys):
    Path("long.txt").write_text(SENTENCE * 10_000)
    with limit_file_size(5000):
        status = run(["score", "long.txt", "long.txt"])
    assert status == 2 and "hw5: a temporary file in " in capsys.readouterr().err


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
@pytest.mark.parametrize("arguments", [["--help"], ["score", "in.txt", "in.txt"], ["translate", MODEL, "in.txt"]])
def test_a_full_standard_output_is_named(arguments):
    with open("/dev/full", "w") as full:
        process = subprocess.run([*HW5, *arguments], stdout=full, stderr=subprocess.PIPE, text=True)
    assert (process.returncode, process.stderr) == (2, "hw5: standard output: No space left on device\n")
