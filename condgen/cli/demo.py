"""condgen demo"""

import shlex
import sys
from argparse import ArgumentParser, Namespace
from importlib.util import find_spec
from pathlib import Path

import condgen
from condgen.cli.output import one_line

_SHOWN = 4


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("--out", type=Path, default=Path("condgen-demo"), metavar="DIR", help="by default condgen-demo")
    parser.add_argument("--untrained", action="store_true", help="only write the data and its YAML files")


def run(args: Namespace) -> None:
    from condgen.demo import JOBS, NEEDS, write_job

    configs = {name: write_job(name, args.out / name) for name in JOBS}
    if args.untrained:
        print(*configs.values(), sep="\n")
        return
    for name, config in configs.items():
        if name in NEEDS and not find_spec(NEEDS[name][0]):
            print(f'{config} is left untrained. It needs: pip install ".[{NEEDS[name][1]}]"\n', file=sys.stderr)
            continue
        print(f"Training {config} on synthetic data.", file=sys.stderr)
        model = condgen.train(config, config.parent / "model", overwrite=True)
        result = model.evaluate()
        scores = ", ".join(f"{metric} {value:.1f}" for metric, value in result.scores.items())
        print(f"\n{name}: {scores} on {len(result.samples)} held-out examples, such as:")
        for sample in result.samples[:_SHOWN]:
            print(f"  {one_line(sample.source)}\n    → {sample.output}")
        print(flush=True)
    paths = "translate/model", "extract/model", "extract/test.jsonl"
    translator, extractor, example = (shlex.quote(str(args.out / path)) for path in paths)
    print(f"Try it:   echo '개가 짖었다' | condgen generate {translator}")
    print(f"          echo 'Book a table for two under Mary Smith' | condgen generate {extractor} --json")
    print(f"See it:   condgen report {extractor}")
    print(f"Serve it: condgen serve {extractor} --example {example}")
    print("Then, for your own data:   condgen init FILE...")
