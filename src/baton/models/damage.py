"""What to tell a user whose model file is damaged."""

from pathlib import Path


def way_to_replace(file: Path) -> str:
    """In the hub's cache a file is a link, and a download would only link to the same damaged bytes again."""
    if file.is_symlink():
        return f"delete {file.resolve()}, which it links to, and download it again"
    return "delete it, and download it again"
