"""Folders, archives and downloads. Every download here comes from a server on loopback."""

import gzip
import io
import shutil
import tarfile
import zipfile

import pytest
from course_archives import QuietHandler, as_bytes, serve, write_course_archives

from hw5lib.data.corpus import open_corpus
from hw5lib.data.phrases import phrases
from hw5lib.data.tables import write_pairs
from hw5lib.errors import UserError
from hw5lib.settings import Settings

PAIRS = phrases(40)
ENGLISH, CHINESE = map(list, zip(*PAIRS))


def fill(folder, files):
    folder.mkdir(parents=True, exist_ok=True)
    for name, lines in files.items():
        (folder / name).write_bytes(gzip.compress(as_bytes(lines)) if name.endswith(".gz") else as_bytes(lines))
    return folder


def write_zip(path, files):
    path.parent.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, lines in files.items():
            archive.writestr(name, as_bytes(lines))
    return path


def listing(folder):
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    "The folder that is served in place of the publishers. The cache is `cache` beside it."
    monkeypatch.setenv("HW5_DATA", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    (tmp_path / "mirror").mkdir()
    with serve(tmp_path / "mirror") as address:
        monkeypatch.setenv("HW5_MIRROR", address)
        yield tmp_path / "mirror"


@pytest.mark.parametrize(
    "names",
    [
        ("train.en", "train.zh"),
        ("TRAIN.EN.gz", "Train.zh-TW"),
        ("raw.en", "raw.zh"),
        ("news_en.txt", "news_zh.txt"),
        ("English.txt", "Chinese.txt"),
    ],
)
def test_folder_of_two_files(names, tmp_path):
    clutter = {name: ["?"] for name in ["README.md", "._train.en", "train_log.csv", "train.py", "backup.zip"]}
    corpus = open_corpus(fill(tmp_path, {names[0]: ENGLISH, names[1]: CHINESE, **clutter}))
    assert (corpus.src, corpus.tgt, corpus.splits) == ("en", "zh", ["train"])
    assert list(corpus.pairs()) == list(corpus.pairs()) == PAIRS
    assert corpus.unlabelled() is None and corpus.monolingual() is None


def test_folder_with_everything(tmp_path):
    files = {"train.en": ENGLISH[:30], "train.zh": CHINESE[:30], "dev.en": ENGLISH[30:], "dev.zh": CHINESE[30:]}
    fill(tmp_path, {**files, "test.en": ["Hello.", "", "Yes."], "mono.zh.gz": ["你好。"]})
    corpus = open_corpus(tmp_path)
    assert corpus.splits == ["train", "valid"] and list(corpus.pairs("valid")) == PAIRS[30:]
    assert list(corpus.unlabelled()) == ["Hello.", "", "Yes."] and list(corpus.monolingual()) == ["你好。"]
    reverse = open_corpus(tmp_path, Settings(src="zh", tgt="en"))
    assert list(reverse.pairs("valid")) == [pair[::-1] for pair in PAIRS[30:]]
    assert reverse.unlabelled() is None and reverse.monolingual() is None
    corpus = open_corpus(fill(tmp_path, {"test.zh": ["你好。", "", "是。"]}))
    assert corpus.splits == ["train", "valid", "test"] and corpus.unlabelled() is None


def test_a_corpus_lists_the_files_that_it_reads(mirror, tmp_path):
    files = {"train.en": ENGLISH, "train.zh": CHINESE, "dev.en": [], "dev.zh": [], "test.en": ["Hi"], "mono.zh": ["好"]}
    corpus = open_corpus(fill(tmp_path / "own", {**files, "README": ["?"]}))
    assert [file.path for file in corpus.files] == [tmp_path / "own" / name for name in files] and not corpus.is_named
    write_pairs(tmp_path / "pairs.tsv", PAIRS, "en", "zh")
    assert [file.path for file in open_corpus(tmp_path / "pairs.tsv").files] == [tmp_path / "pairs.tsv"]
    archive = write_zip(mirror / "tatoeba" / "cmn-eng.zip", {"cmn.txt": ["Two books.\t兩本書。"]})
    corpora = [open_corpus(data) for data in (PAIRS, "phrases", "tatoeba", archive)]
    assert [corpus.is_named for corpus in corpora] == [False, True, True, False]
    assert [[file.path.name for file in corpus.files] for corpus in corpora] == [[], [], *[["cmn-eng.zip"]] * 2]


def test_folder_of_tables(tmp_path):
    write_pairs(tmp_path / "train.csv", PAIRS[:30], "en", "zh")
    write_pairs(tmp_path / "valid.jsonl", [pair[::-1] for pair in PAIRS[30:]], "zh", "en")
    corpus = open_corpus(fill(tmp_path, {"mono.zh": ["你好。"]}))
    assert [*corpus.pairs(), *corpus.pairs("valid")] == PAIRS and list(corpus.monolingual()) == ["你好。"]


def test_folder_in_other_languages(tmp_path):
    fill(tmp_path, {"train.sw": ["Habari"], "train.xho": ["Molo"]})
    assert list(open_corpus(tmp_path, Settings(src="xho", tgt="sw")).pairs()) == [("Molo", "Habari")]
    assert open_corpus(fill(tmp_path, {"train.en": ["Hello"]})).tgt == "sw"


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({}, "no training pairs"),
        ({"train.en": [], "train.zh": []}, "no training pairs"),
        ({"train.en": ENGLISH}, "only one side"),
        ({"train.en": ENGLISH * 9, "train.zh": (CHINESE * 9)[:-1]}, "train.en has 360 lines but .*train.zh has 359"),
        ({"train.en": CHINESE, "train.zh": ENGLISH}, "look swapped"),
        ({"train.en": ENGLISH, "train.zh": ENGLISH}, "zh side is not Chinese"),
        ({"train.en": ["▁" + line for line in ENGLISH], "train.zh": CHINESE}, "already cut into subwords"),
        ({"train.en": ENGLISH, "train.zh": CHINESE, "valid.en": ENGLISH}, "valid.en has no file of translations"),
        ({"train.en": ENGLISH, "train.zh": CHINESE, "train.de": ENGLISH}, "--src and --tgt"),
        ({"train.en": ENGLISH, "train.zh": CHINESE, "train.zh.gz": CHINESE}, "has both"),
        ({"a.en": ENGLISH, "a.zh": CHINESE, "b.en": ENGLISH, "b.zh": CHINESE}, "has both"),
    ],
)
def test_refused_folders(files, cause, tmp_path):
    with pytest.raises(UserError, match=cause):
        list(open_corpus(fill(tmp_path, files)).pairs())


