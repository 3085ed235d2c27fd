"""`uniter finetune`: `pretrain`'s flags, and those of a task and its data."""

import argparse

from uniter.cli.arguments import Parser
from uniter.cli.collector import lasting_imports
from uniter.cli.training import add_key_flags, train
from uniter.config.finetuning import PLURALS, FinetuningConfig
from uniter.config.task_keys import TaskKeys


def add_arguments(parser: Parser) -> None:
    aliases = {name: plural for plural, name in PLURALS.items()} | {"num_train_epochs": "epochs"}
    add_key_flags(parser, FinetuningConfig, aliases, ("num_train_steps", "valid_steps"), TaskKeys)


def run(args: argparse.Namespace) -> None:
    with lasting_imports():
        from uniter.training.finetune import finetune, load_finetuning_config

    train(args, load_finetuning_config, finetune)
