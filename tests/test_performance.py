"""Each optimisation computes what the plain code does, and each test proves that the optimisation ran."""

from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from hw5lib.performance import kernels
from hw5lib.performance.fused_loss import compute_fused_loss, compute_loss_and_gradient
from hw5lib.performance.kernels import FastKernels
from hw5lib.train.loss import compute_token_loss

needs_onednn = pytest.mark.skipif(not kernels.HAS_ONEDNN, reason="oneDNN's linear kernel is used on x86 only")


@pytest.fixture(autouse=True)
def set_seed():
    torch.manual_seed(0)


@pytest.fixture
def onednn_calls(monkeypatch):
    """The input of each call to oneDNN, which then trains on any x86 processor."""
    calls, call = [], kernels._call_onednn
    monkeypatch.setattr(kernels, "TRAINS_WITH_ONEDNN", kernels.HAS_ONEDNN)
    monkeypatch.setattr(kernels, "_call_onednn", lambda x, *arguments: calls.append(x) or call(x, *arguments))
    return calls


def compute_with_gradients(function, inputs, context=nullcontext):
    with context():
        output = function()
    slope = torch.linspace(-1, 2, output.numel()).view(output.shape) if output.dim() else None
    return [output, *torch.autograd.grad(output, inputs, slope)]


def assert_close_norms(actual, expected, tolerance):
    assert max(((a - e).norm() / e.norm()).item() for a, e in zip(actual, expected, strict=True)) < tolerance


@needs_onednn
@pytest.mark.parametrize("sizes, call_count", [((128, 512, True), 3), ((512, 128, False), 3), ((8, 8, True), 0)])
def test_onednn_gives_torchs_values_and_gradients(onednn_calls, sizes, call_count):
    layer, x = nn.Linear(*sizes), torch.randn(7, 40, sizes[0]).transpose(0, 1).requires_grad_()
    expected = compute_with_gradients(lambda: layer(x).tanh(), [x, *layer.parameters()])
    assert onednn_calls == []
    actual = compute_with_gradients(lambda: layer(x).tanh(), [x, *layer.parameters()], FastKernels)
    assert_close_norms(actual, expected, 1e-5)
    assert len(onednn_calls) == call_count
    with torch.inference_mode(), FastKernels(inference=True) as mode:
        torch.testing.assert_close(layer(x).tanh(), expected[0], atol=1e-4, rtol=1e-4)
    assert len(mode.packed_weights) == len(onednn_calls) - call_count == bool(call_count)


def test_byte_dropout_is_unbiased_and_off_in_evaluation_mode():
    ones, dropout = torch.ones(1000, 1001, requires_grad=True), nn.Dropout(0.1)
    with FastKernels():
        output = dropout(ones)
        assert torch.equal(dropout.eval()(ones), ones)
    output.sum().backward()
    assert output.max() == 256 / 230 and abs(output.mean() - 1) < 0.002 and torch.equal(ones.grad, output)


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_activation_checkpointing_repeats_its_dropout(use_reentrant):
    ones = torch.ones(100, requires_grad=True)
    with FastKernels():
        output = checkpoint(nn.Dropout(0.5), ones, use_reentrant=use_reentrant)
    output.sum().backward()
    assert torch.equal(ones.grad, output) and (output == 0).any()


@pytest.mark.parametrize("mask, options, is_written_out", [
    (None, {}, True), (torch.ones(5, 5, dtype=torch.bool).tril(), {}, True),
    (torch.ones(5, 5, dtype=torch.bool).tril(-1), {}, False), (torch.linspace(0, 3, 25).view(5, 5), {}, False),
    (None, {"is_causal": True}, False), (None, {"scale": 1.0}, False),
], ids=["no mask", "mask", "a query without keys", "float mask", "is_causal", "scale"])
def test_attention_gives_torchs_values_and_gradients(mask, options, is_written_out):
    inputs = [torch.randn(2, 3, 5, 8, requires_grad=True) for _ in range(3)]

    def attend():
        return F.scaled_dot_product_attention(*inputs, mask, **options)

    actual, expected = (compute_with_gradients(attend, inputs, context) for context in (FastKernels, nullcontext))
    assert_close_norms(actual, expected, 1e-5)
    assert (type(actual[0].grad_fn) is not type(expected[0].grad_fn)) == is_written_out


def test_only_a_residual_sum_under_autocast_is_kept_in_16_bits():
    x = torch.randn(2, 3, 4)
    with FastKernels():
        assert (x + x.bfloat16()).dtype == torch.float32
        with torch.autocast("cpu", torch.bfloat16):
            assert (x + x.bfloat16()).dtype == torch.bfloat16
            assert (x + x).dtype == (x[0] + x[0].bfloat16()).dtype == (x + 1).dtype == torch.float32


