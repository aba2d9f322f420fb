"""Checks that a command's extra is installed, so that its absence gives advice instead of an ImportError."""

import importlib.util

from baton.core.errors import StartupError

# Each extra of pyproject.toml has some of the modules that it adds to the base install.
_SERVICE = ["grpc_health", "pydantic"]
_MODULES = {
    "worker": [*_SERVICE, "transformers", "torch", "psutil", "xxhash", "llguidance", "referencing"],
    "router": [*_SERVICE, "transformers", "jinja2", "xxhash", "llguidance", "limits"],
    "gateway": [*_SERVICE, "fastapi", "uvicorn", "tqdm"],
    "bench": ["aiohttp", "jinja2", "pydantic", "tqdm"],
    "nixl": ["nixl"],
}
_MODULES["all"] = [*_MODULES["worker"], *_MODULES["router"], *_MODULES["gateway"]]  # no service needs the bench's


def check_extra(extra: str, *also: str) -> None:
    """`also` names modules of the extra that only some flags need."""
    for module in (*_MODULES[extra], *also):
        if not importlib.util.find_spec(module):
            raise StartupError(f"{module} is not installed; add Baton's [{extra}] extra: pip install '.[{extra}]'")
