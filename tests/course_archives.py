"""Small archives in the course's layout, made from the synthetic corpus, and a server for them on loopback."""

import gzip
import io
import tarfile
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from hw5lib.data.io.lines import Pair
from hw5lib.data.phrases import phrases


def as_bytes(lines: Iterable[str]) -> bytes:
    return "".join(f"{line}\n" for line in lines).encode()


def write_tgz(path: Path, files: dict[str, Iterable[str]]) -> None:
    with tarfile.open(path, "w:gz") as archive:
        for name, lines in files.items():
            content, member = as_bytes(lines), tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))


def write_course_archives(
    folder: Path, pairs: int = 2000, test: int = 4000, monolingual: int = 1000, year: int = 2023
) -> list[Pair]:
    """Write the course's three files into `folder` (for a mirror, ROOT/hw5).

    Returns the test sentences with the references that the archives withhold. The training pairs are
    `phrases(pairs)`, and the three files share no sentence.
    """
    folder.mkdir(parents=True, exist_ok=True)
    everything = phrases(pairs + test + monolingual)
    train, held, rest = everything[:pairs], everything[pairs : pairs + test], everything[pairs + test :]
    data, tests, inside = {
        2023: ("ml2023.hw5.data.tgz", "ml2023.hw5.test.tgz", ""),
        2022: ("ted2020.tgz", "test.tgz", "test/"),
    }[year]
    write_tgz(folder / data, {"raw.en": [en for en, _ in train], "raw.zh": [zh for _, zh in train]})
    write_tgz(folder / tests, {f"{inside}test.en": [en for en, _ in held], f"{inside}test.zh": ["。"] * test})
    (folder / "ted_zh_corpus.deduped.gz").write_bytes(gzip.compress(as_bytes(zh for _, zh in rest)))
    return held


class QuietHandler(SimpleHTTPRequestHandler):
    def log_message(self, *_: object) -> None:
        pass


@contextmanager
def serve(root: Path, handler: type[SimpleHTTPRequestHandler] = QuietHandler) -> Iterator[str]:
    """Serve `root` on loopback, and yield the address to put in HW5_MIRROR."""
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(handler, directory=str(root))) as server:
        thread = threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True)
        thread.start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
            thread.join()
