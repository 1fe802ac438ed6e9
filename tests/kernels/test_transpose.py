import pytest
import torch

from octavo.kernels.cpu.transpose import transpose_into


@pytest.mark.parametrize("shape", [(1, 8, 8), (3, 9, 77), (2, 131, 65), (2, 64, 1100)])
def test_every_element_moves_and_nothing_beyond_is_written(shape):
    x, buffer = torch.randn(shape), torch.zeros(shape[0] + 2, shape[2], shape[1])
    assert torch.equal(transpose_into(buffer[1:-1], x), x.mT)
    assert not buffer[[0, -1]].any()
