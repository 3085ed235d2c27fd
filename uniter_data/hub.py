"""Files from the Hugging Face Hub, without long waits on nodes that have no network."""

from collections.abc import Sequence
from pathlib import Path


def hub_has(name: str) -> bool:
    from huggingface_hub import get_hf_file_metadata, hf_hub_url

    try:
        get_hf_file_metadata(hf_hub_url(name, "config.json"), timeout=3)
    except Exception:  # a bad name, no network and a refusal all mean no
        return False
    return True


def fetch_files(name: str, one_of: Sequence[str], optional: Sequence[str]) -> Path | None:
    """The local folder of a repository with the first of `one_of` that it has, and `optional`."""
    from huggingface_hub import hf_hub_download

    offline = not hub_has(name)

    def fetch(file: str) -> Path | None:
        try:
            return Path(hf_hub_download(name, file, local_files_only=offline))
        except Exception:  # the caller reports what is missing
            return None

    found = next(filter(None, map(fetch, one_of)), None)
    for file in optional if found else ():
        fetch(file)
    return found.parent if found else None
