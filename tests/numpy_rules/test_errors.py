"""Errors name their cause and line, and a call that raises has written nothing."""

import numpy as np
import pytest
from compare import check, seq

import indexfuse as ix

pytestmark = pytest.mark.usefixtures("device")


GOOD, BAD = np.array([0, 1]), np.array([1, 7])


def test_index_error_gives_value_axis_size_and_line():
    def lookup(x, i):
        doubled = x * 2
        return doubled[:, i]

    with pytest.raises(IndexError, match="index -9 is out of bounds for axis 1 with size 3") as raised:
        ix.jit(lookup)(seq(2, 3), np.array([0, -9, 8]))
    assert f"line {lookup.__code__.co_firstlineno + 2}, in lookup\n    return doubled[:, i]" in str(raised.value)


def test_errors_found_while_tracing_give_the_line():
    with pytest.raises(ValueError, match=r"(?s)shapes \(3,\) \(4,\).*lambda a, b: a \+ b"):
        ix.jit(lambda a, b: a + b)(seq(3), seq(4))


def test_the_first_bad_index_is_reported_for_any_thread():
    index = np.zeros(1_000_000, int)
    index[[400_001, 400_002, 900_000]] = 11, 12, 13
    with pytest.raises(IndexError, match="index 11 "):
        ix.jit(lambda x, i: x[i])(seq(5), index)


def test_the_earliest_line_is_reported():
    def two_lines(x, i, j):
        first = x[i]
        return x[j] + first

    with pytest.raises(IndexError, match=r"(?s)index 7 .*first = x\[i\]"):
        ix.jit(two_lines)(seq(3), BAD, np.array([9, 0]))
    assert isinstance(check(two_lines, seq(3), BAD, np.array([0, 0, 0])).error, IndexError)


def _unused(x, i):
    x[i]


def _sliced_away(x, i):
    return x[i][:1]


def _no_columns(x, i):
    return x[:, :0][i].sum(axis=1)


def _constant_source(x, i):
    return (x[:1] * 2)[i * 0 + i] + np.zeros(len(x), "f4")[i][:, None]


def _after_a_write(x, i):
    x[0] = 0
    x[i] += 1


def _index_from_a_write(x, i):
    x[0] = i[-1]
    return x[x[:, 0].astype(int) // 2]


@pytest.mark.parametrize(
    "function", [_unused, _sliced_away, _no_columns, _constant_source, _after_a_write, _index_from_a_write]
)
def test_every_index_is_checked_before_any_write(function):
    jitted = ix.jit(function)
    check(jitted, seq(3, 2), GOOD * 0)
    assert isinstance(check(jitted, seq(3, 2), BAD).error, IndexError)


def test_empty_axes():
    jitted = ix.jit(lambda x, i, j: x[i[:, None], j])
    for shape in [(0, 20), (3, 0), (3, 20)]:
        check(jitted, np.zeros(shape), BAD, GOOD)
        check(jitted, np.zeros(shape), BAD, GOOD[:0])


def test_errors_from_sizes_that_depend_on_contents():
    def program(x, values):
        x[0] = 9
        x[x > 2] = values
        return x[x > 50].max()

    jitted = ix.jit(program)
    for values in (seq(2), seq(3), seq(3) * 30):
        check(jitted, seq(4), values)


def test_results_too_large():
    jitted = ix.jit(lambda x, n: np.full((n, n), x[0]))
    with pytest.raises(MemoryError):
        jitted(seq(1), 2**25)
    with pytest.raises(ValueError, match="too big"):
        jitted(seq(1), 2**40)
    assert jitted(seq(1), 1).tolist() == [[1]]


@pytest.mark.parametrize(
    "function",
    [
        lambda x, n: np.concatenate([np.ones(n * max(n >> 3, 1), bool)] * 8)[-1],
        lambda x, n: np.ones((n, n)).ravel() + 1,
        lambda x, n: np.ones((n, n)).sum(),
        lambda x, n: np.nonzero(np.ones(n)[:, None] > np.zeros(n)),
        lambda x, n: np.broadcast_to(x, (n, n)).flat[5],
        lambda x, n: x[None][np.zeros((n, 1), int), np.zeros(n, int)].ravel(),
        lambda x, n: np.ones((x[0].astype(int) * n, n)).sum(),
    ],
)
def test_sizes_that_overflow_in_an_array_that_is_never_allocated(device, function):
    jitted = ix.jit(function)
    check(jitted, seq(1), 20)
    with pytest.raises((ValueError, MemoryError)) as raised:
        jitted(seq(1), 2**32)
    if device != "cpu" and raised.type is MemoryError:  # a GPU allocates before it checks a size made from data
        raised.match("an array on this GPU holds fewer")
    else:
        assert raised.type is ValueError and raised.match("too big")


def _branches(x):
    return x if x.sum() > 0 else -x


def _branches_on_a_count(x):
    return 1 if len(x[x > 0]) else 0


def _catches_everything(x):
    try:
        return np.roots(x)
    except Exception:
        return x


def _catches_index_error(x):
    try:
        return x[x.astype(int)]
    except (KeyError, IndexError):
        return x


def _endless(x):
    while True:
        x = x + 1


_FOREIGN_UFUNC = np.frompyfunc(abs, 1, 1)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (_branches, r"(?s)np\.where.*x\.sum\(\) > 0"),
        (_branches_on_a_count, "depends on array contents"),
        (_catches_everything, r"(?s)np\.roots is not supported.*np\.roots\(x\)"),
        (_catches_index_error, "Catch it around the call"),
        (_endless, "more than 20000"),
        (lambda x: x.flat[True], "must be a 1-D array"),
        (lambda x: x.tolist(), "tolist is not supported"),
        (lambda x: _FOREIGN_UFUNC(x), r"^abs \(vectorized\) is not supported"),
        (lambda x: x.astype(object), "object is not supported"),
        (lambda x: np.zeros(3, like=x), "like"),
        (lambda x: str(x), "text"),
        (lambda x: x[(None,) * 40] + 1, "more than 32 axes"),
    ],
)
def test_code_that_cannot_be_compiled(function, message):
    with pytest.raises(ix.TraceError, match=message):
        ix.jit(function)(seq(3))


def test_other_handlers_do_not_get_in_the_way():
    def program(x, i):
        try:
            with np.errstate(all="ignore"):
                return x[i] / 0
        except KeyError:
            return None

    check(program, seq(3), GOOD)


@pytest.mark.filterwarnings("ignore::PendingDeprecationWarning")
def test_arrays_with_other_rules_are_refused():
    for value in (np.ma.masked_array(seq(3)), np.matrix(seq(2, 2)), seq(3).astype(object), np.array(["a"], "T")):
        with pytest.raises(TypeError, match=r"^x "):
            ix.jit(lambda x: x[0])(value)
        with pytest.raises(TypeError, match=r"^x\[0\] "):
            ix.jit(lambda x: x[0])([value])


def test_the_users_own_errors_carry_real_values():
    def program(x):
        raise ValueError("bad", x.shape)

    with pytest.raises(ValueError) as raised:
        ix.jit(program)(seq(3))
    assert raised.value.args == ("bad", (3,))


def test_bad_options():
    for options in ({"device": "tpu"}, {"errors": "ignore"}):
        with pytest.raises(ValueError):
            ix.jit(abs, **options)
    with pytest.raises(ValueError):
        ix.set_num_threads(0)