def test_fingerprint_follows_content_and_reading(tmp_path):
    first = fill(tmp_path / "a", {"train.en": ENGLISH, "train.zh": CHINESE})
    fingerprint = open_corpus(first).fingerprint()
    moved = shutil.copytree(first, tmp_path / "b")
    assert open_corpus(moved, Settings(src="en", tgt="zh")).fingerprint() == fingerprint
    table = fill(tmp_path, {"t.tsv": [f"{en}\t{zh}\t{zh[:-1]}" for en, zh in PAIRS]}) / "t.tsv"
    others = [
        open_corpus(first, Settings(src="zh")),
        open_corpus(fill(moved, {"train.zh": [*CHINESE[:-1], CHINESE[-1][:-1] + "！"]})),
        open_corpus(table, Settings(columns="1,2")),
        open_corpus(table, Settings(columns="1,3")),
    ]
    assert len({fingerprint, *(corpus.fingerprint() for corpus in others)}) == 5


@pytest.mark.parametrize("year", [2022, 2023])
def test_course_archives_that_a_student_has(year, mirror, tmp_path):
    folder = tmp_path / "cache" / "hw5"
    held = write_course_archives(folder, pairs=40, test=30, monolingual=5, year=year)
    before = listing(tmp_path)
    for data in (folder, "hw5"):
        corpus = open_corpus(data)
        assert corpus.splits == ["train"] and list(corpus.pairs()) == PAIRS
        assert list(corpus.unlabelled()) == [en for en, _ in held] and len(list(corpus.monolingual())) == 5
        reverse = open_corpus(data, Settings(src="zh", tgt="en"))
        assert reverse.splits == ["train"] and reverse.unlabelled() is None and reverse.monolingual() is None
    assert listing(tmp_path) == before
    for archive in sorted(folder.glob("*.tgz")):
        shutil.unpack_archive(archive, folder, filter="data")
    corpus = open_corpus(folder)
    assert corpus.splits == ["train"] and list(corpus.pairs()) == PAIRS and len(list(corpus.unlabelled())) == 30


def test_an_archive_writes_nothing_and_follows_no_link(tmp_path):
    path = fill(tmp_path / "inner", {}) / "data.tar.gz"
    with tarfile.open(path, "w:gz") as archive:
        for name, lines in [("../train.en", ENGLISH), (str(tmp_path / "train.zh"), CHINESE)]:
            member = tarfile.TarInfo(name)
            member.size = len(as_bytes(lines))
            archive.addfile(member, io.BytesIO(as_bytes(lines)))
        link = tarfile.TarInfo("mono.zh")
        link.type, link.linkname = tarfile.SYMTYPE, "../elsewhere"
        archive.addfile(link)
    corpus = open_corpus(path)
    assert list(corpus.pairs()) == PAIRS and corpus.monolingual() is None
    assert listing(tmp_path) == ["inner/data.tar.gz"]


