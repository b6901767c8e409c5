import numpy as np
import pytest
from compare import check
from reported_cases import BIG_CASES, CASES, RAISES

import indexfuse as ix


@pytest.mark.parametrize(("name", "url", "function", "make_args"), CASES, ids=[case[0] for case in CASES])
def test_fault_reported_elsewhere(name, url, function, make_args):
    error = check(function, *make_args()).error
    assert type(error) is RAISES.get(name, type(None))


def test_offsets_above_32_bits():
    [(_, _, function, make_args)] = BIG_CASES
    np.testing.assert_array_equal(ix.jit(function)(*make_args()), function(*make_args()))


def test_more_than_two_to_the_31_elements():
    ones = np.broadcast_to(np.uint8(1), (2**31 + 5,))
    assert ix.jit(lambda x: x.sum())(ones) == 2**31 + 5
