"""Finds out at start-up, not at the first save, that a folder cannot be written."""

from pathlib import Path
from uuid import uuid4


def make_writable(folder: Path) -> None:
    """Create a folder, and find out now whether it can be written to."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        probe = folder / f".probe.{uuid4().hex}"
        probe.touch()
        probe.unlink()
    except OSError as error:
        raise ValueError(f"Cannot write to {folder}: {error.strerror}.") from error
