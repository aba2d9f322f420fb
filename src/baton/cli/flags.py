"""The commands and their flags. Imports nothing heavy, so that --help answers at once."""

import argparse

from baton.cli import access_flags, bench_flags, link_flags, plan_flags, values
from baton.cli.flag import Command, Flag, file_flag, json_flag, number, seconds
from baton.core.placement import Split
from baton.core.request import MAX_TOP_LOGPROBS
from baton.engine.config import EngineConfig
from baton.router.config import FleetConfig
from baton.rpc.config import WorkerConfig
from baton.telemetry.config import TelemetryConfig


def _grpc_port(default: int) -> Flag:
    return number("grpc-port", "the port for gRPC; 0 picks a free one", default, 0, 65535)


def _workers(role: str, summary: str) -> Flag:
    return Flag(role, summary, [], type=values.addresses, action="extend", metavar="HOST:PORT,...")


_MODEL = Flag("model", "a Hugging Face id, a folder or a GGUF file; it needs no flag before it")
_SOURCE = [
    Flag("revision", "a branch, tag or commit of a model on Hugging Face", metavar="NAME"),
    Flag("tokenizer", "take the tokenizer and chat template from this id or folder", metavar="MODEL"),
    Flag("tokenizer-revision", "a branch, tag or commit of --tokenizer", metavar="NAME"),
    json_flag("hf-overrides", "changes to the model's config.json"),
    Flag("hf-token", "for gated models; prefer the variable HF_TOKEN, which other users cannot see", metavar="TOKEN"),
    Flag("download-dir", "where models are kept, as the variable HF_HUB_CACHE", metavar="FOLDER"),
]
_HOST = Flag("host", "the address to listen on; 0.0.0.0 is every one", "127.0.0.1")
_REST = [
    number("port", "the port for the REST API; 0 picks a free one", 8000, 0, 65535),
    Flag("disable-fastapi-docs", "serve neither /docs nor /openapi.json", False),
]
_PEERS = seconds("peer-timeout", "a worker or rank that is silent so long is given up", WorkerConfig.peer_timeout, 0.5)
_DRAIN = seconds("drain-timeout", "how long streams may go on after SIGTERM", WorkerConfig.drain_timeout)
_TOPOLOGY = [
    number("prefill-workers", "how many workers compute long prompts; with 0 the decode workers do", 1, 0, 64),
    number("decode-workers", "how many workers generate tokens", 1, 1, 64),
    number("prefill-tensor-parallel-size", "for prefill workers, in place of -tp", None, 1, 1024),
    number("prefill-pipeline-parallel-size", "for prefill workers, in place of -pp", None, 1, 1024),
    _PEERS,
    _DRAIN,
]
_ROUTING = [
    Flag(
        "split",
        "when a prefill worker computes a prompt; auto does so if enough is uncached and that is faster",
        Split.AUTO,
        type=Split,
        choices=list(Split),
    ),
    Flag("served-model-name", "the names that requests may give (default: MODEL)", [], nargs="+", metavar="NAME"),
    Flag("enable-prefix-caching", "let requests share cached blocks", True),
    Flag("chat-template", "a Jinja file, or the template itself (default: the model's)", metavar="FILE"),
    json_flag("default-chat-template-kwargs", "variables for the chat template, which a request may override"),
    Flag(
        "tool-call-parser",
        "how the model writes tool calls; auto reads it from the chat template",
        "auto",
        type=values.spelled(qwen3_xml="qwen3_coder", llama4_json="llama3_json"),
        choices=["auto", "hermes", "qwen3_coder", "llama3_json", "mistral"],
    ),
    Flag("enable-auto-tool-choice", "accepted as in vLLM; it is always on", False),
    Flag(
        "reasoning-parser",
        "whether think-tags go to `reasoning`; auto looks for them in the chat template",
        "auto",
        type=values.spelled(qwen3="think", deepseek_r1="think"),
        choices=["auto", "think", "mistral", "none"],
    ),
    Flag(
        "generation-config",
        "where sampling defaults come from: the model (auto), a folder, or nowhere (vllm)",
        "auto",
        metavar="SOURCE",
    ),
    json_flag("override-generation-config", "sampling defaults, and max_new_tokens as a limit on every answer"),
    number("seed", "fixes the series of seeds that requests without one are given", None, 0, 2**63 - 1),
    Flag(
        "max-logprobs",
        "most of the likeliest tokens that a request may ask for",
        MAX_TOP_LOGPROBS,
        type=int,
        metavar="N",
    ),
    Flag(
        "lora-modules",
        "LoRA adapters that requests may name as their model, each a folder or a Hugging Face id",
        [],
        type=values.lora_module,
        nargs="+",
        action="extend",
        metavar="NAME=PATH",
    ),
    Flag(
        "lora-folder",
        "let administrators load adapters from inside this folder, and unload any",
        type=values.path,
        metavar="FOLDER",
    ),
    seconds("failover-timeout", "how long a request waits for a decode worker to return", FleetConfig.failover_timeout),
    seconds("max-queue-time", "a request that would wait longer is refused; 0 is no limit", FleetConfig.max_queue_time),
    number("max-requests", "most requests in flight on one router", FleetConfig.max_requests, 1, 1 << 20),
]
_METRICS_PORT = number(
    "metrics-port", "also serve /metrics, /health and /live here, in plain HTTP; 0 picks a free port", None, 0, 65535
)
_RECORDS = [
    Flag("log-format", "json is an object on each line", TelemetryConfig.log_format, choices=["text", "json"]),
    Flag("otlp-traces-endpoint", "send traces to this HOST:PORT or URL; OTEL_* variables work too", metavar="URL"),
]
_REQUEST_LOG = [
    seconds("log-stats-interval", "how often a summary line is logged", TelemetryConfig.log_stats_interval, 0.1),
    Flag("disable-log-stats", "log no summary lines", False),
    Flag("enable-log-requests", "log each request, with its prompt", False),
    number("max-log-len", "most characters that are logged of a request", TelemetryConfig.max_log_len, 0, 2**31 - 1),
]
_ENGINE = [
    Flag("device", "auto is an NVIDIA GPU if there is one", "auto", choices=["auto", "cpu", "cuda"]),
    Flag(
        "max-model-len",
        "most tokens in a prompt and its answer (default: the model's, or what fits)",
        type=values.length_or_auto,
        metavar="N",
    ),
    number("max-num-seqs", "most sequences that run at once", EngineConfig.max_num_seqs, 1, 65536),
    Flag(
        "max-num-batched-tokens",
        "most tokens in a step (default: 256 on a CPU; on a GPU 2048, or 8192 for a prefill worker)",
        type=values.token_count,
        metavar="N",
    ),
    Flag(
        "kv-cache-memory-bytes",
        "the KV cache's size, such as 4G (default: on a CPU, half the free memory, shared among the workers)",
        type=values.size,
        metavar="SIZE",
    ),
    Flag(
        "dtype",
        "the weights' type; auto is 16 bits",
        "auto",
        type=values.spelled(half="float16", float="float32"),
        choices=["auto", "bfloat16", "float16", "float32"],
    ),
    Flag(
        "quantization",
        "int8 or int4 rounds the weights as they are loaded; a quantized checkpoint needs no flag",
        also="-q",
        type=values.quantization,
        metavar="SCHEME",
    ),
    Flag(
        "kv-cache-dtype",
        "int8 halves the cache and the transfers; fp8 is taken to mean it",
        "auto",
        type=values.spelled(fp8="int8", fp8_e4m3="int8", fp8_e5m2="int8"),
        choices=["auto", "int8"],
    ),
    Flag(
        "kernels",
        "auto is the fastest that runs here",
        "auto",
        choices=["auto", "avx512", "avx2", "neon", "portable", "reference", "triton"],
    ),
    number("tensor-parallel-size", "how many ranks share each layer", 1, 1, 1024, also="-tp"),
    number("pipeline-parallel-size", "how many stages the layers form", 1, 1, 1024, also="-pp"),
    number("threads", "how many compute on a CPU (default: the physical cores, divided among ranks)", None, 1, 1024),
    Flag(
        "gpu-memory-utilization",
        "the share of a GPU's memory to take (default: 0.9)",
        type=values.share,
        metavar="SHARE",
    ),
    Flag("deterministic", "on a GPU, give the same tokens whatever the batch or cache, as a CPU always does", False),
    Flag("enforce-eager", "do without CUDA graphs", False),
    Flag("torch-compile", "on a GPU, compile the dense products with their biases and residuals", False),
    Flag("enable-lora", "serve LoRA adapters beside the base model", False),
    number("max-loras", "most adapters in one batch", EngineConfig.max_loras, 1, 256),
    number("max-lora-rank", "the largest rank that an adapter may have", EngineConfig.max_lora_rank, 1, 512),
    number("max-cpu-loras", "most adapters in host memory, if above --max-loras", EngineConfig.max_cpu_loras, 0, 65536),
    json_flag(
        "speculative-config",
        """guess tokens ahead: {"method": "ngram"}, or {"model": DRAFT}; the output stays the same""",
        also="-sc",
    ),
    Flag(
        "kv-transport", "how KV blocks cross between workers; nixl falls back to grpc", "grpc", choices=["grpc", "nixl"]
    ),
    seconds("step-timeout", "a longer step fails the liveness check (default: 300; on a GPU 60)", None, 0.1),
]


