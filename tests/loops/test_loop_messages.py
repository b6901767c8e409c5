"""The errors that a compiled loop raises, and the reasons that it gives when it is not compiled."""

import numpy as np
import pytest
from compare import check

import indexfuse as ix

pytestmark = pytest.mark.filterwarnings("ignore::indexfuse.NotCompiledWarning")


def copies(a, b, passes):
    for _ in range(passes):
        b[:] = a


def copies_if_positive(a, b, passes):
    for _ in range(passes):
        if a[0] > 0:
            b[1:] = a[1:]


def takes_too_many_axes(a, b, passes):
    for k in range(passes):
        if a[0] > 0:
            b[0] = a[k, 0]


@pytest.mark.parametrize("size", [9, 1000])
@pytest.mark.parametrize(
    ("function", "kind"), [(copies, ValueError), (copies_if_positive, ValueError), (takes_too_many_axes, IndexError)]
)
def test_an_error_that_shapes_cause_keeps_its_type_and_names_its_line(function, kind, size):
    error = check(function, np.ones(size), np.zeros(size + 1), 50_000).error
    assert type(error) is kind and f"in {function.__name__}\n" in str(error)
    tolerant = ix.jit(function, strict=False)
    assert type(check(tolerant, np.ones(size), np.zeros(size + 1), 50_000, effects=[]).error) is kind


def test_shapes_that_clash_on_a_path_that_is_not_taken_are_no_error():
    jitted = ix.jit(copies_if_positive)
    for size in (1000, 1100):
        assert not check(jitted, -np.ones(size), np.zeros(size + 1), 50).error
    assert jitted.cache_info().compiles == 1


def test_a_raise_whose_message_varies():
    def always(x):
        for k in range(len(x)):
            x[k] += x[k - 1]
            if k == 70:
                raise ValueError(f"pass {k}")

    def if_negative(x):
        for k in range(len(x)):
            if x[k] < 0:
                raise ValueError(f"at {k}")

    assert str(check(always, np.ones(100)).error).startswith("pass 70")
    with pytest.raises(ix.TraceError, match=r"(?s)cannot raise this line's ValueError.*raise ValueError\(f"):
        ix.jit(if_negative)(-np.ones(100))


def test_a_wide_int_is_given_as_the_reason():
    def congruential(n):
        state, out = 1, np.empty(n)
        for k in range(n):
            state = (state * 6364136223846793005 + 1) % 2**64
            out[k] = state / 2**64
        return out

    jitted = ix.jit(congruential, strict=False)
    check(jitted, 5000, effects=[])
    assert "np.uint64" in str(jitted.report()) and "contents" not in str(jitted.report())


def test_no_loop_is_blamed_for_a_long_list():
    def doubled(items):
        return np.asarray(items) * 2 + 1

    jitted = ix.jit(doubled, strict=False)
    check(jitted, list(np.arange(5000.0)), effects=[])
    assert "make it an ndarray" in str(jitted.report()) and "The loop" not in str(jitted.report())
