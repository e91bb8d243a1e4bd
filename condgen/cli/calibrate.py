"""condgen calibrate"""

from argparse import ArgumentParser, Namespace

import condgen
from condgen.cli import flags
from condgen.config.calibration import ACCURACY, EXACT


def configure(parser: ArgumentParser) -> None:
    flags.add_model(parser)
    flags.add_data(parser, default_split="dev")
    parser.add_argument(
        "--accuracy",
        type=float,
        default=ACCURACY,
        metavar="SHARE",
        help=f"of the accepted outputs, that must be right; by default {ACCURACY}",
    )
    parser.add_argument(
        "--right",
        default=EXACT,
        metavar="CONDITION",
        help='what makes an output right, as in "chrf>=50" or "wer<=10"; by default an exact match',
    )
    parser.add_argument("--json", action="store_true", help="print the result as JSON")
    flags.add_reading(parser)
    flags.add_search(parser)


def run(args: Namespace) -> None:
    from condgen.inference.calibration import Rows

    flags.check_data(args)
    model = flags.model(args)
    task, file = model.task_name(args.task), args.data or args.source
    args.split = args.split or "dev"
    can_be_read_again = args.data and not flags.reading(args)
    rows = Rows(
        flags.examples(model, task, args),
        file.name if file else args.split,
        args.data.absolute() if can_be_read_again else None,
    )
    options = {"accuracy": args.accuracy, "right": args.right, "task": task}
    calibration = condgen.calibrate(model, rows, **options, **flags.search(args))
    print(calibration.model_dump_json(exclude={"pairs", "formula"}) if args.json else calibration)
