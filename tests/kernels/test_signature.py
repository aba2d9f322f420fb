"""A call into C++ is bound by its fields' names, and one that does not fit the kernel's struct raises."""

import ctypes.util
import dataclasses
import subprocess

import pytest
import torch

from baton.kernels import native
from baton.kernels.protocol import Attention, KvShape, LogitEdits, Norm, SamplingRows
from tests.kernels.backends import NATIVE, backend, integers, matrix, rows_of
from tests.kernels.extensions import ROOT


@pytest.fixture
def kernels():
    return backend(NATIVE[0])


@pytest.fixture
def activate():
    """Sound arguments for the activate kernel."""
    x = torch.randn(3, 8)
    return {"rows": integers(3), "x": x, "width": 8, "gelu": False, "gated": False, "out": torch.zeros(3, 8)}


def test_every_build_has_the_same_signatures():
    first, *others = (native.signatures(build) for build in NATIVE)
    assert "linear" in first and all(other == first for other in others)


@pytest.mark.parametrize("order", [list, reversed])
def test_arguments_may_come_in_any_order(activate, order):
    native.run_inline(NATIVE[0], "activate", **dict(order(activate.items())))
    torch.testing.assert_close(activate["out"], torch.nn.functional.silu(activate["x"]))


def test_sampling_does_not_depend_on_the_order_of_dataclass_fields(kernels):
    def backwards(value):
        names = [field.name for field in reversed(dataclasses.fields(value))]
        return dataclasses.make_dataclass("Backwards", names)(**vars(value))

    def full(value, dtype=torch.int32):
        return torch.full((20,), value, dtype=dtype)

    logits = torch.randn(20, 50)
    sampling = SamplingRows(
        temperatures=full(1.5, torch.float32),
        top_ps=full(0.9, torch.float32),
        min_ps=full(0.01, torch.float32),
        top_ks=full(30),
        seeds=full(7, torch.int64),
        choices=full(1),
        logprob_counts=full(0),
        targets=full(-1),
    )
    edits = LogitEdits.allocate(20, 1, 50, torch.device("cpu"))
    rows = rows_of((range(20), [0]))
    expected = kernels.sample(logits, 50, sampling, edits, rows, 1)
    found = kernels.sample(logits, 50, backwards(sampling), backwards(edits), rows, 1)
    torch.testing.assert_close(found, expected, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        ("rows", "x", "rows of the activate kernel must be .* of torch.int32, not a cpu tensor of torch.float32"),
        ("width", "out", "width of the activate kernel must be a value of type int, not a cpu tensor"),
        ("width", "gelu", "width of the activate kernel must be a value of type int, not False"),
    ],
)
def test_swapped_arguments_are_refused(activate, first, second, message):
    swapped = activate | {first: activate[second], second: activate[first]}
    with pytest.raises(TypeError, match=message):
        native.Program(NATIVE[0]).append("activate", **swapped)


@pytest.mark.parametrize(
    ("name", "value", "found"),
    [
        ("x", 0x7F00_0000_0000, "139637976727552"),
        ("x", None, "None"),
        ("x", torch.ones(3, 8, dtype=torch.float16), "a cpu tensor of torch.float16"),
        ("x", torch.ones(8, 3).T, "a non-contiguous cpu tensor of torch.float32"),
        ("x", torch.ones(3, 8, device="meta"), "a meta tensor of torch.float32"),
        ("rows", torch.tensor(3), "a cpu tensor of torch.int64"),
        ("width", 8.0, "8.0"),
        ("gated", 1, "1"),
    ],
)
def test_a_mistyped_argument_is_refused_before_anything_runs(activate, name, value, found):
    with pytest.raises(TypeError, match=f"^{name} of the activate kernel must be .*, not {found}$"):
        native.run_inline(NATIVE[0], "activate", **activate | {name: value})
    assert not activate["out"].any()


def test_missing_and_unknown_fields_are_named(activate):
    activate["columns"] = activate.pop("width")
    with pytest.raises(TypeError, match=r"width is missing, it has no field columns; .*build_ext"):
        native.Program(NATIVE[0]).append("activate", **activate)


def test_a_nested_field_is_checked_too(kernels):
    with pytest.raises(TypeError, match=r"normaliser\.bias of the norm kernel must be .*, or None, not .*float64"):
        kernels.norm(torch.ones(1, 4), Norm(torch.ones(4), 1e-5, torch.ones(4).double()), integers(1))


def test_a_cache_of_a_type_that_no_kernel_reads_is_refused(kernels):
    cache = kernels.kv_cache(KvShape(1, 1, 16, 16, torch.float16), 1)
    cache = dataclasses.replace(cache, data=cache.data.view(torch.bfloat16))
    with pytest.raises(TypeError, match=r"paged\.cache of the attend kernel must be .*, not .*bfloat16"):
        kernels.attend(torch.ones(1, 16), Attention(0, 1, None), cache, rows_of(([0], [0])))


def test_tensors_that_are_copied_into_each_other_must_have_one_type(kernels):
    cache = kernels.kv_cache(KvShape(1, 1, 16, 16, torch.float16), 1)
    with pytest.raises(TypeError, match="move_blocks kernel must have the same type"):
        kernels.write_blocks(cache, [0], slice(None), torch.zeros(cache.shape.canonical(1, slice(None))))


def test_experts_must_have_one_type(kernels):
    routes = kernels.route(torch.randn(1, 2), 1, True, integers(1))
    weights = [matrix(kernels, torch.ones(4, 4, dtype=dtype)) for dtype in (torch.float32, torch.float16)]
    with pytest.raises(TypeError, match=r"weights of the expert_linear kernel .*float32, .*float16"):
        kernels.expert_linear(torch.ones(1, 4), weights, routes)


def test_replaying_a_recording_checks_nothing_again(kernels, monkeypatch):
    x = torch.zeros(1, 4)
    replay = kernels.capture(lambda: kernels.soft_cap(x, 2, integers(1)))
    monkeypatch.delattr("baton.kernels.signature.Signature.pack")
    x.fill_(1e9)
    assert replay().tolist() == [[2] * 4]


def test_a_field_that_cpp_does_not_list_fails_to_compile():
    source = """
        #include "kernels/csrc/signature.h"
        namespace baton { struct Kernel { int64_t listed, forgotten; BATON_FIELDS(listed) }; }
    """
    command = ["c++", "-std=c++17", "-fsyntax-only", "-I.", "-xc++", "-"]
    result = subprocess.run(command, input=source, capture_output=True, text=True, cwd=ROOT)
    assert result.returncode and "must list every field" in result.stderr


def test_a_stale_library_says_to_rebuild(monkeypatch):
    monkeypatch.setattr(native, "_path", lambda _: ctypes.util.find_library("c"))  # it has none of our functions
    with pytest.raises(RuntimeError, match=r"out of date.*build_ext --inplace"):
        native.Program("stale")


def test_a_kernel_that_the_library_lacks_says_to_rebuild():
    with pytest.raises(RuntimeError, match=r"none named newer; .*build_ext --inplace"):
        native.Program(NATIVE[0]).append("newer")
