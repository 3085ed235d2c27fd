"""`uniter fill-mask`."""

import argparse

from uniter.cli.arguments import Parser, positive
from uniter.cli.loading import add_model_flags, load_model


def add_arguments(parser: Parser) -> None:
    parser.add_argument("text", help="a sentence with one [MASK] or more")
    parser.flag("image", "a photograph, an .npz of its features, or a key of --img_db")
    parser.flag("top_k", "words to show", type=positive, default=5)
    add_model_flags(parser)


def run(args: argparse.Namespace) -> None:
    from uniter.terminal import say, say_table

    model = load_model(args, args.image is not None)
    conditions = {"blind": None}
    if args.image is not None and model.runner.restored.sees_regions:
        conditions = {"with the image": args.image, **conditions}
    filled = model.fill_mask(args.text, list(conditions.values()), args.top_k)
    say(args.text)
    for number, of_mask in enumerate(zip(*filled), 1):
        header = [f"mask {number}", *(cell for title in conditions for cell in (title, ""))]
        rows = [
            [
                rank,
                *(cell for guess in guesses for cell in (guess.token, f"{guess.probability:.1%}")),
            ]
            for rank, guesses in enumerate(zip(*of_mask), 1)
        ]
        say("")
        say_table(header, rows)
