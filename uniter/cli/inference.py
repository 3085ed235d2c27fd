"""`uniter score`, `fill-mask`, `embed` and `generate`, which call a model on users' text."""

import argparse
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

from uniter.cli.arguments import Parser, options_from, positive
from uniter.cli.reading import add_reader_flags, read_options
from uniter.config.commands import Decoding, RegionOptions, SentenceOptions

if TYPE_CHECKING:
    from uniter.inference.model import Model
    from uniter_data.readers.examples import ExampleReader

# The kinds of file that `generate` reads, each with the flags that its dataset takes.
_TASK_FLAGS = {
    "region_caption": ("begin_token", "image_data"),
    "seq2seq": ("begin_token",),
    "nli": (),
}


def add_score_flags(parser: Parser) -> None:
    parser.flag(
        "input",
        "a table of text or of caption and foil, maybe with image",
        type=Path,
        required=True,
    )
    parser.flag("output", "a JSON Lines file", type=Path, required=True)
    parser.flag("overwrite", "replace a file of another origin", action="store_true")
    parser.flag("method", "what to mask", choices=["token", "word-l2r"], default="token")
    _add_sentence_flags(parser, "foil")
    parser.flags_of(SentenceOptions)


def run_score(args: argparse.Namespace) -> None:
    from uniter.inference.score_file import open_sentences, score_file
    from uniter.outputs import claim_json_lines

    inputs = [args.input, args.checkpoint, args.model_config]
    claim_json_lines(args.output, "score", inputs, args.overwrite)
    reader = _open_input(args, open_sentences)
    runner = _load_model(args, reader.first.has_images).runner
    score_file(runner, reader, args.output, args.method)


def add_fill_mask_flags(parser: Parser) -> None:
    parser.add_argument("text", help="a sentence with one [MASK] or more")
    parser.flag("image", "a photograph, an .npz of its features, or a key of --img_db")
    parser.flag("top_k", "words to show", type=positive, default=5)
    parser.flags_of(SentenceOptions)


def run_fill_mask(args: argparse.Namespace) -> None:
    from uniter.terminal import say, say_table

    model = _load_model(args, args.image is not None)
    conditions = {"blind": None}
    if args.image is not None and model.runner.restored.sees_regions:
        conditions = {"with the image": args.image, **conditions}
    filled = model.fill_mask(args.text, list(conditions.values()), args.top_k)
    say(args.text)
    for number, of_mask in enumerate(zip(*filled), 1):
        header = [f"mask {number}", *(cell for title in conditions for cell in (title, ""))]
        rows = []
        for rank, guesses in enumerate(zip(*of_mask), 1):
            rows.append([rank, *(c for g in guesses for c in (g.token, f"{g.probability:.1%}"))])
        say("")
        say_table(header, rows)


def add_embed_flags(parser: Parser) -> None:
    parser.flag("txt_db", "embed its captions; with --img_db, beside their images", type=Path)
    parser.flag("input", "or a table of text, maybe with id and image", type=Path)
    parser.flag("output_dir", "a new folder", type=Path, required=True)
    kinds = ["pooled", "mean", "words", "regions"]
    parser.flag("vectors", "which to write", nargs="+", choices=kinds, default=["mean"])
    parser.flag("dtype", "of the files", choices=["float32", "float16"], default="float32")
    parser.flag("overwrite", "replace earlier vectors", action="store_true")
    _add_sentence_flags(parser, "id")
    parser.flags_of(SentenceOptions)


def run_embed(args: argparse.Namespace) -> None:
    from uniter.checkpoints.restore import POOLER
    from uniter.inference import embed_files as files
    from uniter.terminal import say
    from uniter_data import InputError

    if (args.txt_db and args.input) or not (args.txt_db or args.input or args.img_db):
        raise InputError("Pass one of: --txt_db; --input; --img_db alone, for its images.")
    table = _open_input(args, files.open_texts) if args.input else None
    has_images = table.first.has_images if table else bool(args.img_db)
    runner = _load_model(args, has_images).runner
    if "regions" in args.vectors and not (has_images and runner.restored.sees_regions):
        raise InputError("regions need images, and a model trained with them. Pass --img_db.")
    if "words" in args.vectors and not (args.txt_db or table):
        raise InputError("words need text. Pass --txt_db or --input.")
    if "pooled" in args.vectors:
        runner.restored.require(POOLER, "Only itm and fine-tuning train it. Pass --vectors mean.")
    if table:
        items = files.table_items(runner, table)
    elif args.txt_db:
        items = files.caption_items(runner, args.txt_db)
    else:
        items = files.image_items(runner)
    inputs = [args.input, args.txt_db, args.img_db, args.checkpoint]
    counts = files.write_vectors(
        runner, items, args.vectors, args.output_dir, args.dtype, args.overwrite, inputs
    )
    written = ", ".join(f"{kind}.npy ({count:,} vectors)" for kind, count in counts.items())
    say(f"Wrote ids.jsonl, {written} in {args.output_dir}.")


