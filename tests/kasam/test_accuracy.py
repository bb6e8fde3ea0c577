import pytest
import torch

from kasam.accuracy import relative_error


def test_the_error_is_a_share_of_the_largest_expected_value():
    assert relative_error(torch.tensor([2.0, -4.0]), torch.tensor([1.0, -4.0])) == 0.25
    assert relative_error(torch.empty(0, 3), torch.empty(0, 3)) == 0


def test_a_result_that_only_broadcasts_is_refused():
    with pytest.raises(ValueError, match=r"expected shape \(3, 1\), got \(3,\)"):
        relative_error(torch.ones(3), torch.ones(3, 1))
