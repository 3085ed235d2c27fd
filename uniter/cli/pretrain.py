"""`uniter pretrain`."""

import argparse

from uniter.cli.arguments import Parser
from uniter.cli.collector import lasting_imports
from uniter.cli.training import add_key_flags, train
from uniter.config.schema import TrainingConfig


def add_arguments(parser: Parser) -> None:
    add_key_flags(parser, TrainingConfig)


def run(args: argparse.Namespace) -> None:
    with lasting_imports():
        from uniter.config.files import load_config
        from uniter.training.pretrain import pretrain

    train(args, lambda source, overrides, ranks: load_config(source, overrides), pretrain)
