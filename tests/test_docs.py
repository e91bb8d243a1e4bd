import importlib
import re
import runpy
import shlex
import subprocess
import sys
from argparse import ArgumentParser
from functools import cache
from pathlib import Path

import jsonschema
import pytest
import yaml

import condgen
from condgen.demo import write_job

ROOT = Path(__file__).parent.parent
schema = cache(condgen.config_schema)
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").rglob("*.md"))]


def test_options_page_is_what_the_code_says():
    script = runpy.run_path(str(ROOT / "docs/make_options.py"))
    assert script["PAGE"].read_text(encoding="utf-8") == script["render"](), "run docs/make_options.py"


def test_the_configurations_schema_is_a_valid_one():
    jsonschema.Draft202012Validator.check_schema(schema())


def test_reference_lists_every_public_name_once():
    pages = "".join(page.read_text(encoding="utf-8") for page in (ROOT / "docs/reference").glob("*.md"))
    modules = condgen, condgen.nn, condgen.testing
    public = [f"{module.__name__}.{name}" for module in modules for name in module.__all__]
    assert sorted(re.findall(r"^::: (\S+)$", pages, re.M)) == sorted(public), "update docs/reference"


def test_reference_shows_shapes_and_special_tokens_as_text(tmp_path):
    (tmp_path / "shapes.py").write_text('def step():\n    """Reads [B, K][...] and [B, T] [B, S], or <unk>."""\n')
    (tmp_path / "docs").mkdir()
    (tmp_path / "docs/shapes.md").write_text("::: shapes.step\n")
    settings = {
        "INHERIT": str(ROOT / "mkdocs.yml"),
        "hooks": [str(ROOT / "docs/site_hooks.py")],
        "nav": ["index.md", "CONTRIBUTING.md", "shapes.md"],
    }
    (tmp_path / "mkdocs.yml").write_text(yaml.safe_dump(settings))
    build = subprocess.run([sys.executable, "-m", "mkdocs", "build"], cwd=tmp_path, capture_output=True, text=True)
    assert "cross-reference" not in build.stderr
    page = (tmp_path / "build/site/shapes.html").read_text(encoding="utf-8")
    assert "Reads [B, K][...] and [B, T] [B, S], or &lt;unk&gt;." in page


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.relative_to(ROOT).as_posix())
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [link for link in links if not (page.parent / link).exists()] == []


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), re.S)


def test_every_python_block_runs(here, cli, capsys):
    """Some read the first tutorial's model. The tutorials themselves are run in test_demo.py."""
    write_job("translate", here)
    cli("init", "dev.ko", "dev.en", "--out", "translate.yaml")
    cli("train", "translate.yaml", "--out", "runs/translate", "--set", "train.epochs=1")
    cli("export", "runs/translate", "--out", "runs/onnx", "--format", "onnx")
    for page in PAGES:
        exec("\n".join(blocks(page, "python")), {"__name__": __name__})
    assert "exact_match" in capsys.readouterr().out


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.relative_to(ROOT).as_posix())
def test_yaml_blocks_and_commands_use_keys_and_flags_that_exist(page):
    for block in blocks(page, "yaml"):
        jsonschema.Draft202012Validator(schema()).validate(yaml.safe_load(block))
    for command, arguments in re.findall(r"\bcondgen ([a-z]+) (.*)", "".join(blocks(page, "sh"))):
        importlib.import_module(f"condgen.cli.{command}").configure(parser := ArgumentParser())
        parser.parse_intermixed_args(shlex.split(arguments, comments=True))
