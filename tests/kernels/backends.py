"""Every back end that can run here, and short ways to call them."""

import torch

from baton.kernels import native
from baton.kernels.cpu import CpuKernels
from baton.kernels.protocol import Rows, SamplingRows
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


def sample(kernels, logits, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0, seed=0, top=-1, sampleable=None):
    """Each row is sampled at a position of its own."""
    count = len(logits)
    floats = (torch.full((count,), float(value)) for value in (temperature, top_p, min_p))
    settings = SamplingRows(
        *floats, integers([top_k] * count), torch.full((count,), seed), integers([0] * count), integers([top] * count)
    )
    return kernels.sample(
        logits.contiguous(), sampleable or logits.shape[1], settings, rows_of((range(count), [0])), 1 + max(top, 0)
    )
