"""`uniter export`."""

import argparse
from pathlib import Path

from uniter.cli.arguments import Parser


def add_arguments(parser: Parser) -> None:
    parser.checkpoint_flags()
    parser.flag("output_dir", "a new folder", type=Path, required=True)
    parser.flag("overwrite", "replace an earlier export", action="store_true")


def run(args: argparse.Namespace) -> None:
    from uniter.checkpoints.export import export
    from uniter.checkpoints.restore import restore_model
    from uniter.terminal import say
    from uniter_data.storage.ownership import check_holds_no_input

    check_holds_no_input(args.output_dir, [args.model_config])
    restored = restore_model(args.checkpoint, args.model_config)
    left_out = export(restored, args.output_dir, args.overwrite)
    model = restored.model
    say(
        f"Wrote model.pt and model.json in {args.output_dir}, "
        f"for img_dim={model.img_dim} and img_label_dim={model.img_label_dim}."
    )
    if left_out:
        say(f"UNITER has no such heads, so these are left out: {', '.join(left_out)}.")
    if len(left_out) < len(model.task_heads):
        say("It is also a run folder for UNITER's inference scripts, with the checkpoint 0.")
    elif untrained := restored.description.untrained:
        say(f"These parts were never trained: {', '.join(untrained)}.")
