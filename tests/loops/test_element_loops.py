"""Loops that run as native code."""

import math
import subprocess
import sys
import textwrap
import types

import numpy as np
import pytest
from compare import check, seq
from loop_cases import CASES, RAISES
from loops import LOOPS
from random_loop_programs import check_loop_program

import indexfuse as ix

pytestmark = pytest.mark.filterwarnings("ignore::indexfuse.NotCompiledWarning")
ROUNDED = {"segment_softmax": 8, "forward_substitute": 1 << 16, "conjugate_gradient": 1 << 16}  # ULPs; they have sums


@pytest.mark.parametrize("name", LOOPS)
def test_programs_written_for_numba(name):
    function, make = LOOPS[name]
    jitted = ix.jit(function)
    for size in (2000, 2600):
        check(jitted, *make(np.random.default_rng(size), size), ulps=ROUNDED.get(name, 0), effects=[])
    assert jitted.cache_info().compiles <= 2


@pytest.mark.parametrize(("name", "url", "function", "make"), CASES, ids=[case[0] for case in CASES])
def test_faults_reported_elsewhere(name, url, function, make):
    jitted = ix.jit(function, strict=False)
    assert type(check(jitted, *make(), effects=[]).error) is RAISES.get(name, type(None))
    check(jitted, *lengthened(make()), effects=[])


def lengthened(args):
    """With thousands of rows. An array that is passed twice still is."""
    longer = {id(a): np.resize(a, (len(a) * 700, *a.shape[1:])) for a in args if isinstance(a, np.ndarray)}
    return [longer.get(id(arg), arg) for arg in args]


@pytest.mark.parametrize("first", range(0, 40, 10))
def test_random_programs(first, exhaustive):
    seeds = [seed + 40 * turn for seed in range(first, first + 10) for turn in range(20 if exhaustive else 1)]
    assert sum(map(check_loop_program, seeds)) >= len(seeds) * 0.4


def overruns(out, x, limit):
    for k in range(len(out)):
        out[k] = x[k] + 1
        if out[k] > limit:
            raise OverflowError("too {large}")


@pytest.mark.parametrize("strict", [False, True])
def test_a_loop_that_raises_has_written_nothing(strict):
    jitted = ix.jit(overruns, strict=strict)
    assert "index 400 is out of bounds" in str(check(jitted, np.zeros(500), seq(400), 1000).error)
    assert str(check(jitted, np.zeros(500), seq(500), 100).error) == "too {large}"
    check(jitted, np.zeros(300), seq(500), 1000)
    assert jitted.cache_info().compiles == 1


def first_above(x, limit):
    for position, value in enumerate(x):
        if value > limit:
            return position
    return None


@pytest.mark.parametrize("strict", [False, True])
def test_ways_out_with_different_types(strict):
    jitted = ix.jit(first_above, strict=strict)
    for size, limit in [(100, 7), (90, 500), (80, 3), (0, 3), (70, 500)]:
        check(jitted, seq(size), limit)
    assert jitted.report().whole


def test_a_python_int_never_wraps():
    def code_of(digits):
        code = 1
        for digit in digits:
            code = code * 10 + int(digit)
        return code

    jitted = ix.jit(code_of, strict=False)
    for size in (5, 17, 18, 19, 40, 6):
        check(jitted, np.arange(size) % 10)


def test_a_loop_that_changes_a_python_object_stays_in_python():
    def counted(x):
        seen = {"positive": 0}
        for value in x:
            if value > 0:
                seen["positive"] += 1
        return seen

    jitted = ix.jit(counted, strict=False)
    check(jitted, seq(100) - 30, effects=[])
    assert "changes a list, a dict or an object" in " ".join(str(jitted.report()).replace(" > ", " ").split())


def listed(x, ending):
    places, values = [], []
    for place, value in enumerate(x):
        if value > 50 and len(places) < 20:
            places.append(place)
            values.append(value * 2)
    return ending(places, values)


