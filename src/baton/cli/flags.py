"""The commands and their flags. Imports nothing heavy, so that --help answers at once."""

import argparse
import re
from collections.abc import Callable
from dataclasses import fields
from typing import Any, NoReturn

from baton.core.placement import Split
from baton.engine.config import EngineConfig


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message} (see --help)\n")


def _whole_number(least: int, most: int = 2**31 - 1) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not (text.isdecimal() and least <= int(text) <= most):
            raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from {least} to {most}")
        return int(text)

    return parse


def _size(text: str) -> int:
    """As in vLLM, k, m and g are powers of 1000, and K, M and G powers of 1024."""
    if match := re.fullmatch(r"(\d+(?:\.\d+)?)([kmgKMG]?)", text):
        number, suffix = match.groups()
        unit = (1024 if suffix.isupper() else 1000) ** " kmg".index(suffix.lower() or " ")
        if size := int(float(number) * unit):
            return size
    raise argparse.ArgumentTypeError(f"{text!r} is not a positive size, such as 4096, 32K or 1.5G")


def _addresses(text: str) -> list[str]:
    addresses = [address.strip() for address in text.split(",")]
    if wrong := [address for address in addresses if not re.fullmatch(r"\S+:\d+", address)]:
        raise argparse.ArgumentTypeError(f"{wrong[0]!r} is not HOST:PORT")
    return addresses


def _dtype(text: str) -> str:
    return {"half": "float16", "float": "float32"}.get(text, text)


def _add_listening(parser: argparse.ArgumentParser, http: bool, grpc_port: int | None) -> None:
    add, port = parser.add_argument_group("listening").add_argument, _whole_number(0, 65535)
    add("--host", default="127.0.0.1", help="the address to listen on (default: %(default)s)")
    if http:
        add("--port", type=port, default=8000, help="for the REST API (default: %(default)s)")
    if grpc_port:
        add("--grpc-port", type=port, default=grpc_port, help="for gRPC (default: %(default)s)")


def _add_engine(parser: argparse.ArgumentParser) -> None:
    add, count = parser.add_argument_group("each worker").add_argument, _whole_number(1, 65536)
    add(
        "--max-model-len",
        type=_size,
        metavar="N",
        help="most tokens in a prompt and its answer (default: the model's, or what fits)",
    )
    add(
        "--max-num-seqs", type=count, metavar="N", help=f"most sequences at once (default: {EngineConfig.max_num_seqs})"
    )
    add(
        "--max-num-batched-tokens",
        type=count,
        metavar="N",
        help=f"most tokens in a step (default: {EngineConfig.max_num_batched_tokens})",
    )
    add(
        "--kv-cache-memory-bytes",
        type=_size,
        metavar="SIZE",
        help="such as 4G (default: half the free memory, shared among the workers)",
    )
    add(
        "--dtype",
        type=_dtype,
        choices=["auto", "bfloat16", "float16", "float32"],
        help="of the weights (default: 16 bits, as stored)",
    )
    add("--kernels", choices=["auto", "avx2", "portable", "reference"], help="(default: the fastest that runs here)")
    add("--threads", type=_whole_number(1, 1024), metavar="N", help="(default: the usable cores)")


def _add_split(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--split",
        type=Split,
        choices=list(Split),
        default=Split.AUTO,
        help="when a prefill worker computes a prompt; auto leaves short uncached remainders to decode (default: auto)",
    )


def build_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="baton", description="Serve a language model, with prefill and decode in separate services.")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str, takes_model: bool = True) -> argparse.ArgumentParser:
        subparser = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        if takes_model:
            subparser.add_argument("model", help="a Hugging Face id or a folder")
        return subparser

    serve = command("serve", "Run everything on this host: gateway, router and workers.")
    serve.add_argument(
        "--prefill-workers",
        type=_whole_number(0, 64),
        default=1,
        metavar="N",
        help="0 is colocated serving (default: 1)",
    )
    serve.add_argument("--decode-workers", type=_whole_number(1, 64), default=1, metavar="N", help="(default: 1)")
    _add_split(serve)
    _add_listening(serve, http=True, grpc_port=50051)
    _add_engine(serve)

    router = command("router", "Serve the gRPC API in front of workers.")
    for role in ("decode", "prefill"):
        router.add_argument(
            f"--{role}",
            type=_addresses,
            action="extend",
            default=[],
            required=role == "decode",
            metavar="HOST:PORT,...",
            help=f"the {role} workers" + (", as decode workers reach them too" if role == "prefill" else ""),
        )
    _add_split(router)
    _add_listening(router, http=False, grpc_port=50051)

    for role, summary, port in (
        ("prefill", "Compute prompts' KV blocks.", 50061),
        ("decode", "Generate tokens.", 50071),
    ):
        worker = command(role, summary)
        worker.add_argument("--supervised", help=argparse.SUPPRESS)  # see supervision.py
        _add_listening(worker, http=False, grpc_port=port)
        _add_engine(worker)

    gateway = command("gateway", "Serve OpenAI's REST API in front of a router.", takes_model=False)
    gateway.add_argument("--router", default="127.0.0.1:50051", metavar="HOST:PORT", help="(default: %(default)s)")
    _add_listening(gateway, http=True, grpc_port=None)
    return parser


def engine_settings(args: argparse.Namespace) -> dict[str, Any]:
    """The fields of EngineConfig that were given."""
    return {field.name: value for field in fields(EngineConfig) if (value := getattr(args, field.name)) is not None}
