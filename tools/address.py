"""Write `git_url` from settings.ini into each notebook's install cell and Colab badge: `make address`."""

import re
from configparser import ConfigParser
from pathlib import Path

import nbformat

BADGE = "[![Open in Colab](https://colab.research.google.com/assets/colab-badge.svg)]"


def set_address(root: Path) -> None:
    """With no address, the install cells name an uploaded wheel and there are no badges."""
    config = ConfigParser()
    config.read(root / "settings.ini", encoding="utf-8")
    url = config["DEFAULT"]["git_url"].rstrip("/").removesuffix(".git")
    source = f"git+{url}" if url else "./hw5lib*.whl"
    remark = "" if url else "  # on Colab, upload the wheel first: see the README"
    for path in sorted(root.glob("nbs/**/[!.]*.ipynb")):
        notebook = nbformat.read(path, as_version=4)
        installs = [cell for cell in notebook.cells if "except ModuleNotFoundError:" in cell.source]
        if not installs:
            continue
        install = f"except ModuleNotFoundError:{remark}\n    %pip install -q {source}"
        installs[0].source = re.sub(r"except ModuleNotFoundError:.*\n.*", install, installs[0].source)
        notebook.cells = [cell for cell in notebook.cells if not cell.source.startswith(BADGE)]
        if repository := re.fullmatch(r"https://github\.com/(.+)", url):  # Colab opens notebooks from GitHub only
            name = path.relative_to(root).as_posix()
            page = f"https://colab.research.google.com/github/{repository[1]}/blob/main/{name}"
            notebook.cells.insert(1, nbformat.v4.new_markdown_cell(f"{BADGE}({page})", id="colab"))
        nbformat.write(notebook, path)


if __name__ == "__main__":
    set_address(Path.cwd())