@pytest.mark.parametrize(
    ("ending", "is_whole"),
    [
        (lambda places, values: (np.array(places), np.asarray(values), len(places)), True),
        (lambda places, values: (places, values), True),
        (lambda places, values: np.sum(values) if places else np.array(places, float), True),
        (lambda places, values: (places[:2], sorted(values), np.array(places, "i1")), False),
        (lambda places, values: np.array((places, places)).T, False),
        (lambda places, values: np.int64(2) * places, False),
    ],
)
def test_a_list_that_is_appended_to(ending, is_whole):
    jitted = ix.jit(listed, strict=False)
    for size in (100, 60, 40, 100):
        check(jitted, seq(size), ending, effects=[])
    assert jitted.report().whole == is_whole


def test_a_list_with_another_name_or_too_many_items():
    def aliased(x):
        found = []
        same = found
        for value in x:
            found.append(value)
        return same

    def endless(x):
        found = []
        while len(found) < x[0]:
            found.append(1.5)
        return np.array(found)

    check(ix.jit(aliased, strict=False), seq(50), effects=[])
    check(ix.jit(endless, strict=False), np.array([70_000]), effects=[])


def test_complex_numbers():
    def f(x):
        z, out = 0j, np.zeros((len(x), 2))
        for k in range(len(x)):
            z = (z**2).conjugate() * complex(0.25, x[k]) - (1 + 0.5j) * -z + complex(x[k], k % 2) * 0.125j
            if abs(z) > 2:
                z = 0.5j
            out[k] = z.real, z.imag
        return out

    check(ix.jit(f, strict=True), np.linspace(-1, 1, 200))


def test_functions_of_math():
    def f(x):
        out = np.zeros_like(x)
        for k in range(len(x)):
            out[k] = math.log(x[k]) + math.exp(math.sin(x[k]) ** 2) + math.atan2(k, x[k])
        return out

    jitted = ix.jit(f, strict=False)
    check(jitted, seq(50, dtype="f8"), ulps=8)
    assert jitted.report().whole
    assert isinstance(check(jitted, seq(50, dtype="f8") - 9).error, ValueError)


def independent(x, out):
    for k in range(len(x)):
        out[k] = x[k - 1] * 2 if x[k] % 3 else x[x[k]]


def shifted(x, out):
    for k in range(1, len(x)):
        out[k] = out[k - 1] + x[k]


def from_the_end(x, out):
    for k in range(len(x) + 1):
        out[k - 1] = k


def summed(x, out):
    total = 0
    for k in range(len(x)):
        total += k
        out[k] = total


@pytest.mark.parametrize(
    ("function", "note"),
    [
        (independent, "Threads share the loop"),
        (shifted, "may write an element that another uses"),
        (from_the_end, "may write an element that another uses"),
        (summed, "needs total from the one before"),
    ],
)
def test_threads_share_only_independent_passes(function, note):
    jitted, x, before = ix.jit(function, strict=True), np.arange(60_000), ix.get_num_threads()
    ix.set_num_threads(5)
    try:
        check(jitted, x, np.zeros_like(x))
        x[[20_001, 50_001]] = 300_000, 600_000
        assert "600000" not in str(check(jitted, x, np.zeros_like(x)).error)  # the first failure is the one raised
    finally:
        ix.set_num_threads(before)
    assert note in str(jitted.report())


@pytest.mark.parametrize("size", [2, 2000])
def test_ctrl_c_stops_a_loop_that_never_ends(tmp_path, size):
    (script := tmp_path / "endless.py").write_text(
        textwrap.dedent(f"""
            import signal, threading, numpy as np, indexfuse as ix

            @ix.jit(strict=True)
            def spin(x):
                while x[0] > 0:
                    x[1:] += 1

            spin(np.zeros({size}))
            signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job starts without it
            threading.Timer(0.2, signal.raise_signal, [signal.SIGINT]).start()
            spin(np.ones({size}))
        """)
    )
    errors = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=60).stderr
    assert "spin(np.ones(" in errors and "KeyboardInterrupt" in errors


