"""condgen metrics"""

from argparse import ArgumentParser, Namespace
from pathlib import Path

import condgen
from condgen.cli import flags
from condgen.cli.output import as_json, print_scores, with_fields
from condgen.config.document import parse_override
from condgen.registry import registry


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("outputs", type=Path, metavar="HYP", help="the outputs: lines or records")
    parser.add_argument("references", type=Path, nargs="+", metavar="REF", help="the references, likewise")
    flags.add_metrics(parser, "bleu and chrf; for JSON objects, exact_match and field_f1")
    parser.add_argument("--json", action="store_true", help="print the scores as JSON")
    flags.add_encoding(parser)
    flags.add_plugins(parser)
    parser.add_argument("--source", type=Path, metavar="FILE", help="the inputs, for metrics that read them")
    flags.add_output_fields(parser)
    flags.add_reader_options(parser.add_argument_group("record files"))


def run(args: Namespace) -> None:
    from condgen.evaluation.files import read_outputs

    registry.load_plugins(args.plugin)
    options = dict(map(parse_override, args.read)) | {"format": args.format, "encoding": args.encoding}
    outputs, references, sources = read_outputs(
        args.outputs,
        args.references,
        sources=args.source,
        output_field=args.hyp_field,
        reference_field=args.ref_field,
        key=args.key,
        options={key: value for key, value in options.items() if value is not None},
    )
    metrics = flags.metrics(args, flags.usual_metrics(references))
    scores = condgen.compute_metrics(outputs, references, metrics, sources=sources)
    if args.json:
        print(as_json(with_fields(scores)))
    print_scores({"": scores}, signatures_only=args.json)
