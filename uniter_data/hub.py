"""Files from the Hugging Face Hub, without long waits on nodes that have no network."""

from pathlib import Path


def hub_has(name: str) -> bool:
    from huggingface_hub import get_hf_file_metadata, hf_hub_url

    try:
        get_hf_file_metadata(hf_hub_url(name, "config.json"), timeout=3)
    except Exception:  # a bad name, no network and a refusal all mean no
        return False
    return True


def model_file(name: str, file: str, is_offline: bool) -> Path | None:
    """Find `file` in a model's folder or repository, as transformers does, or return None."""
    from transformers.utils import cached_file

    try:
        return Path(cached_file(name, file, local_files_only=is_offline))
    except OSError:  # the caller reports what is missing
        return None