def test_an_archive_cut_anywhere_is_refused(tmp_path):
    write_course_archives(tmp_path, pairs=40, test=1, monolingual=1)
    zipped = write_zip(tmp_path / "a.zip", {"a.en": ENGLISH, "a.zh": CHINESE})
    for path in (tmp_path / "ml2023.hw5.data.tgz", zipped):
        whole = path.read_bytes()
        for size in [*range(0, len(whole), 97), len(whole) - 1]:
            path.write_bytes(whole[:size])
            with pytest.raises(UserError, match="damaged or cut short"):
                open_corpus(path)


def test_hw5_downloads_once_and_its_monolingual_text_only_when_asked(mirror, tmp_path):
    write_course_archives(mirror / "hw5", pairs=40)
    corpus = open_corpus("hw5", Settings(encoding="big5"))
    assert list(corpus.pairs()) == PAIRS and len(list(corpus.unlabelled())) == 4000
    assert listing(tmp_path / "cache") == ["hw5/ml2023.hw5.data.tgz", "hw5/ml2023.hw5.test.tgz"]
    assert len(list(corpus.monolingual())) == 1000
    assert listing(tmp_path / "cache") == listing(mirror)
    shutil.rmtree(mirror / "hw5")
    assert open_corpus("hw5").fingerprint() == corpus.fingerprint()


def test_ted2020(mirror):
    stem = "TED2020.en-zh_tw"
    files = {f"{stem}.en": ENGLISH, f"{stem}.zh_tw": CHINESE, f"{stem}.xml": ["<x/>"], "README": ["?"]}
    path = write_zip(mirror / "ted2020" / "en-zh_tw.txt.zip", files)
    for data in ("ted2020", path, path.parent):
        corpus = open_corpus(data)
        assert corpus.tgt == "zh" and list(corpus.pairs()) == PAIRS


def test_tatoeba(mirror):
    lines = ["Two books.\t两本书。\tCC-BY 2.0", 'The "car".\t這台車。\tCC-BY 2.0']
    path = write_zip(mirror / "tatoeba" / "cmn-eng.zip", {"cmn.txt": lines, "_about.txt": ["?"]})
    for data in ("tatoeba", path, path.parent):
        assert list(open_corpus(data).pairs()) == [("Two books.", "兩本書。"), ('The "car".', "這台車。")]


def test_multi30k(mirror):
    for stem in ("train", "val", "test_2016_flickr"):
        fill(mirror / "multi30k", {f"{stem}.en.gz": ["A dog."], f"{stem}.de.gz": ["Ein\tHund."]})
    corpus = open_corpus("multi30k")
    assert (corpus.tgt, corpus.splits) == ("de", ["train", "valid", "test"])
    assert list(corpus.pairs("test")) == [("A dog.", "Ein Hund.")]


def test_a_dead_link_says_which_file_to_put_where(mirror, tmp_path):
    with pytest.raises(UserError, match="404.*get cmn-eng.zip") as error:
        open_corpus("tatoeba")
    assert str(error.value).endswith(str(tmp_path / "cache" / "tatoeba")) and not listing(tmp_path / "cache")


def test_a_cache_that_cannot_be_written(mirror, tmp_path):
    (tmp_path / "cache").touch()
    with pytest.raises(UserError, match="cannot write .*cmn-eng.zip.*HW5_DATA"):
        open_corpus("tatoeba")


@pytest.mark.parametrize(
    "faults", [["busy", "cut"], ["cut, no length", "login page"], ["cut", "login page", "cut, no length"]]
)
def test_a_download_is_retried_and_only_kept_whole(faults, mirror, tmp_path, monkeypatch):
    whole = write_zip(mirror / "ted2020" / "en-zh_tw.txt.zip", {"a.en": ENGLISH, "a.zh_tw": CHINESE}).read_bytes()
    waiting = list(faults)

    class Unreliable(QuietHandler):
        def do_GET(self):
            if not waiting:
                return super().do_GET()
            fault = waiting.pop(0)
            self.send_response(503 if fault == "busy" else 200)
            if fault == "cut":
                self.send_header("Content-Length", str(len(whole)))
            self.end_headers()
            self.wfile.write(whole[:-50] if fault.startswith("cut") else b"<html>Please log in</html>")

    with serve(mirror, Unreliable) as address:
        monkeypatch.setenv("HW5_MIRROR", address)
        if len(faults) == 3:
            with pytest.raises(UserError, match="cannot download .*damaged"):
                open_corpus("ted2020")
            assert not listing(tmp_path / "cache")
        assert list(open_corpus("ted2020").pairs()) == PAIRS
    assert not waiting and listing(tmp_path / "cache") == ["ted2020/en-zh_tw.txt.zip"]
