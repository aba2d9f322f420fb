"""Perplexity of quantized models, and their KL divergence from the 16-bit one: python -m tests.models.quality.

As llama.cpp's llama-perplexity does, it cuts the text into chunks of 512 tokens and scores the second half of each.
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import torch
from transformers import AutoTokenizer

from tests.checkpoints import REAL_MODEL
from tests.kernels.backends import NATIVE, backend
from tests.models.forward import Model

CHUNK = 512
SCHEMES = ["int8", "int4", "kv"]
# Python's language reference: English, of a kind that the model has seen, and on every machine.
TEXT = " ".join(" ".join(topics[name] for name in ("execmodel", "objects", "types", "specialnames")).split())


def chunks_of(model, count):
    tokens = AutoTokenizer.from_pretrained(model)(TEXT, add_special_tokens=False, verbose=False).input_ids
    return torch.tensor(tokens[: count * CHUNK]).view(count, CHUNK)


def logprobs(model, chunks, quantization="", threads=2):
    scheme = {"kv_cache_dtype": "int8"} if quantization == "kv" else {"quantization": quantization}
    served = Model(model, backend(NATIVE[0], threads), "auto", **scheme)
    return torch.cat([served.logits(chunk.tolist())[CHUNK // 2 : -1].log_softmax(1) for chunk in chunks])


def compare(own, base, chunks):
    """Perplexity, mean KL divergence, and how often the likeliest token is the same."""
    perplexity = (-own.gather(1, chunks[:, CHUNK // 2 + 1 :].reshape(-1, 1)).mean()).exp()
    divergence = (base.exp() * (base - own)).sum(1).mean()
    return float(perplexity), float(divergence), float((own.argmax(1) == base.argmax(1)).float().mean())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("others", nargs="*", default=SCHEMES, help="schemes (kv is the int8 cache), or checkpoints")
    parser.add_argument("--model", default=REAL_MODEL)
    parser.add_argument("--chunks", type=int, default=16)
    parser.add_argument("--save-text", type=Path, help="for another program to score")
    args = parser.parse_args()
    if args.save_text:
        args.save_text.write_text(TEXT)
    base = logprobs(args.model, chunks := chunks_of(args.model, args.chunks))
    print(f"16-bit: perplexity {compare(base, base, chunks)[0]:.3f}")
    for other in args.others:
        own = logprobs(args.model, chunks, other) if other in SCHEMES else logprobs(other, chunks)
        print(other + ": perplexity {:.3f}, KL {:.5f}, same top token {:.1%}".format(*compare(own, base, chunks)))