def _worker(summary: str, port: int) -> Command:
    hidden = Flag("supervised", argparse.SUPPRESS)  # see supervision.py
    own = [_MODEL, _HOST, _grpc_port(port), _PEERS, _DRAIN, hidden]
    name = Flag("served-model-name", "the first labels its metrics (default: MODEL)", [], nargs="+", metavar="NAME")
    telemetry = [_METRICS_PORT, name, *_RECORDS]
    return Command(
        summary,
        {"": own, "model": _SOURCE, "engine": _ENGINE, "connections": link_flags.WORKER, "telemetry": telemetry},
    )


COMMANDS = {
    "serve": Command(
        "Run everything on this host: gateway, router and workers.",
        {
            "": [_MODEL, _HOST, *_REST, _grpc_port(50051), *_TOPOLOGY],
            "model": _SOURCE,
            "requests": _ROUTING,
            "each worker": _ENGINE,
            "access": access_flags.ROUTER,
            "connections": link_flags.SERVE,
            "telemetry": [_METRICS_PORT, *_RECORDS, *_REQUEST_LOG],
        },
    ),
    "chat": Command(
        "Talk to a running server.",
        {
            "": [
                Flag("quick", "send this one message, and exit", also="-q", metavar="MESSAGE"),
                Flag("model-name", "an adapter to talk to (default: the model itself)", also="--model", metavar="NAME"),
                Flag("system-prompt", "the conversation's first message", metavar="TEXT"),
                Flag(
                    "temperature", "0 always takes the likeliest token (default: the model's)", type=float, metavar="T"
                ),
                number("max-tokens", "most tokens in each answer", None, 1, 2**31 - 1),
                number("seed", "makes the answers repeatable", None, 0, 2**63 - 1),
                *link_flags.CLIENT,
            ]
        },
        required=(),
    ),
    "batch": Command(
        "Answer a file of requests in OpenAI's batch format. Run it again to resume.",
        {
            "": [
                file_flag("input-file", "the requests, as JSON lines", also="-i --input"),
                file_flag("output-file", "the results, in the same order", also="-o --output"),
                Flag("model", "run this model for the batch, in place of the server at --router"),
                number("concurrency", "most requests at once", 64, 1, 4096),
                *link_flags.CLIENT,
                *_RECORDS,
            ],
            "with --model": [*_TOPOLOGY, *_SOURCE, *_ROUTING, *_ENGINE],
        },
        required=("input-file", "output-file"),
    ),
    "bench": bench_flags.BENCH,
    "router": Command(
        "Serve the gRPC API in front of workers.",
        {
            "": [
                *(_MODEL, _HOST, _grpc_port(50051)),
                _workers("decode", "the decode workers; a name stands for every address that it resolves to"),
                _workers("prefill", "the prefill workers, as decode workers reach them too"),
                seconds("resolve-interval", "how often names are resolved", FleetConfig.resolve_interval, 0.1),
                *(_PEERS, _DRAIN),
            ],
            "model": _SOURCE,
            "requests": _ROUTING,
            "access": access_flags.ROUTER,
            "connections": link_flags.ROUTER,
            "telemetry": [_METRICS_PORT, *_RECORDS, *_REQUEST_LOG],
        },
        required=("model", "decode"),
    ),
    "prefill": _worker("Run a prefill worker, which computes prompts' KV blocks.", 50061),
    "decode": _worker("Run a decode worker, which generates tokens.", 50071),
    "gateway": Command(
        "Serve OpenAI's REST API in front of a router.",
        {
            "": [link_flags.ROUTER_ADDRESS, _HOST, *_REST, _DRAIN],
            "access": access_flags.GATEWAY,
            "connections": link_flags.GATEWAY,
            "telemetry": [_METRICS_PORT, *_RECORDS],
        },
        required=(),
    ),
    "status": Command(
        "Show a router's workers: their health, load and cache use.",
        {"": [Flag("json", "print JSON instead of a table", False), *link_flags.CLIENT]},
        required=(),
    ),
    "plan": plan_flags.command(_MODEL, _SOURCE, _ENGINE),
    "key": Command(
        "Make an API key, and its line for a keys file.",
        {"": [Flag("name", "what the audit log calls the key")]},
        required=(),
    ),
}
