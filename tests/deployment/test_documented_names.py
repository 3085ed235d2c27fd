"""Every name, flag and key that the user docs and the examples show exists."""

import ast
import json
import pkgutil
import re
from dataclasses import fields
from functools import cache

import pytest

from tests.support import ROOT
from uniter.cli.arguments import Parser
from uniter.cli.main import COMMANDS, functions_of
from uniter.config.finetuning import FinetuningConfig
from uniter.config.schema import DatasetConfig
from uniter.config.task_keys import TaskKeys

PACKAGES = ("uniter", "uniter_data", "uniter_model")
PAGES = [ROOT / "README.md", *sorted(set(ROOT.glob("docs/*.md")) - {ROOT / "docs/development.md"})]
EXAMPLES = sorted([*ROOT.glob("examples/*.py"), *ROOT.glob("examples/*.ipynb")])
SCHEMAS = (FinetuningConfig, DatasetConfig, TaskKeys)
KEYS = {key.name for schema in SCHEMAS for key in fields(schema)}
OF_OTHER_PROGRAMS = """--blacklist-cooldown-range chroot noflock scontrol BertEncoder cross_entropy
MLFLOW_TRACKING_URI WANDB_MODE dc5 nohup --stop-timeout --device --rehearse"""
EXAMPLES_AND_PATTERNS = """DATA SOURCE NA Rex ID_features flickr30k_001000092795 step_N feat_th0
2_max100_min10 feat_numbb100 recall_1 recall_5 recall_10 foil_pll blind_foil_pll
row_groups blind_caption_pll caption_pll caption_0 caption_1 image_0 image_1 left_img right_img
caption_0_image_0_pll"""
NOT_NAMES = {*OF_OTHER_PROGRAMS.split(), *EXAMPLES_AND_PATTERNS.split()}


@cache
def flags_of(command):
    parser = Parser()
    add_flags, _ = functions_of(command)
    add_flags(parser)
    return {flag for action in parser._actions for flag in action.option_strings}


@cache
def words_of_the_code():
    """What the code defines, and the words of its strings other than docstrings."""
    words = set()
    for folder in ("uniter", "uniter_data", "model", "benchmarks", "examples"):
        for file in (ROOT / folder).rglob("*.py"):
            nodes = list(ast.walk(ast.parse(file.read_text())))
            docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
            for node in nodes:
                if isinstance(node, ast.Constant) and node not in docstrings:
                    words.update(re.findall(r"\w+", str(node.value)))
                elif isinstance(node, ast.FunctionDef | ast.ClassDef):
                    words.add(node.name)
                elif isinstance(node, ast.arg | ast.keyword):
                    words.add(node.arg)
                elif isinstance(getattr(node, "ctx", None), ast.Store):
                    words.add(getattr(node, "id", None) or getattr(node, "attr", None))
    for script in [ROOT / "Makefile", ROOT / "Dockerfile", *ROOT.glob("scripts/**/*.s[hb]*")]:
        words.update(re.findall(r"\b[A-Z_]+\b", script.read_text()))
    # A table of the docs gives models and collators by the part in which they differ.
    words |= {word.removeprefix("UniterFor").removesuffix("_collate") for word in words if word}
    return words | {*PACKAGES, *(recipe.stem for recipe in ROOT.glob("config/*.json"))}


def resolves(dotted):
    try:
        pkgutil.resolve_name(dotted)
    except (ImportError, AttributeError):
        return False
    return True


def missing_from_python(code):
    """What it imports from our packages or reads off them."""
    names = []
    for node in ast.walk(ast.parse(code)):
        if isinstance(node, ast.ImportFrom):
            names += [f"{node.module}.{alias.name}" for alias in node.names]
        elif isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name):
            names.append(f"{node.value.id}.{node.attr}")
    return [name for name in names if name.split(".")[0] in PACKAGES and not resolves(name)]


def missing_from_commands(text):
    commands = re.findall(rf"uniter ({'|'.join(COMMANDS)})\b([^\n|;`]*)", text.replace("\\\n", ""))
    return [
        f"{command} {flag}"
        for command, rest in commands
        for flag in re.findall(r"(?<=\s)--[\w-]+", rest)
        if flag not in flags_of(command)
    ]


def missing_from_page(text):
    missing = missing_from_commands(text)
    for language, code in re.findall(r"```(\w+)\n(.*?)```", text, re.S):
        if language == "python":
            missing += missing_from_python(code)
        elif language == "json":
            missing += json.loads(code).keys() - KEYS
    prose = re.sub(r"```.*?```", "", text, flags=re.S)
    for table in re.findall(r"^\| key \|(?! shape).*?\n\n", prose + "\n", re.S | re.M):
        first_cells = " ".join(re.findall(r"^\|([^|]*)", table, re.M))
        missing += set(re.findall(r"`(\w+)`", first_cells)) - KEYS
    all_flags = set().union(*map(flags_of, COMMANDS))
    for span in re.findall(r"`([^`]+)`", prose):
        if flag := re.match(r"--[\w-]+", span):
            missing += {flag[0]} - all_flags
        elif name := re.fullmatch(r"([A-Za-z][\w.]*)(\(.*\))?", span, re.S):
            parts = name[1].split(".")
            if parts[0] in PACKAGES:
                missing += [] if resolves(name[1]) else [name[1]]
            elif not any(ROOT.glob(f"[es]*/**/{name[1]}")):  # an example or a script
                missing += set(parts) - words_of_the_code()
    return sorted(set(missing) - NOT_NAMES)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_what_a_page_shows_exists(page):
    assert missing_from_page(page.read_text()) == []


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda example: example.name)
def test_what_an_example_uses_exists(example):
    code = example.read_text()
    if example.suffix == ".ipynb":
        cells = [cell for cell in json.loads(code)["cells"] if cell["cell_type"] == "code"]
        code = "\n".join("".join(cell["source"]) for cell in cells)
    python = re.sub(r"^!(.*\\\n)*.*", "", code, flags=re.M)  # less a notebook's shell lines
    assert missing_from_python(python) + missing_from_commands(code) == []


@pytest.mark.parametrize(
    ("text", "missing"),
    [
        ("Run `uniter check --top_k 3`.", "check --top_k"),
        ("Pass `--no_such_flag`.", "--no_such_flag"),
        ("Call `uniter.tasks.Absent`.", "uniter.tasks.Absent"),
        ("Call `model.no_such_method()`.", "no_such_method"),
        ("| key | meaning |\n|---|---|\n| `seed`, `features` | |\n", "features"),
        ('```json\n{"features": 1}\n```', "features"),
        ("```python\nfrom uniter_data import Absent\n```", "uniter_data.Absent"),
    ],
)
def test_each_kind_of_absence_is_found(text, missing):
    assert missing_from_page(text) == [missing]
