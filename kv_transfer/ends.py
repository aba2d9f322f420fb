"""The two ends of a transfer, as the services see them."""

from baton.kv_transfer.fetcher import Fetcher
from baton.kv_transfer.supplier import Sender, Supplier

__all__ = ["Fetcher", "Sender", "Supplier"]
