"""Our decoder, driven by hand so that a test sees logits."""

from array import array

import torch

from baton.core.request import Request
from baton.core.step import DRAW, Step
from baton.engine.batch import Batch
from baton.kernels.protocol import KvShape
from baton.models.checkpoint import Checkpoint
from baton.models.decoder import Decoder
from baton.models.folder import open_model
from baton.models.rope import rotation_table
from baton.models.spec import read_spec
from baton.models.weights import load_weights

BLOCKS_EACH = 64


class Model:
    def __init__(self, name, kernels, dtype):
        folder = open_model(name)
        spec = read_spec(folder)
        weights = load_weights(spec, Checkpoint(folder.weight_files()), kernels, dtype, True, lambda: None)
        self._decoder = Decoder(spec, weights, rotation_table(spec.rope_frequencies, 16 * BLOCKS_EACH), kernels)
        kv_dtype = torch.float32 if dtype == torch.float32 else torch.float16
        self._cache = kernels.kv_cache(
            KvShape(spec.layers, spec.kv_heads, 16, spec.head_dim, kv_dtype), 2 * BLOCKS_EACH
        )

    def step(self, *chunks):
        """The logits of every row. A chunk is (sequence 0 or 1, tokens, first position)."""
        step = Step()
        for sequence, tokens, position in chunks:
            step.add_rows(tokens, position, array("i", range(sequence, 2 * BLOCKS_EACH, 2)))
        rows = len(step.token_ids)
        for row in range(rows):
            step.add_sample(row, Request(0, [0], 1), DRAW)
        batch = Batch(rows, rows, len(step.block_tables))
        batch.load(step, ())
        return self._decoder.forward(batch.inputs, self._cache)

    def logits(self, tokens):
        return self.step((0, tokens, 0))