def counts_in_a_default(x):
    def tick(calls=[]):  # noqa: B006
        calls.append(1)
        return len(calls)

    for k in range(len(x)):
        x[k] = tick()


def counts_on_a_class(x):
    class Counter:
        calls = 0

    for k in range(len(x)):
        Counter.calls += 1
        x[k] = Counter.calls


def fails_where_it_never_goes(x):
    best = None
    for k in range(len(x)):
        if x[k] < 0:
            _, x[k] = best
        if x[k] < -1:
            raise SystemExit("never")
        x[k] += 1


def exits_where_it_never_goes(x):
    if x.min() < 0:
        x = x * 2
        x = x + 1
        if x.max() > 0:
            x = x[1:]
        raise SystemExit("never")
    return x * 2 + 1


def leaves_from_an_else(x):
    total = 0
    for k in range(len(x)):
        for other in x[:k]:
            if other > 30:
                break
        else:
            if k % 2:
                continue
            if x[k] > 20:
                return total
        total += 1
    return None


def centres_each_corner(x):
    table, out = x[:, None] * x, np.zeros(len(x))
    for k in range(1, len(x)):
        corner = table[:k, :k]
        out[k] = (corner - corner.max(0)).min()
    return out


@pytest.mark.parametrize(
    "function",
    [counts_in_a_default, counts_on_a_class, leaves_from_an_else, fails_where_it_never_goes, exits_where_it_never_goes],
)
def test_loops_that_could_mislead_a_trace(function):
    check(ix.jit(function, strict=False), seq(50), effects=[])


def test_a_sum_is_not_worked_out_again_for_each_element():
    jitted = ix.jit(centres_each_corner)
    check(jitted, seq(50))
    assert "runs its kernels in order" in str(jitted.report())


def test_a_gradient_inside_a_short_loop():
    slope = ix.grad(lambda w: (w * w).sum())

    def descend(w):
        for _ in range(40):
            w -= 0.125 * slope(w)

    check(ix.jit(descend, strict=True), seq(3))


def test_a_short_loop_over_large_ints_is_unrolled():
    def f(x):
        factorial, out = 1, np.zeros(len(x))
        for k in range(len(x)):
            factorial *= k + 1
            out[k] = x[k] * (factorial % 1001)
        return out

    check(ix.jit(f, strict=True), seq(40))


def test_an_array_that_is_used_twice_at_each_of_many_steps():
    def f(x):
        passes = 0
        while x[0] < 9:
            y = x + 1
            for _ in "abcdefghijklmnopqrstuvwxyz":
                y = y * 0.5 + y * 0.5
            x[:], passes = y, passes + 1
        return passes

    check(f, seq(5), effects=[])


def keeps_the_first_row(x):
    first, out = None, np.empty_like(x)
    for k in range(len(x)):
        if first is None:
            first = x[k]
        out[k] = x[k] - first
    return out


def writes_through_an_earlier_view(x):
    view = None
    for i in range(len(x)):
        if view is not None:
            view[0] = -1
        for j in range(len(x) - i):
            if view is None:
                view = x[i + j]


def slices_before_a_step(x):
    for row in range(len(x)):
        k, part = 0, x[row, :1]
        while k < row % 3:
            part = x[row, k : k + 2]
            k += 1
        part[:] = -1


def finds_a_row(x):
    best, previous = x[0], x[0]
    for row in x:
        if (row - previous).max() > 0 and row[0] % 7 == 0:
            best = row
        previous = row
    return best


def keeps_a_list(x):
    a, b, first = x[0, 0], x[0, 1], None
    for _ in range(len(x)):
        first = first or [a, b]
        a, b = b, a + 1
    return first[0]


