"""Makes Triton's interpreter enough like a GPU for an engine to run on it."""

import functools
import threading
from typing import Any

import numpy as np
from triton.runtime import interpreter

from baton.kernels.gpu import interpreter_caches


@functools.cache
def adapt() -> None:
    _run_one_launch_at_a_time()
    _round_products_like_a_gpu()
    interpreter_caches.install()


def _run_one_launch_at_a_time() -> None:
    """The interpreter's state is global, and an engine copies blocks on another thread while a step runs."""
    run = interpreter.InterpretedFunction.run
    lock = threading.Lock()

    def run_alone(*arguments: Any, **options: Any) -> Any:
        with lock, np.errstate(all="ignore"):  # masked lanes hold anything, which numpy would warn of
            return run(*arguments, **options)

    interpreter.InterpretedFunction.run = run_alone


def _round_products_like_a_gpu() -> None:
    """In float32, BLAS rounds a row differently according to its place in the tile. A GPU's matrix units do not."""

    def dot(_builder: Any, a: Any, b: Any, total: Any, *_precision: Any) -> Any:
        product = a.data.astype(np.float64) @ b.data.astype(np.float64)
        return interpreter.TensorHandle((product + total.data).astype(total.data.dtype), total.dtype.scalar)

    interpreter.InterpreterBuilder.create_dot = dot
