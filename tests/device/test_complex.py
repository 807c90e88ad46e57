"""The complex operators that are recorded on their real and imaginary parts."""

import pytest
import torch

from support.compare import check_on_device, count


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_rotary_embedding_and_its_gradient_are_one_step(dtype):
    def program(device):
        x = torch.randn(3, 2, 4, 2, dtype=dtype).to(device).requires_grad_()
        angles = torch.randn(4, 3, dtype=dtype).to(device).t()
        turn = torch.polar(torch.ones_like(angles), angles) * 0.5
        turned = torch.view_as_real(torch.view_as_complex(x) * turn[:, None])
        turned.sin().sum().backward()
        assert count("executions") == 0
        return turned, x.grad, torch.view_as_real(turn), turn.stride()

    check_on_device(program)


def test_real_operands_conjugates_and_infinities():
    def program(device):
        x = torch.tensor([[1, -2.0], [torch.inf, 0]]).to(device)
        z = torch.complex(x, x[0])
        results = z, x * z, z * 2, z.conj().clone(), z.t().clone(), z.t() * z.conj(), z[0, 0] * x
        return [(torch.view_as_real(result), result.stride()) for result in results]

    check_on_device(program, 0)
