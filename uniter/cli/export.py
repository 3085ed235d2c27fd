"""`uniter export`."""

import argparse
from pathlib import Path

from uniter.cli.arguments import Parser
from uniter.config.commands import CheckpointOptions

_FOR_TRANSFORMERS = ("push_to_hub", "tokenizer", "task")


def add_export_flags(parser: Parser) -> None:
    parser.flags_of(CheckpointOptions)
    parser.flag("output_dir", "a new folder", type=Path, required=True)
    formats = ["uniter", "transformers", "onnx"]
    parser.flag(
        "format", "whose code is to load it", type=str.lower, choices=formats, default="uniter"
    )
    parser.flag("task", "for transformers: the classifier, if there are several", type=str.lower)
    parser.flag("tokenizer", "for transformers, from a .pt file (default: bert-base-cased)")
    parser.flag("push_to_hub", "for transformers: upload it, privately", metavar="USER/MODEL")
    parser.flag("public", "with --push_to_hub: let everyone see it", action="store_true")
    parser.flag("overwrite", "replace an earlier export", action="store_true")


def run_export(args: argparse.Namespace) -> None:
    from uniter_data import InputError
    from uniter_data.storage.ownership import check_holds_no_input

    check_holds_no_input(args.output_dir, [args.model_config, args.tokenizer])
    if args.public and not args.push_to_hub:
        raise InputError("--public goes with --push_to_hub. Pass both, or neither.")
    if args.format != "uniter":
        return _for_transformers(args)
    for name in filter(vars(args).get, _FOR_TRANSFORMERS):
        raise InputError(f"--{name} goes with --format transformers. Pass that too.")
    _for_uniter(args)


def _for_transformers(args: argparse.Namespace) -> None:
    from uniter.checkpoints.hub.export import (
        check_destination,
        export_for_transformers,
        push_to_hub,
    )
    from uniter.checkpoints.hub.onnx_file import require_onnx
    from uniter.checkpoints.restore import restore_model, vocabulary_for
    from uniter.terminal import say

    if with_onnx := args.format == "onnx":
        require_onnx()
    if args.push_to_hub:
        check_destination(args.push_to_hub, args.public)
    restored = restore_model(args.checkpoint, args.model_config)
    restored.description.vocabulary = vocabulary_for(restored, args.tokenizer)
    exported = export_for_transformers(
        restored, args.output_dir, args.overwrite, args.push_to_hub, args.task, with_onnx
    )
    *others, last = exported.classes
    say(f"Wrote {args.output_dir} for {', '.join(others)} and {last}. See its README.md.")
    if exported.why_no_classifier:
        say(f"It is no classifier in transformers, as {exported.why_no_classifier}.")
    if (difference := exported.onnx_difference) is not None:
        say(f"In ONNX Runtime, the logits of its model.onnx are within {difference:.1g} of ours.")
    if args.push_to_hub:
        say(f"Uploaded it to {push_to_hub(args.output_dir, args.push_to_hub, not args.public)}.")


def _for_uniter(args: argparse.Namespace) -> None:
    from uniter.checkpoints.restore import restore_model
    from uniter.checkpoints.uniter_export import export
    from uniter.terminal import say, warn
    from uniter_model.config import NORM_EPS

    restored = restore_model(args.checkpoint, args.model_config)
    left_out = export(restored, args.output_dir, args.overwrite)
    model = restored.model
    say(
        f"Wrote model.pt and model.json in {args.output_dir}, "
        f"for img_dim={model.img_dim} and img_label_dim={model.img_label_dim}."
    )
    if model.config.norm_eps != NORM_EPS:
        warn(
            f"This model's LayerNorm epsilon is {model.config.norm_eps}, and UNITER's code "
            f"always takes {NORM_EPS}, so its outputs will differ. Change it there."
        )
    if left_out:
        say(f"UNITER has no such heads, so these are left out: {', '.join(left_out)}.")
    if len(left_out) < len(model.task_heads):
        say("It is also a run folder for UNITER's inference scripts, with the checkpoint 0.")
    elif untrained := restored.description.untrained:
        say(f"These parts were never trained, and are left out: {', '.join(untrained)}.")
