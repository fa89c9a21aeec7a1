"""The Triton kernel, without a GPU: run by Triton's interpreter, and compiled for an H100."""

import importlib

import numpy as np
import pytest
import torch

from chiscope.capture.reduction import Scores, reduce_segments

triton = pytest.importorskip("triton")


def load_kernel(monkeypatch, interpreted):
    monkeypatch.setenv("TRITON_INTERPRET", str(int(interpreted)))
    return importlib.reload(importlib.import_module("chiscope.capture.kernel"))


@pytest.fixture(autouse=True)
def compiled_again_afterwards():
    yield
    with pytest.MonkeyPatch.context() as patch:
        load_kernel(patch, interpreted=False)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
@pytest.mark.parametrize("latents", [7, 1024, 2100])
def test_equals_a_loop_over_tokens(monkeypatch, dtype, latents):
    torch.manual_seed(0)
    bounds = np.array([0, 1, 20, 23, 61], np.int32)
    product = (4 * torch.randn(61, latents)).round().to(dtype)  # whole numbers, so peaks tie
    scores = Scores(product, torch.full((61,), 0.25), torch.randn(latents), torch.rand(latents))
    floor = torch.rand(61)
    floor[[5, 20, 21, 22]] = torch.inf

    total, peak, position = np.zeros((3, 4, latents))
    for segment in range(4):
        for offset, token in enumerate(range(bounds[segment], bounds[segment + 1])):
            value = product[token].float() * 0.25 + scores.bias
            value = (value * (value > scores.threshold) * (value >= floor[token])).numpy()
            total[segment] += value
            position[segment][value > peak[segment]] = offset
            peak[segment] = np.maximum(peak[segment], value)

    kernel = load_kernel(monkeypatch, interpreted=True)
    for reduced in (
        kernel.reduce_with_triton(scores, floor, torch.tensor(bounds)),
        reduce_segments(scores, floor, bounds),
    ):
        for ours, expected in zip(reduced, (total, peak, position), strict=True):
            np.testing.assert_allclose(ours, expected, rtol=1e-5)


def test_compiles_for_hopper_with_wide_loads(monkeypatch, tmp_path):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    kernel = load_kernel(monkeypatch, interpreted=False)
    types = ["*fp16", *["*fp32"] * 4, "*i32", "*fp32", "*fp32", "*i16", "i32", "constexpr"]
    aligned = {(index,): [["tt.divisibility", 16]] for index in range(10)}
    signature = dict(zip(kernel.reduce_tile.arg_names, types, strict=True))
    source = triton.compiler.ASTSource(
        kernel.reduce_tile, signature, {"tile": kernel.TILE}, aligned
    )
    compiled = triton.compile(source, target=triton.backends.compiler.GPUTarget("cuda", 90, 32))
    assert "ld.global.v4.b32" in compiled.asm["ptx"]
    assert "atom." not in compiled.asm["ptx"]
