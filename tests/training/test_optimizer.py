import pytest
import torch

from condgen.training.muon import _ITERATIONS, orthogonalize


@pytest.mark.parametrize("shape", [(16, 16), (16, 64), (64, 16)])
def test_orthogonalizing_applies_the_polynomials_to_the_singular_values(shape):
    x = torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    left, values, right = torch.linalg.svd(x / x.norm(), full_matrices=False)
    for a, b, c in _ITERATIONS:
        values = a * values + b * values**3 + c * values**5
    torch.testing.assert_close(orthogonalize(x), left * values @ right)
    assert 0.1 < values.min() < values.max() < 2
