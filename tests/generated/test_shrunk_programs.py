"""Faults that `fuzz.py` found, each in its smallest form."""

import numpy as np
import pytest
from compare import check, seq

import indexfuse as ix

pytestmark = pytest.mark.usefixtures("device")


@pytest.mark.parametrize("size", [2, 50, 9000])
def test_a_counted_write_whose_mask_reads_the_target_elsewhere(size):
    def reversed_mask(x, values):
        x[x[::-1] > 0] = values

    def row_as_mask(x):
        x[..., x > 0] = x.reshape(len(x), -1).copy()[0]

    x = seq(size) % 3
    check(reversed_mask, x, seq(np.count_nonzero(x)))
    check(row_as_mask, seq(1, size))


def test_the_cross_product_of_a_scalar():
    assert type(check(lambda a, b: np.cross(a, b), seq(3), seq()).error) is ValueError


def test_a_flattened_slice_whose_length_only_a_proof_bounds():
    def weighted(m):
        last = m[None, -3:].astype("i4")
        return np.bincount(last.ravel(), last.ravel())

    check(weighted, seq(19) > 17)
    check(lambda x: (x[:, 1:-1] * 2).ravel().reshape(len(x), x[:, 1:-1].shape[1]) + 1, seq(5, 20))
    assert " % " not in str(ix.jit(weighted).explain(seq(19) > 17)).partition("Plan")[2]


@pytest.mark.parametrize("threshold", [0, 2, 9])
def test_putting_no_values_checks_no_index(threshold):
    def program(x, i):
        x.flat[i] = x[x > threshold]
        x.put(i, x[:0])

    for index in ([0, 3, 3], [99]):
        check(program, seq(2, 2), np.array(index))


@pytest.mark.parametrize("value", [np.ones((1, 1), "u2"), np.zeros(1), np.ones(2), [0, 0], []])
def test_one_bool_of_a_flat_iterator_takes_the_truth_of_its_value(value):
    check(lambda x: x.flat.__setitem__(1, value), seq(2, 2) > 2)


def test_scalars_have_no_matrix_product():
    for product in (lambda x: x[0] @ x[1], lambda x: 2 @ x[0], lambda x: x[0] @ x, lambda x: x @ x[0]):
        assert check(product, seq(3)).error


def test_counting_bins_that_are_proven_to_fit():
    check(lambda x: np.bincount(np.zeros_like(x).ravel(), None, 1), seq(dtype="i4"))
    check(lambda x: np.bincount(x > 2, minlength=2), seq(9))


@pytest.mark.parametrize("shape", [(0, 3), (2, 0), (2, 3)])
def test_a_matrix_is_assigned_only_through_an_empty_mask_of_another_size(shape):
    outcome = check(lambda x, mask, value: x.__setitem__(mask, value), seq(2, 3), np.ones(shape, bool), seq(1, 1))
    assert bool(outcome.error) == (shape == (2, 3))


def test_a_value_that_does_not_fit_is_met_before_a_bad_index():
    def program(x, i, y):
        x[i] = y[y > 0]

    assert type(check(program, seq(4), np.array([0, 9]), np.ones(3, "f4")).error) is ValueError
    assert type(check(program, seq(4), np.array([0, 9]), np.ones(2, "f4")).error) is IndexError
