"""The README's and the tutorial's commands as they are written, on a cut of the data."""

import os
import re
import shutil
import subprocess

import pytest

from tests.support import BIN, ROOT, read_json, read_lines
from uniter.cli.main import COMMANDS

pytestmark = pytest.mark.slow

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SHORT = {
    "pretrain": ["--num_train_steps=3", "--warmup_steps=1", "--train_batch_size=320"],
    "finetune": ["--epochs=1"],
    "generate": ["--max_new_tokens=4"],
}
# bash expands each command and hands it over, which spares a start of torch for each.
# `make`, activation and launchers have tests of their own.
PRELUDE = """set -e
uniter() { printf '%s\\0' "$@"; echo; read -r; }
make() { :; }; horovodrun() { :; }; .() { :; }
"""


def run_page(page, cli):
    script = "".join(re.findall(r"```sh\n(.*?)```", page.read_text(), re.S))
    env = os.environ | {"PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(["bash", "-c", PRELUDE + script], env=env, **pipes) as shell:
        for line in shell.stdout:
            args = line.split("\0")[:-1]
            cli(*args, *SHORT.get(args[0], ()))
            print(file=shell.stdin, flush=True)
    assert shell.returncode == 0


@pytest.fixture
def captions(shared, tmp_path, monkeypatch):
    """Of ten photographs, by name. One is the tutorial's dog."""
    monkeypatch.chdir(tmp_path)
    lines = (shared / "data/flickr8k/Flickr8k.token.txt").read_text().splitlines()
    found = {}
    for name, caption in (line.split("\t") for line in lines):
        if (shared / "data/flickr8k/images" / name[:-2]).exists():
            found.setdefault(name[:-2], []).append(caption)
    return {name: found[name] for name in ["101654506_8eb26cfb60.jpg", *list(found)[:9]]}


def test_the_readme(cli, shared, captions, tmp_path):
    (tmp_path / "photos").mkdir()
    table, labels = ["image\tcaption"], ["id,image,text,label"]
    for number, (name, own) in enumerate(captions.items()):
        shutil.copy(shared / "data/flickr8k/images" / name, f"photos/{number or 'rex'}.jpg")
        table += [f"{number or 'rex'}.jpg\t{caption}" for caption in own]
        labels += [f"{number}{x},{number or 'rex'}.jpg,Is it {x}?,{x}" for x in ("red", "blue")]
    (tmp_path / "captions.csv").write_text("\n".join(table))
    (tmp_path / "labels.csv").write_text("\n".join(labels))
    (tmp_path / "new.csv").write_text("image,text\nrex.jpg,Is it red?")
    run_page(ROOT / "README.md", cli)
    assert len(read_lines(tmp_path / "predicted_new/predictions.jsonl")) == 1
    assert read_json(tmp_path / "runs/mine/eval/metrics.json")["image"]["tokens"] > 20
    assert {p["label"] for p in read_lines(tmp_path / "predicted/predictions.jsonl")} <= {
        "red",
        "blue",
    }


@pytest.fixture
def flickr8k(shared, captions, tmp_path):
    (folder := tmp_path / "flickr8k/images").mkdir(parents=True)
    for name in captions:
        shutil.copy(shared / "data/flickr8k/images" / name, folder)
    lines = (f"{name}#{n}\t{c}" for name, own in captions.items() for n, c in enumerate(own))
    (folder.parent / "Flickr8k.token.txt").write_text("\n".join(lines))
    for split, names in (("dev", list(captions)[:4]), ("train", list(captions)[4:])):
        (folder.parent / f"Flickr_8k.{split}Images.txt").write_text("\n".join(names))


@pytest.mark.long
def test_the_study(cli, shared, flickr8k, captions, tmp_path):
    for kind, suffix in (("Sentences", "txt"), ("Annotations", "xml")):
        published = (
            shared / f"finetuning/data/formats/flickr30k_entities/{kind}/2644326817.{suffix}"
        )
        (tmp_path / "entities" / kind).mkdir(parents=True)
        for name in captions:
            shutil.copy(published, f"entities/{kind}/{name.partition('_')[0]}.{suffix}")
    preparing = re.search(r"```sh\n.*?```", (ROOT / "docs/tutorial.md").read_text(), re.S)[0]
    (tmp_path / "page.md").write_text(preparing + (ROOT / "docs/study.md").read_text())
    run_page(tmp_path / "page.md", cli)
    assert "span" in (tmp_path / "study/schemes/differences.md").read_text()
    assert "control" in (tmp_path / "study/curve/results.csv").read_text()
    assert read_json(tmp_path / "study/ablation/metrics.json")["phrases"] == 4 * 13


def test_the_tutorial(cli, shared, flickr8k, tmp_path):
    for name in ("snli_train.tsv", "snli_dev.tsv"):
        rows = (shared / "data/formats" / name).read_text().splitlines()
        (tmp_path / name).write_text("\n".join(rows[:20]))
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    run_page(ROOT / "docs/tutorial.md", cli)
    assert len(read_json(tmp_path / "runs/seeds-eval/metrics.json")["control"]["nll_by_run"]) == 3
    assert (tmp_path / "runs/compared/runs.csv").exists()


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_has_an_example_with_its_output(command):
    pattern = rf"```console\n(?:(?!```).)*?^\$ uniter {command}\b(?:[^\n]*\\\n)*[^\n\\]*\n[^$`]"
    assert any(re.search(pattern, page.read_text(), re.S | re.M) for page in PAGES)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.S)
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", t.lower()).replace(" ", "-") for t in titles]
