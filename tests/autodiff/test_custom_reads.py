"""Under `custom_gradient`, reading a recorded tensor's value does not make it a constant."""

import pytest

from autodiff.taped import gradient_of
from autodiff.test_custom import closure_is_refused
from runnext import custom_gradient


@pytest.mark.parametrize(
    "use",
    [
        lambda x: x.numpy(),
        lambda x: x.tolist(),
        lambda x: x.sum().numpy(),
        lambda x: float(x[0, 0]),
    ],
)
def test_reading_a_tensor_that_it_closes_over(ex, w, use):
    closure_is_refused(ex, w, use)


def test_a_second_derivative_through_a_value_that_was_read(w):
    square = custom_gradient(lambda x: (x * x, lambda upstream: upstream * 2 * x.numpy()))
    with pytest.raises(RuntimeError, match="has no gradient of the second order"):
        gradient_of(lambda x: gradient_of(square, x), w)
