import importlib
import re
import runpy
import shlex
from argparse import ArgumentParser
from functools import cache
from pathlib import Path

import jsonschema
import pytest
import yaml

import condgen

ROOT = Path(__file__).parent.parent
schema = cache(condgen.config_schema)
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_options_page_is_what_the_code_says():
    script = runpy.run_path(str(ROOT / "docs/make_options.py"))
    assert script["PAGE"].read_text(encoding="utf-8") == script["render"](), "run docs/make_options.py"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [link for link in links if not (page.parent / link).exists()] == []


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), re.S)


def test_tutorials_and_every_python_block_run(here, cli, capsys):
    for line in "".join(blocks(ROOT / "docs/tutorials.md", "sh")).splitlines():
        output = cli(*shlex.split(line, comments=True)[1:])
        if line.startswith("condgen evaluate"):
            assert float(output.split()[1]) > 80, line
    for page in PAGES:
        exec("\n".join(blocks(page, "python")), {"__name__": __name__})
    assert "exact_match" in capsys.readouterr().out


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_yaml_blocks_and_commands_use_keys_and_flags_that_exist(page):
    for block in blocks(page, "yaml"):
        jsonschema.validate(yaml.safe_load(block), schema())
    for command, arguments in re.findall(r"\bcondgen ([a-z]+) (.*)", "".join(blocks(page, "sh"))):
        importlib.import_module(f"condgen.cli.{command}").configure(parser := ArgumentParser())
        parser.parse_intermixed_args(shlex.split(arguments, comments=True))
