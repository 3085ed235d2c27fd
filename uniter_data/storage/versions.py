"""The version stamp on everything that this package stores."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from uniter_data.errors import InputError

FORMAT_VERSION = 1


def check_format_version(description: Mapping[str, Any], source: Path) -> None:
    """Refuse a format that is newer than this release. UNITER's files have none, and pass."""
    version = description.get("format_version", FORMAT_VERSION)
    if not isinstance(version, int) or version > FORMAT_VERSION:
        raise InputError(
            f"{source} has format version {version!r}, and this release reads up to "
            f"{FORMAT_VERSION}. Upgrade uniter-pretrain."
        )
