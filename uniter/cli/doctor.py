"""`uniter doctor`."""

import argparse

from uniter.cli.arguments import Parser


def add_arguments(parser: Parser) -> None:
    """It takes none."""


def run(args: argparse.Namespace) -> None:
    from uniter.engines.launch import launched
    from uniter.inspection.doctor import doctor

    with launched() as engine:
        doctor(engine)
