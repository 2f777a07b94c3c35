import pytest
import torch
import torch.nn.functional as F

from paattack_plugin.execution.cpu_kernels import CpuKernels


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((2, 3, 17, 8), {}),
        ((2, 3, 17, 8), {"scale": 0.9}),
        ((2, 3, 17, 8), {"is_causal": True}),
        ((2, 3, 17, 8), {"attn_mask": torch.eye(17).double()}),
        ((2, 3, 700, 8), {}),  # in several chunks
    ],
)
def test_attention_equals_torchs(shape, options):
    inputs = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for _ in range(3)]
    with CpuKernels():
        ours = F.scaled_dot_product_attention(*inputs, **options)
    stock = F.scaled_dot_product_attention(*inputs, **options)
    torch.testing.assert_close(ours, stock)
    torch.testing.assert_close(*(torch.autograd.grad(output.sin().sum(), inputs) for output in (ours, stock)))


@pytest.mark.parametrize(
    ("stride", "padding", "size"), [((4, 2), 0, 8), ((4, 2), 0, 9), ((2, 2), 0, 8), ((4, 2), 1, 8)]
)
def test_convolution_equals_torchs(stride, padding, size):
    convolution, x = torch.nn.Conv2d(3, 5, (4, 2), stride, padding), torch.rand(2, 3, size, size)
    with CpuKernels():
        ours = convolution(x)
    torch.testing.assert_close(ours, convolution(x))


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("shape", [(512,), (0, 512), (5, 512), (2, 3, 512)])
def test_a_large_linear_layer_equals_torchs(shape, bias, monkeypatch):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX512")
    layer, x = torch.nn.Linear(512, 256, bias), torch.rand(*shape, 2)[..., 0]
    with torch.no_grad(), CpuKernels():
        ours = layer(x)
        with torch.autocast("cpu", torch.bfloat16):
            assert layer(x).dtype == torch.bfloat16
    torch.testing.assert_close(ours, layer(x))