@pytest.mark.parametrize(
    "function", [keeps_the_first_row, writes_through_an_earlier_view, slices_before_a_step, finds_a_row, keeps_a_list]
)
@pytest.mark.parametrize("columns", [3, 600])
def test_a_value_that_outlives_its_pass(function, columns):
    jitted = ix.jit(function, strict=False)
    check(jitted, seq(90, columns)[:50], effects=[])
    assert jitted.report().whole or function is keeps_a_list


def test_a_list_of_several_types_of_int():
    def f(x):
        found = []
        for k in range(len(x)):
            if x[k] > 0:
                found.append(x[k] if x[k] < 60 else k)
        return np.array(found)

    jitted = ix.jit(f)
    for x in (seq(70), seq(50), -seq(50), seq(50) + 70):
        check(jitted, x.astype("i2"))


def test_a_recursion_on_contents_is_given_up_early():
    def halves(x, low, high):
        for k in range(low, high):
            x[k] += 1
        if x[low] < 5:
            halves(x, low, high - 1)

    jitted = ix.jit(halves, strict=False)
    check(jitted, np.zeros(100), 0, 100, effects=[])
    assert jitted.cache_info().compiles <= 3


@pytest.mark.parametrize("function", [independent, shifted])
def test_no_passes_at_all_compile_nothing(function):
    jitted = ix.jit(function)
    for size in (100, 0, 1, 50):
        check(jitted, np.arange(size), np.zeros(size, int))
    assert jitted.cache_info().compiles == 1


def _hash_of(x):
    total = 0
    for k in range(len(x)):
        total = total * 31 + int(x[k])
    return total


def test_a_long_loop_whose_int_outgrows_a_word_is_not_unrolled_to_the_end():
    """That would take time that grows with the square of the passes, only to overflow again."""
    x = np.arange(1000)
    with pytest.raises(ix.TraceError, match="too large"):
        ix.jit(_hash_of, strict=True)(x)
    tolerant = ix.jit(_hash_of, strict=False)
    assert tolerant(x) == _hash_of(x) and "Others compiled whole" not in str(tolerant.report())
    assert tolerant(x * 0) == 0 and "Others compiled whole" in str(tolerant.report())


@pytest.mark.parametrize("is_masked", [False, True])
def test_a_scatter_of_rows_inside_a_loop(is_masked):
    def program(out, rows, i):
        for _ in range(i[0]):
            out[:] = 0
            np.add.at(out, *((i[i > 2], rows[i > 2]) if is_masked else (i, rows)))

    check(program, np.ones((20, 20)), np.arange(400.0).reshape(20, 20), np.arange(20) % 7 + 2)


def test_a_pass_scatters_any_number_of_elements_into_a_small_array_of_its_own():
    def program(x, i):
        total = np.zeros(10)
        for k in range(i[0]):
            own = np.zeros(10)
            np.add.at(own, i, x[k])
            total += own + np.histogram(x)[0]
        return total

    check(program, np.arange(100.0), np.arange(30) % 7 + 2)


class _NumbasRange:
    def __new__(cls, *args):
        return range(*args)


_NumbasRange.__module__, _NumbasRange.__name__ = "numba.misc.special", "prange"


@pytest.mark.parametrize("prange", [_NumbasRange, range])
def test_prange_is_a_range(prange):
    numba = types.ModuleType("numba")
    numba.prange = prange

    def triangle_sums(a):
        out = np.zeros(len(a))
        for row in prange(len(a)):
            for column in reversed(numba.prange(1, row)):
                out[row] += a[row, column]
        return out

    jitted = ix.jit(triangle_sums)
    for size in (40, 50, 60):
        check(jitted, seq(size, size))
    assert jitted.cache_info().compiles == 1


def test_another_function_that_is_called_prange_keeps_its_meaning():
    def prange(n):
        return range(0, n, 2)

    def clears(x):
        for k in prange(len(x)):
            x[k] = 0

    assert not check(clears, np.ones(100)).error