def add_generate_flags(parser: Parser) -> None:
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
    parser.flag("task", "what --input holds", choices=list(_TASK_FLAGS))
    parser.flag("output", "a JSON Lines file for what --txt_db or --input gives", type=Path)
    parser.flag("overwrite", "replace a file of another origin", action="store_true")
    parser.flags_of(Decoding)
    parser.flag("begin_token", "the one used in training (default: CLS)")
    parser.flag("image_data", "for region_caption: Visual Genome's image sizes")
    add_reader_flags(parser, "source", "target")
    parser.flags_of(SentenceOptions)


def run_generate(args: argparse.Namespace) -> None:
    from uniter.terminal import say
    from uniter_data import InputError

    how = options_from(args, Decoding)
    if sum(map(bool, (args.image or args.text, args.txt_db, args.input))) != 1:
        raise InputError("Pass one of: --image or --text; --txt_db; --input with --task.")
    if bool(args.input) != bool(args.task):
        raise InputError(f"--input and --task go together. The tasks are {', '.join(_TASK_FLAGS)}.")
    if args.txt_db or args.input:
        return _generate_for_data(args, how)
    if args.output:
        raise InputError(
            "--output goes with --txt_db or --input. Redirect what is printed instead."
        )
    texts, images = (
        given[0] if given and len(given) == 1 else given for given in (args.text, args.image)
    )
    model = _load_model(args, has_images=False)
    generated = model.generate(texts, images, args.box, args.begin_token, **asdict(how))
    for text in [generated] if isinstance(generated, str) else generated:
        say(text)


def _generate_for_data(args: argparse.Namespace, how: Decoding) -> None:
    from uniter.inference import generate_file as files
    from uniter.inference.text_metrics import nli_metrics, text_metrics
    from uniter.outputs import claim_json_lines
    from uniter.terminal import say, say_table
    from uniter_data import InputError
    from uniter_data.readers.options import TABLE_OPTIONS

    if args.output:
        inputs = [args.input, args.checkpoint, args.model_config, args.image_data]
        claim_json_lines(args.output, "generate", inputs, args.overwrite)
    runner = _load_model(args, has_images=False).runner
    options = {
        name: getattr(args, name) for name in _TASK_FLAGS.get(args.task, ()) if getattr(args, name)
    }
    if args.txt_db:
        prompts = files.caption_prompts(runner, args.txt_db, args.shuffled)
    elif args.task == "region_caption":
        prompts = files.region_prompts(runner, args.input, options)
    else:
        options |= {name: getattr(args, name) for name in TABLE_OPTIONS}
        for role, names in read_options(args).columns.items():
            if args.task != "seq2seq":
                raise InputError(f"--{role}_column goes with --task seq2seq. Leave it out.")
            options[f"{role}_column"] = ",".join(names)
        prompts = files.text_prompts(runner, args.task, args.input, options)
    if prompts.note:
        say(prompts.note)
    results = files.generate_all(runner, prompts, args.output, how)
    metrics = (nli_metrics if args.task == "nli" else text_metrics)(results)
    figures = [
        f"{value:.2f}" if name in ("bleu", "cider") else f"{value:.1%}"
        for name, value in metrics.items()
    ]
    say_table(["examples", *metrics], [[f"{len(results):,}", *figures]])


def _add_sentence_flags(parser: Parser, *roles: str) -> None:
    parser.flag("image_dir", "where the photographs are (default: beside the input)", type=Path)
    add_reader_flags(parser, "text", "image", *roles)


def _open_input(
    args: argparse.Namespace, opener: Callable[..., "ExampleReader"]
) -> "ExampleReader":
    """Open --input. Its rows must have images if --img_db or --image_dir was passed."""
    from uniter.terminal import say

    reader = opener(args.input, read_options(args), bool(args.img_db or args.image_dir))
    say(f"Reading {args.input} as {reader}.")
    return reader


def _load_model(args: argparse.Namespace, has_images: bool) -> "Model":
    from uniter.inference.model import load
    from uniter.terminal import warn

    model = load(
        args.checkpoint,
        args.model_config,
        args.tokenizer,
        args.img_db,
        batch_size=args.batch_size,
        precision=args.precision,
        region_options=options_from(args, RegionOptions).region_options,
    )
    if "image_dir" in args and args.input:
        model.runner.images.folders = [args.image_dir or args.input.parent]
    if has_images and not model.runner.restored.sees_regions:
        warn(f"{args.checkpoint} was trained on text alone, and ignores images.")
    return model
