"""Makes Triton's interpreter enough like a GPU for an engine to run on it."""

import functools
import threading
from typing import Any

import numpy as np
from triton.runtime import interpreter


@functools.cache
def adapt() -> None:
    run, lock = interpreter.InterpretedFunction.run, threading.Lock()

    def run_alone(*arguments: Any, **options: Any) -> Any:
        """Its state is global, and blocks are copied beside steps. Masked lanes hold anything, which numpy warns of."""
        with lock, np.errstate(all="ignore"):
            return run(*arguments, **options)

    def dot(_builder: Any, a: Any, b: Any, total: Any, *_precision: Any) -> Any:
        """In float32, BLAS rounds a row differently according to its place in the tile. Matrix units do not."""
        product = a.data.astype(np.float64) @ b.data.astype(np.float64)
        return interpreter.TensorHandle((product + total.data).astype(total.data.dtype), total.dtype.scalar)

    interpreter.InterpretedFunction.run = run_alone
    interpreter.InterpreterBuilder.create_dot = dot
