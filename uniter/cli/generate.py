"""`uniter generate`."""

import argparse
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING

from uniter.cli.arguments import Parser, positive
from uniter.cli.loading import add_model_flags, load_model

if TYPE_CHECKING:
    from uniter.inference.generation import Decoding

_OPTIONS = {
    "region_caption": ("begin_token", "image_data"),
    "seq2seq": ("begin_token", "source_column", "target_column", "encoding", "delimiter"),
    "nli": ("encoding", "delimiter"),
}


def add_arguments(parser: Parser) -> None:
    parser.flag("image", "photographs, or keys of --img_db, to caption", nargs="+")
    parser.flag(
        "box",
        "describe this part: X Y W H, as fractions or a photograph's pixels",
        type=float,
        nargs=4,
    )
    parser.flag("text", "source texts to continue", nargs="+")
    parser.flag("txt_db", "caption all images of this database, and score them", type=Path)
    parser.flag(
        "shuffled", "with --txt_db: show each another image, as a control", action="store_true"
    )
    parser.flag("input", "generate for a file of --task, and score it", type=Path)
    parser.flag("task", "what --input holds", choices=list(_OPTIONS))
    parser.flag("output", "a JSON Lines file for what --txt_db or --input gives", type=Path)
    parser.flag("max_new_tokens", "the longest output", type=positive, default=64)
    parser.flag("beams", "search with so many texts (default: greedy)", "num_beams", type=positive)
    parser.flag("length_penalty", "with --beams: higher favours longer (default: 1)", type=float)
    parser.flag("temperature", "sample, with the logits divided by this", type=float)
    parser.flag("top_k", "sample among so many likeliest tokens", type=positive)
    parser.flag("top_p", "sample among the fewest tokens that reach this probability", type=float)
    parser.flag("seed", "of sampling", type=int, default=0)
    parser.flag("begin_token", "the one used in training (default: CLS)")
    parser.flag("image_data", "for region_caption: Visual Genome's image sizes")
    parser.flag("source_column", "for seq2seq (default: X)")
    parser.flag("target_column", "for seq2seq (default: y)")
    parser.table_flags()
    add_model_flags(parser)


def run(args: argparse.Namespace) -> None:
    from uniter.inference.generation import Decoding
    from uniter.terminal import say
    from uniter_data import InputError

    decoding = {key.name: getattr(args, key.name) for key in fields(Decoding)}
    how = Decoding(**decoding)
    if sum(map(bool, (args.image or args.text, args.txt_db, args.input))) != 1:
        raise InputError("Pass one of: --image or --text; --txt_db; --input with --task.")
    if bool(args.input) != bool(args.task):
        raise InputError(f"--input and --task go together. The tasks are {', '.join(_OPTIONS)}.")
    if args.txt_db or args.input:
        return _run_on_data(args, how)
    if args.output:
        raise InputError(
            "--output goes with --txt_db or --input. Redirect what is printed instead."
        )
    texts, images = (
        given[0] if given and len(given) == 1 else given for given in (args.text, args.image)
    )
    model = load_model(args, has_images=False)
    generated = model.generate(
        texts, images, args.box, args.begin_token, args.max_new_tokens, **decoding
    )
    for text in [generated] if isinstance(generated, str) else generated:
        say(text)


def _run_on_data(args: argparse.Namespace, how: "Decoding") -> None:
    from uniter.inference import generate_file as files
    from uniter.inference.score_file import check_output
    from uniter.terminal import say, say_table

    if args.output:
        check_output(args.output, args.input, args.checkpoint, args.model_config, args.image_data)
    runner = load_model(args, has_images=False).runner
    options = {
        name: getattr(args, name) for name in _OPTIONS.get(args.task, ()) if getattr(args, name)
    }
    if args.txt_db:
        prompts = files.caption_prompts(runner, args.txt_db, args.shuffled)
    elif args.task == "region_caption":
        prompts = files.region_prompts(runner, args.input, options)
    else:
        prompts = files.text_prompts(runner, args.task, args.input, options)
    if prompts.note:
        say(prompts.note)
    results = files.generate_all(runner, prompts, args.output, args.max_new_tokens, how)
    metrics = (files.nli_metrics if args.task == "nli" else files.text_metrics)(results)
    figures = [
        f"{value:.2f}" if name in ("bleu", "cider") else f"{value:.1%}"
        for name, value in metrics.items()
    ]
    say_table(["examples", *metrics], [[f"{len(results):,}", *figures]])
