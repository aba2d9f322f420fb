"""Keeps transformers from loading more than a service needs, which is configs and tokenizers."""

import sys


def import_transformers_without_torch() -> None:
    """Where it finds torch, it imports that and its model code: three seconds for a router, and one for a worker.

    It looks only once, so a worker can import torch afterwards.
    """
    if "torch" in sys.modules or "transformers" in sys.modules:
        return
    sys.modules["torch"] = None  # type: ignore[assignment]  # the import system's mark for a module that is absent
    try:
        import transformers

        transformers.is_torch_available()
    finally:
        del sys.modules["torch"]
