import pytest

from random_programs import check_program


@pytest.mark.parametrize("first", range(0, 600, 20))
def test_random_programs_agree_with_numpy(first):
    assert sum(check_program(seed) for seed in range(first, first + 20)) >= 18
