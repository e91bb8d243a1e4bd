"""condgen data"""

import shlex
import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path

import condgen
from condgen.errors import CondgenError


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("action", choices=["list", "get"])
    parser.add_argument("name", nargs="?", metavar="NAME", help="the corpus to get")
    parser.add_argument("--out", type=Path, default=Path("data"), metavar="DIR", help="by default data")
    parser.add_argument("--from", dest="mirror", metavar="FOLDER", help="a local folder, or a mirror's address")


def run(args: Namespace) -> None:
    corpora = condgen.list_corpora()
    if (args.action == "get") != bool(args.name):
        raise CondgenError(f"Run 'condgen data list', or 'condgen data get' with one of: {', '.join(corpora)}.")
    for name, corpus in corpora.items():
        if args.name in (None, name):
            lines = [f"{name}: {corpus.about}", f"Credit: {corpus.credit}", f"Licence: {corpus.licence}"]
            lines += [corpus.note] if corpus.note and (corpus.url or not args.name) else []
            print(*lines, sep="\n  ", file=sys.stderr if args.name else sys.stdout)
    if args.name:
        for recipe in condgen.get_corpus(args.name, args.out, mirror=args.mirror):
            print(f"condgen train {shlex.quote(str(recipe))} --out runs/{recipe.stem}")
