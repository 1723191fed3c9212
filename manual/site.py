"""The site. The pages are written for a repository's viewer, so Zensical gets a copy that is fitted to it."""

import re
import shutil
import subprocess
import sys
from pathlib import Path
from posixpath import normpath

import tomlkit

from manual.source import ROOT

PAGES = [*(ROOT / f"{name}.md" for name in ("README", "AGENTS", "CHANGELOG")), *sorted((ROOT / "docs").rglob("*.md"))]
INDEX = ROOT / "docs/README.md"
FENCE = re.compile(r"^```(?P<language>\w*) ?(?P<file>\S*)\n(?P<body>.*?)^```$", re.MULTILINE | re.DOTALL)
LINK = re.compile(r"\]\((?!https?:)(?P<target>[^)#]*)#?(?P<anchor>[^)]*)\)")
_AS_THEY_ARE = (".png", ".json")


def contents() -> dict[str, dict[str, str]]:
    """The index's table: in each part of the manual, the path of each page from the root, by its title."""
    rows = re.findall(r"^\| ([^|]+) \| (\[.*) \|$", INDEX.read_text(), re.MULTILINE)
    links = {part: re.findall(r"\[([^]]+)\]\(([^)]+)\)", row) for part, row in rows}
    return {part: {title: normpath(f"docs/{path}") for title, path in pages} for part, pages in links.items()}


def run(folder: Path, *arguments: str) -> int:
    shutil.rmtree(folder, ignore_errors=True)
    for page in PAGES:
        _write(folder / "pages" / page.relative_to(ROOT), _fitted(page, folder / "pages"))
    shutil.copy(Path(__file__).with_name("site.css"), folder / "pages")
    config = tomlkit.parse(Path(__file__).with_name("zensical.toml").read_text())
    parts = ({part: [{title: path} for title, path in pages.items()]} for part, pages in contents().items())
    config["project"]["nav"] = tomlkit.array()
    config["project"]["nav"].extend([{"Turnwheel": "README.md"}, {"Contents": "docs/README.md"}, *parts])
    _write(folder / "zensical.toml", tomlkit.dumps(config))
    return subprocess.call([sys.executable, "-m", "zensical", *arguments], cwd=folder)


def _fitted(page: Path, copy: Path) -> str:
    def fence(found: re.Match[str]) -> str:
        return found[0].replace(f" {found['file']}", f' title="{found["file"]}"', 1) if found["file"] else found[0]

    def link(found: re.Match[str]) -> str:
        linked = (page.parent / found["target"]).resolve()
        if not (found["target"] and linked.exists()) or linked in PAGES:
            return found[0]
        place = copy / linked.relative_to(ROOT)
        if linked.suffix in _AS_THEY_ARE:
            place.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(linked, place)
            return found[0]
        _write(place.with_name(f"{place.name}.md"), _listing(linked))
        return f"]({found['target'].rstrip('/')}.md)"

    text = LINK.sub(link, FENCE.sub(fence, page.read_text()))
    return re.sub(r"^\|.*", lambda row: row[0].replace(r"\|", "|"), text, flags=re.MULTILINE)  # or it shows the \


def _listing(path: Path) -> str:
    """A page for a file of the repository, or for those in a folder."""
    files = sorted(each for each in path.iterdir() if each.is_file()) if path.is_dir() else [path]
    blocks = (f'````````{each.suffix[1:] or "text"} title="{each.name}"\n{each.read_text()}````````' for each in files)
    return "\n\n".join(["---\nsearch:\n  exclude: true\n---", f"# `{path.relative_to(ROOT)}`", *blocks]) + "\n"


def _write(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding="utf-8")
