"""Speeds up Triton's interpreter, which spends most of its time deriving the same types again for every operation.

Triton's own code still derives and checks each type the first time, and computes every number.
"""

import dataclasses
from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime import interpreter


def install() -> None:
    _skip_unread_overflow_checks()
    _patch_the_language_once()
    _cache_numpy_types()
    _cache_block_types()
    _cache_tensor_attributes()
    _cache_broadcasts()
    _cache_promotions()


def _skip_unread_overflow_checks() -> None:
    """The interpreter computes a check for each integer operation, and discards it unless it is debugging."""
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)


class _KeptPatches:
    """Stands in for the interpreter's record of its patches, so that they stay after a launch."""

    def restore(self) -> None:
        pass


def _patch_the_language_once() -> None:
    """The interpreter searches and patches all of `triton.language` for every call of every jitted function.

    A process that interprets never compiles, so the patches can stay, and once for each module is enough.
    """
    patch = interpreter._patch_lang
    patched_modules: set[str] = set()

    def patch_once(function: Any) -> _KeptPatches:
        if function.__module__ not in patched_modules:
            patched_modules.add(function.__module__)
            patch(function)
        return _KeptPatches()

    interpreter._patch_lang = patch_once


def _cache_numpy_types() -> None:
    derive = interpreter._get_np_dtype
    known: dict[str, Any] = {}  # a type's name spells out its shape and its elements' type

    def numpy_type(triton_type: Any) -> Any:
        if triton_type.name not in known:
            known[triton_type.name] = derive(triton_type)
        return known[triton_type.name]

    interpreter._get_np_dtype = numpy_type


def _cache_block_types() -> None:
    derive = tl.block_type.__init__
    known: dict[tuple[object, ...], dict[str, Any]] = {}

    def initialise(block_type: Any, element_ty: Any, shape: Any) -> None:
        key = (element_ty.name, *[getattr(size, "value", size) for size in shape])  # a size may be a constexpr
        if key not in known:
            derive(block_type, element_ty, shape)
            known[key] = vars(block_type).copy()
        block_type.__dict__ = known[key].copy()

    tl.block_type.__init__ = initialise


def _cache_tensor_attributes() -> None:
    derive = tl.tensor.__init__
    known: dict[str, dict[str, Any]] = {}

    def initialise(tensor: Any, handle: Any, type: Any) -> None:
        if type.name not in known:
            derive(tensor, None, type)
            known[type.name] = vars(tensor).copy()
        tensor.__dict__ = known[type.name].copy()
        tensor.handle = handle

    tl.tensor.__init__ = initialise


def _broadcast(tensor: Any, result_type: Any, shape: tuple[int, ...]) -> Any:
    if tensor.type.name == result_type.name:
        return tensor
    handle = tensor.handle
    data = np.empty(shape, handle.data.dtype if tensor.type.is_block() else interpreter._get_np_dtype(handle.dtype))
    data[...] = handle.data
    return tl.tensor(interpreter.TensorHandle(data, handle.dtype.scalar), result_type)


def _cache_broadcasts() -> None:
    semantic = interpreter.interpreter_semantic
    derive = semantic.broadcast_impl_value
    known: dict[tuple[str, str], tuple[Any, Any, tuple[int, ...]]] = {}  # both results' types, and their shape

    def broadcast(left: Any, right: Any) -> tuple[Any, Any]:
        key = (left.type.name, right.type.name)
        if key not in known:
            wide_left, wide_right = derive(left, right)
            known[key] = wide_left.type, wide_right.type, tuple(size.value for size in wide_left.shape)
        left_type, right_type, shape = known[key]
        return _broadcast(left, left_type, shape), _broadcast(right, right_type, shape)

    semantic.broadcast_impl_value = broadcast


def _cache_promotions() -> None:
    """Before each binary operation, Triton brings both operands to one type and one shape."""
    semantic = interpreter.interpreter_semantic
    derive = semantic.binary_op_type_checking_impl
    known: dict[tuple[object, ...], tuple[Any, Any, tuple[int, ...]]] = {}  # the first call's results, and their shape

    def key_of(operand: Any) -> str:
        return operand.type.name if isinstance(operand, tl.tensor) else repr(operand)

    def convert(operand: Any, first_result: Any, shape: tuple[int, ...]) -> Any:
        if not isinstance(operand, tl.tensor):  # a Python number, whose value is in the key
            return first_result
        if operand.dtype.name != first_result.dtype.name:
            operand = semantic.cast(operand, first_result.dtype)
        return _broadcast(operand, first_result.type, shape)

    def promote(left: Any, right: Any, *flags: bool, **named_flags: bool) -> tuple[Any, Any]:
        key = (key_of(left), key_of(right), flags, *named_flags.items())
        if key not in known:
            first_left, first_right = derive(left, right, *flags, **named_flags)
            known[key] = first_left, first_right, tuple(size.value for size in first_left.shape)
        first_left, first_right, shape = known[key]
        return convert(left, first_left, shape), convert(right, first_right, shape)

    semantic.binary_op_type_checking_impl = promote
