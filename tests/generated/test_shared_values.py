"""Arrays with equal values share a node. A later write to one must not reach another."""

import linecache
import random

import numpy as np
import pytest
from compare import check

import indexfuse as ix

COPIES = [
    "{x}[:] = {y}",
    "{x}[:] = {y} * 2",
    "{x}[:] = 0",
    "{x}.fill(3)",
    "{x}[...] = np.arange(len(a))",
    "{x}[:] = {y}[::-1]",
    "{x}[:] = {x}[i]",
    "{x}[::-1] = {y}",
    "{x} *= 2",
    "np.cumsum({y}, out={x})",
    "{x}[:] = np.sort({y})",
    "{x}[:] = {y}[0]",
    "{x}[:] = {y}.sum()",
    "{new} = np.empty_like(a); {new}[:] = 1",
    "{new} = np.full(len(a), 3)",
    "{new} = np.sort({y})",
    "{new} = {y}",
    "{new} = {y}[::-1]",
    "for k in range(len(a)): {x}[k] = 0",
    "for k in range(len(a)): {x}[k] = k",
    "{new} = {y} * 2",
    "{new} = {y}.copy()",
    "{x}[:], {y}[:] = {y}.copy(), {x}.copy()",
    "for k in range(len(a)): {x}[k], {y}[k] = {z}[k], {z}[k]",
    "for k in range(len(a)): {x}[k] = {y}[k] + 1; {z}[k] = {x}[k]",
]
WRITES = [
    "{x}[3] = 7",
    "np.add.at({x}, i, 1)",
    "{x}[{y} > 9] = 0",
    "{x}.sort()",
    "{x}[1:] = {x}[:-1].copy()",
    "{x}[i[:1]] = {y}[i[:1] * 2 + 1]",
    "for k in range(i[0] % 3): {x}[k] += {x}[k + 1]",
    "for k in range(1, len(a)): {x}[k] += {x}[k - 1] % 5",
    "for k in range(len(a)): {x}[:] = {y} + 1; {y}[:] = {x}[::-1]",
    "for k in range(i[0] % 3): {x}[:] = 0; np.add.at({x}, i, {y})",
    "for k in range(i[1] % 4): {x}[:] = {y}; {z}[:] = {y}; {z}[k] += 1",
    "for k in range(len(a)):\n        {x}[:] = 1\n        for m in range(1, len(a)): {x}[i[m]] += {x}[m - 1] + {y}[k]",
    "for k in range(i[0] % 4): p, q = q + {y}, p",
    "for k in range(len(a)): {new} = {y}.copy(); {new}[k] = 0; {x} += {new} % 3",
    "for k in range(1, len(a)): {x}[i[k]] += {y}[k - 1]",
    "for k in range(len(a)): {x}[1:] = {x}[:-1] + {y}[0]",
]


def check_shared_values(seed):
    r, lines = random.Random(seed), ["def program(a, b, i):", "p, q = np.zeros_like(a), b.copy()"]
    for kind in (COPIES, r.choice([COPIES, WRITES]), r.choice([COPIES, WRITES]), WRITES):
        lines.append(r.choice(kind).format(**dict(zip("xyz", r.sample("abpq", 3), strict=True)), new=r.choice("pq")))
    source, name = (
        "\n    ".join([*lines, f"return {r.choice(['p, q', 'p', 'q.sum()', 'a, p', 'None'])}\n"]),
        f"<shared {seed}>",
    )
    linecache.cache[name] = (len(source), None, source.splitlines(True), name)
    exec(compile(source, name, "exec"), scope := {"np": np})
    rng = np.random.default_rng(seed)  # a line that doubles an index may fail
    try:
        check(ix.jit(scope["program"], strict=True), *[rng.integers(22, size=40) for _ in "abi"])
    except Exception as error:
        error.add_note(source)
        raise


@pytest.mark.slow
def test_random_copies_and_writes(exhaustive):
    for seed in range(400 if exhaustive else 30):
        check_shared_values(seed)


def test_a_loop_does_not_take_over_what_an_argument_is_to_hold():
    def program(a, i):
        out = np.zeros_like(a)
        for k in range(len(a)):
            out[k], a[k] = a[k], a[k]
        for k in range(1, len(a)):
            out[i[k]] += out[k - 1]
        return out

    check(program, np.arange(40), np.arange(40) % 7)


@pytest.mark.parametrize("start", [lambda n: 0, np.arange], ids=["constant", "positions"])
@pytest.mark.parametrize("size", [40, 40_000])
def test_an_argument_is_filled_before_a_loop_writes_it(start, size):
    def program(a, i):
        a[:] = start(len(a))
        for k in range(1, len(i)):
            a[i[k]] += a[k - 1] + 1

    assert not check(program, np.full(size, 5), np.arange(30) % 7).error
    assert check(program, np.full(size, 5), np.array([1] * 29 + [size])).error
