"""Writes files/ with llama.cpp's own converter and quantizer. Tests only read the result.

    python -m tests.models.gguf.write_files LLAMA_CPP_SOURCE LLAMA_QUANTIZE

The files here are from the llama.cpp within llama-cpp-python 0.3.38.
"""

import io
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

import sentencepiece


def write_sentence_piece_model(file, text):
    """Trained as Llama 2's was, with Gemma's kinds of added pieces."""
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(text.split(". ")),
        model_writer=model,
        model_type="bpe",
        vocab_size=400,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        control_symbols=["<end_of_turn>"],
        user_defined_symbols=["<table>"],
        minloglevel=2,
    )
    file.write_bytes(model.getvalue())


def main(source, quantizer):
    sys.path[:0] = [source, f"{source}/gguf-py"]
    from conversion.base import TextModel

    from tests.checkpoints import PROSE
    from tests.models.gguf.originals import FILES, SPLIT, VARIANTS, original_of

    def convert(name, file, *flags):
        line = ["convert", original_of(name), f"--outfile={file}", f"--model-name={name}", *flags]
        # It recognises a pre-tokenizer by the ids of a sample, so it cannot know one with a new vocabulary.
        with (
            mock.patch.object(sys, "argv", line),
            mock.patch.object(TextModel, "get_vocab_base_pre", lambda *_: "gpt-2"),
        ):
            runpy.run_path(f"{source}/convert_hf_to_gguf.py", run_name="__main__")

    write_sentence_piece_model(FILES / "tokenizer.model", PROSE)
    for name, (_, kind, _) in VARIANTS.items():
        file = FILES / f"{name}-{kind}.gguf"
        if kind != "Q4_0":
            convert(name, file, f"--outtype={kind.lower()}", f"--split-max-tensors={12 if name == SPLIT else 0}")
            continue
        with tempfile.TemporaryDirectory() as folder:
            convert(name, whole := Path(folder) / "whole.gguf", "--outtype=f32")
            subprocess.run([quantizer, "--pure", whole, file, kind, "1"], check=True, capture_output=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