@pytest.mark.parametrize("size, is_in_blocks", [(10, False), (1280, True), (6001, True)])
def test_top_k_is_torchs(size, is_in_blocks):
    scores = torch.stack([torch.randperm(size).float() for _ in range(50)] + [torch.arange(size).float()])
    with torch.profiler.profile() as profile, FastKernels(inference=True):
        actual = scores.topk(5)
    assert torch.equal(actual.values, scores.topk(5).values) and torch.equal(actual.indices, scores.topk(5).indices)
    assert any(event.name == "aten::amax" for event in profile.events()) == is_in_blocks


def compute_both_losses(features, weight, target, smoothing, rdrop, static_shapes=False, dtype=None):
    def compute_fused():
        with torch.autocast("cpu", dtype, enabled=dtype is not None):
            return compute_fused_loss(features(), weight, target, 0, smoothing, rdrop, static_shapes)

    def compute_plain():
        passes = F.linear(features(), weight).split(len(target))
        return compute_token_loss(nn.CrossEntropyLoss(label_smoothing=smoothing), passes, target, 0, rdrop)

    return compute_fused, compute_plain


@pytest.mark.parametrize("static_shapes", [False, True])
@pytest.mark.parametrize("pass_count, smoothing, rdrop", [(1, 0.0, 0.0), (1, 0.1, 0.0), (2, 0.1, 0.7), (1, 0.1, 0.7)])
def test_the_fused_loss_is_the_plain_loss(onednn_calls, pass_count, smoothing, rdrop, static_shapes):
    weight, target = nn.Linear(8, 3000).weight, torch.randint(0, 4, (40, 30))  # more than one chunk
    features = torch.randn(pass_count * 40, 30, 8, requires_grad=True)
    functions = compute_both_losses(lambda: features, weight, target, smoothing, rdrop, static_shapes)
    assert_close_norms(*(compute_with_gradients(function, [features, weight]) for function in functions), 1e-4)
    assert bool(onednn_calls) == kernels.HAS_ONEDNN
    with torch.no_grad():
        torch.testing.assert_close(functions[0](), functions[1](), atol=1e-4, rtol=0)


def test_the_fused_loss_adds_to_the_gradient_of_a_tied_embedding():
    weight, target = nn.Linear(8, 3000).weight, torch.randint(0, 4, (40, 30))
    functions = compute_both_losses(lambda: F.embedding(target.roll(1, 1), weight).tanh(), weight, target, 0.1, 0.0)
    assert_close_norms(*(compute_with_gradients(function, [weight]) for function in functions), 1e-4)


@pytest.mark.parametrize("dtype, tolerance", [(torch.bfloat16, 3e-2), (torch.float16, 5e-3)])
@pytest.mark.parametrize("pass_count", [1, 2])
def test_the_fused_loss_in_half_precision_is_near_float32(dtype, tolerance, pass_count):
    weight, target = nn.Linear(8, 3000).weight, torch.randint(0, 4, (8, 30))
    features = torch.randn(pass_count * 8, 30, 8, requires_grad=True)
    functions = compute_both_losses(lambda: features, weight, target, 0.1, 0.7, dtype=dtype)
    actual, expected = (compute_with_gradients(function, [features, weight]) for function in functions)
    assert actual[0].dtype == torch.float32 and (actual[1] - expected[1]).norm() > 1e-5 * expected[1].norm()
    assert_close_norms(actual, expected, tolerance)


@pytest.mark.parametrize("static_shapes", [False, True])
def test_a_batch_of_padding_has_no_loss_or_gradient(static_shapes):
    weight, features = nn.Linear(8, 50).weight, torch.randn(4, 3, 8, requires_grad=True)
    for function in compute_both_losses(lambda: features, weight, torch.zeros(2, 3).long(), 0.1, 0.7, static_shapes):
        assert max(x.abs().max() for x in compute_with_gradients(function, [features, weight])) < 1e-5


def test_a_probability_that_rounds_to_zero_is_a_large_loss():
    logits, target = torch.tensor([[[0.0, -5000.0, 0.0, 0.0]]]), torch.tensor([1])
    loss, gradient = compute_loss_and_gradient(logits, target, 0.1, 0.0)
    assert 1000 < loss < F.cross_entropy(logits[0], target, label_smoothing=0.1)
    torch.testing.assert_close(gradient, logits.softmax(-1) - 0.025 - 0.9 * torch.eye(4)[1])
