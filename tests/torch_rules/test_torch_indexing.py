"""PyTorch's indexing rules, on every case where they differ from NumPy's."""

import warnings

import numpy as np
import pytest
import torch
from compare import note
from compare_torch import check_torch, numbered

import indexfuse as ix

DIFFERENCES = """
    x[0,:,i]; x[0,...,i]; x[0,:,m7]; x[0,:,[0,2]]
    y[:,0,:,i]; y[:,i,:,0]; y[0,:,i,i]; x[:,0,None,i]
    x[A(0),:,i]; x[0,:,True]; x[0,:,A([0,1,2,3,4,5])]; x[:,i,...,i]
    x[A([1,0,1,0,1],'uint8')]; x[A([1,0],'uint8')]; x[np.array([1,0,1,0,1],'uint8')]; x[A(1,'uint8')]
    x[A(0,'uint8')]; x[A([0,2],'int16')]; x[A([0,2],'int8')]; x[A([0,2],'uint16')]
    x[A([0,2],'uint32')]; x[A([0,2],'uint64')]; x[np.array([0.,2.])]; x[[0.0,2.7]]
    x[::-1]; x[3:1:-1]; x[A([1]):A([3])]; x[A(1)]
    x[A(1,'int8')]; x[np.array(1)]; x[np.array(0),:,i]; x[1,2,3]
    s[()]; x[np.True_]; x[[[0,1],[2,3]]]; x[[[0,1]]]
    x[[[0,1]]*31]; x[[i,i]]; x[[A(0),A(1)]]; x[[slice(None),0]]
    x[[None,0]]; x[...,0,...]; x[...,...]; x[...,i,...]
    x[A([9]),0:0]; e[:,A([9])]; x[A([],'bool')]; x[2**63]
    x['a']; x[0] = ones(2,6,7); x[i] = ones(3,6,7); x[0,:,i] = ones(6,2)
    x[0,:,i] = ones(2,6); v[0] = ones(1); v[0] = ones(1,1); v[m] = ones(1,3)
    x[False] = ones(9,9); v[0:2] = [7,8]; v[i] = [7,8]; v[0:2] = np.array([7,8],'float32')
    v[i] = A([7,8],'float64'); v[i] = A(7,'float64'); v[i] = A([7,8]); v[0] = np.float32(7)
    n[0] = float('nan'); u[0] = 300; u[0] = -1; u[i] = -1
    v[::-1] = ones(5); v[1:] = v[:-1]; v[:-1] = v[1:]; v[2::2] = v[:-2:2]
    x[:,1:] = x[:,:-1]; v[A([4,3,2,1,0])] = v; v[A([1,2,3])] = v[:3]; n[n] = 0
    v[A([1,0,1,0,1],'uint8')] = 9
    v[A([0,9])] = 7; n + v; n / n; n * 2.5; v + A(1,'float64'); n.int() + v.half(); u + 300; n // 0; n % n
    x.index_select(0, A([-1])); torch.nn.functional.embedding(A([-1]), x[0]); x[0].index_select(0, A([[1,2]]))
    x[0].index_select(0, A(1)); x[0].gather(0, A([[1]])); v.expand(2, 5)[...] = 1; x[M]; x[m, m6]; v[i] += 1; x[:, i]"""
# Where we differ from PyTorch on purpose: what gives our result there, or the error that we raise.
OURS = {
    "x[::-1]": "x.flip(0)",
    "x[3:1:-1]": "x[2:4].flip(0)",
    "v[::-1] = ones(5)": "v[:] = ones(5)",
    **{f"{target} = {value}": f"{target} = {value}.clone()" for target, value in [
        ("v[1:]", "v[:-1]"), ("v[:-1]", "v[1:]"), ("v[2::2]", "v[:-2:2]"), ("x[:,1:]", "x[:,:-1]"),
        ("v[A([4,3,2,1,0])]", "v"), ("v[A([1,2,3])]", "v[:3]"),
    ]},
    "n[n] = 0": "n[n.clone()] = 0",
    "v[A([1,0,1,0,1],'uint8')] = 9": "v[A([1,0,1,0,1],'bool')] = 9",
    "x[A([9]),0:0]": "x[9]",
    "e[:,A([9])]": "e[:,9]",
    "x[np.array([0.,2.])]": "x[A([0],'float32')]",
    "x[np.True_]": "x[True]",
    "v[0] = np.float32(7)": "v[0] = 7",
    "v[0:2] = np.array([7,8],'float32')": "v[0:2] = A([7, 8])",
    "x[2**63]": "x[9]",
}  # fmt: skip


