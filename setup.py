"""Maps folders to package names; everything else is in pyproject.toml."""

from setuptools import find_packages, setup

# Top-level packages called `model` and `config` would collide with users' own files.
RENAMED = {"uniter_model": "model", "uniter_config": "config"}

setup(
    packages=find_packages(include=["uniter", "uniter.*", "uniter_data", "uniter_data.*"])
    + list(RENAMED)
    + [f"uniter_model.{name}" for name in find_packages("model")],
    package_dir={"uniter": "uniter", "uniter_data": "uniter_data", **RENAMED},
    package_data={"": ["py.typed", "*.json", "*.html", "*.css", "*.md"]},
)
