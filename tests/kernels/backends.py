"""Every back end that can run here, and short ways to call them."""

import torch

from baton.kernels import native
from baton.kernels.cpu import CpuKernels
from baton.kernels.protocol import LogitEdits, Rows, SamplingRows
from baton.kernels.reference import ReferenceKernels
from baton.kernels.shared_memory import SharedMemory, create_file

NATIVE = native.builds()
ALL = [*NATIVE, "reference"]


def backend(name, threads=2):
    return ReferenceKernels() if name == "reference" else CpuKernels(name, threads, SharedMemory(create_file()))


def integers(values):
    return torch.tensor(values, dtype=torch.int32)


def matrix(kernels, weight):
    return kernels.matrix(*weight.shape, weight.dtype, lambda: weight)


def rows_of(*sequences):
    """Each sequence is (positions, block table)."""
    positions, starts, tables = [], [], []
    for own_positions, table in sequences:
        positions += own_positions
        starts += [len(tables)] * len(own_positions)
        tables += table
    return Rows(integers(len(positions)), integers(positions), integers(starts), integers(tables))


def sample(
    kernels,
    logits,
    temperature=1.0,
    top_k=0,
    top_p=1.0,
    min_p=0.0,
    seed=0,
    top=-1,
    sampleable=None,
    target=-1,
    edits=None,
):
    """Each row is sampled at a position of its own."""
    count, vocab = logits.shape
    floats = (torch.full((count,), float(value)) for value in (temperature, top_p, min_p))
    top_ks, choices, tops, targets = (integers([value] * count) for value in (top_k, 0, top, target))
    settings = SamplingRows(*floats, top_ks, torch.full((count,), seed), choices, tops, targets)
    edits, rows = edits or LogitEdits.allocate(count, 1, vocab), rows_of((range(count), [0]))
    return kernels.sample(logits.contiguous(), sampleable or vocab, settings, edits, rows, 1 + max(top, 0))