def A(data, dtype="int64"):  # noqa: N802
    return torch.tensor(data, dtype=getattr(torch, dtype))


def _masked(size):
    return torch.arange(size) % 2 * (torch.arange(size) < 6) + (torch.arange(size) == 0) * (size == 5) > 0


VALUES = {
    "x": numbered(5, 6, 7),
    "y": numbered(5, 6, 7, 8),
    "v": numbered(5),
    "s": numbered(),
    "e": numbered(0, 3),
    "n": torch.arange(5),
    "u": numbered(5, dtype=torch.uint8),
    "i": A([0, 2]),
    "M": numbered(5, 6) % 3 == 0,
    "m": _masked(5),
    "m6": _masked(6),
    "m7": _masked(7),
}


def _function(line):
    namespace = {"A": A, "np": np, "torch": torch, "ones": torch.ones}
    exec(f"def f({', '.join(VALUES)}):\n    {line if ' = ' in line or '+=' in line else f'return {line}'}", namespace)
    return namespace["f"]


def test_every_difference_from_numpy(device):
    for line in map(str.strip, DIFFERENCES.strip().replace("\n", ";").split(";")):
        with note(line):
            check_torch(_function(line), *VALUES.values(), reference=_function(OURS.get(line, line)))


def test_random_indices():
    rng, x = np.random.default_rng(0), numbered(4, 5, 3, 6)
    get, put = ix.jit(lambda x, key: x[key]), ix.jit(lambda x, key, value: x.__setitem__(key, value))
    makers = [
        lambda: int(rng.integers(-3, 4)),
        lambda: slice(*[rng.choice([None, int(rng.integers(low, 5))]) for low in (-5, -5, 1)]),
        lambda: slice(None),
        lambda: torch.from_numpy(rng.integers(-3, 3, [(), (2,), (3, 1), (1,)][rng.integers(4)])),
        lambda: torch.from_numpy(rng.random([(4,), (5,), (3,), (4, 5), (3, 6), ()][rng.integers(6)])) < 0.4,
        lambda: [None, ..., True, [0, 2]][rng.integers(4)],
    ]
    with warnings.catch_warnings(action="ignore"):
        for _ in range(150):
            key = tuple(makers[rng.integers(len(makers))]() for _ in range(rng.integers(1, 5)))
            with note(key):
                if not check_torch(get, x, key):
                    check_torch(put, x, key, -1 - numbered(*x[key].shape[rng.integers(3) :]))


def test_indices_may_be_of_any_library_but_data_may_not():
    x, index = numbered(4, 3), np.array([3, 0])
    check_torch(lambda x, i: x[i] * 2, x, index)
    assert type(ix.jit(lambda x, i: x[i])(x.numpy(), torch.from_numpy(index))) is np.ndarray
    with pytest.raises(TypeError, match="x is torch's on cpu and y is numpy's"):
        ix.jit(lambda x, y: x + y)(x, x.numpy().copy())
    with pytest.raises(TypeError, match="Use torch's"):
        ix.jit(lambda x: np.exp(x))(x)


def test_indices_that_do_not_fit_are_met_before_values_of_another_dtype():
    mask, values = torch.ones(5, dtype=torch.bool), torch.ones(3, dtype=torch.uint8)
    error = check_torch(lambda x, mask, values: x.__setitem__(mask, values), numbered(2, 3), mask, values)
    assert type(error) is IndexError


@pytest.mark.parametrize("count", [0, 1, 2])
def test_a_mask_takes_one_value_of_another_dtype_though_the_data_decides_how_many_there_are(count):
    def program(x, mask, values):
        x[mask] = values.masked_select(mask)

    error = check_torch(program, numbered(3), torch.arange(3) < count, torch.arange(3) + 7)
    assert bool(error) == (count != 1)


def test_a_bad_index_is_an_index_error_with_its_line():
    def program(x, i):
        x[0] = 1
        return x.gather(1, i)

    x = numbered(2, 3)
    with pytest.raises(IndexError, match=r"(?s)index 3 is out of bounds for axis 1 with size 3.*x.gather\(1, i\)"):
        ix.jit(program)(x, A([[3]]))
    assert x.equal(numbered(2, 3)) and x._version == 0
