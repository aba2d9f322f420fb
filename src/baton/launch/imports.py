"""Keeps transformers from loading more than a service needs, which is configs and tokenizers."""

import sys


def import_transformers_without_torch() -> None:
    """If transformers finds torch, it imports its model code too. That costs a router three seconds, and a worker one.

    It looks for torch only once, so a worker can import torch afterwards.
    """
    if "torch" in sys.modules or "transformers" in sys.modules:
        return
    sys.modules["torch"] = None  # type: ignore[assignment]  # None makes the import system report it as absent
    try:
        import transformers

        transformers.is_torch_available()
    finally:
        del sys.modules["torch"]
