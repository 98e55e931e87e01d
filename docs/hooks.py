"""MkDocs hooks. The pages are written to be read on GitHub, and these fit them to a site."""

import logging
import re
from pathlib import Path

from mkdocs.structure.files import File

ROOT = Path(__file__).parent.parent
log = logging.getLogger("mkdocs.hooks")


def on_files(files, config):
    """Add what the pages link to outside docs/. The README is the home page."""
    paths = [ROOT / "CONTRIBUTING.md", ROOT / "LICENSE", *ROOT.glob("examples/*.py")]
    outside = {path.relative_to(ROOT).as_posix(): path for path in paths}
    for name, path in {"index.md": ROOT / "README.md", **outside}.items():
        files.append(File.generated(config, name, abs_src_path=str(path)))


def on_page_markdown(markdown, page, **_):
    name = page.file.src_uri
    # The site has README.md beside the pages, so MkDocs would pass links that GitHub cannot follow.
    for link in re.findall(r"\]\(([\w./-]+)[)#]", re.sub(r"(?s)```.*?```|`.*?`", "", markdown)):
        if not Path(page.file.abs_src_path).parent.joinpath(link).exists():
            log.warning("%s links to %s, which is not there in the repository", name, link)
    if name == "api.md":
        # Link each name to its docstring. The directives are in comments, which GitHub hides.
        markdown = re.sub(r"^\| `(\w+)` \|", r"| [`\1`][qatsync.\1] |", markdown, flags=re.M)
        markdown = re.sub(r"<!--(.*?)-->", r"\1", markdown, flags=re.DOTALL)
    if page.file.generated_by:
        return markdown.replace("](docs/", "](")
    up = "../" * name.count("/")
    return markdown.replace("../README.md", "../index.md").replace(f"]({up}../", f"]({up}")
