"""MkDocs hooks: add the README and CONTRIBUTING.md to the site, and keep the shapes in docstrings as text."""

from pathlib import Path

from markdown import Extension, Markdown
from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

ROOT = Path(__file__).parent.parent


class PlainBrackets(Extension):
    """Turns off the Markdown that would read `[B, K][...]` as a cross-reference, and `<unk>` as an HTML tag."""

    def extendMarkdown(self, md: Markdown) -> None:
        md.inlinePatterns.deregister("mkdocs-autorefs")
        md.inlinePatterns.deregister("html")


def on_config(config: MkDocsConfig) -> None:
    config.markdown_extensions.append(PlainBrackets())  # type: ignore[arg-type]


def on_files(files: Files, config: MkDocsConfig) -> None:
    for source, page in ("README.md", "index.md"), ("CONTRIBUTING.md",) * 2, ("CHANGELOG.md",) * 2:
        text = (ROOT / source).read_text(encoding="utf-8").replace("](docs/", "](")
        files.append(File.generated(config, page, content=text))
