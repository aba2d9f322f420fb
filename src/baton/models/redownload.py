"""Tells a user how to replace a damaged model file."""

from pathlib import Path


def redownload_advice(file: Path) -> str:
    """In the hub's cache a file is a link, and a download would only link to the same damaged bytes again."""
    if file.is_symlink():
        return f"delete {file.resolve()}, which it links to, and download it again"
    return "delete it, and download it again"
