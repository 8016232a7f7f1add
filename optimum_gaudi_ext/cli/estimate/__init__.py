"""`gaudi-ext estimate --model NAME --card gaudi2|gaudi3 [--cards N] [train's flags] [--json]`."""

import contextlib
import json
import sys

from optimum_gaudi_ext import simulator
from optimum_gaudi_ext.cli.estimate.cards import CARDS
from optimum_gaudi_ext.cli.flags import OneMessageParser, parsed
from optimum_gaudi_ext.planning.messages import GaudiError


def main(argv: list[str]) -> None:
    parser = OneMessageParser(
        prog="gaudi-ext estimate",
        usage="%(prog)s --model NAME --card CARD [--cards N] [--json] [flags of `gaudi-ext train`]",
        description="Say how much memory a `gaudi-ext train` job needs on each card, whether it "
        "fits, and what would make it fit. It needs no weights and no card.",
        allow_abbrev=False,
    )
    parser.add_argument("--card", required=True, type=str.lower, choices=CARDS)
    parser.add_argument("--cards", type=int, default=1, metavar="N", help="how many; 1 if unset")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    options, flags = parser.parse_known_args(argv)
    if options.cards < 1:
        raise GaudiError(f"--cards must be 1 or more, not {options.cards}.")
    try:
        simulator.activate()
    except simulator.SimulatorError as error:
        raise GaudiError(str(error)) from error

    # Libraries print too. Parsing imports torch in the order that the SDK needs.
    with contextlib.redirect_stdout(sys.stderr), parsed(flags):
        from optimum_gaudi_ext.cli.estimate.advice import advise
        from optimum_gaudi_ext.cli.estimate.estimator import Estimator
        from optimum_gaudi_ext.cli.estimate.report import as_text, make_report

        estimator = Estimator(flags, CARDS[options.card])
        estimate = estimator.estimate(options.cards)
        report = make_report(estimate, [] if estimate.fits else advise(estimator, estimate))
    print(json.dumps(report, indent=2) if options.json else as_text(report))
