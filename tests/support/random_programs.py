"""Seeded random programs with views, writes and masks, compared with NumPy at several sizes through one cache."""

import random
import re
import warnings

import numpy as np
from compare import INEXACT, LAYOUTS, assert_identical, check, clone, division_ulps, laid_out, run

import indexfuse as ix

PAD_MODES = ["constant", "constant", "edge", "wrap", "reflect", "symmetric"]
MAX_ELEMENTS = 2_000_000


def _spread(value, target, key):
    if isinstance(target, np.ndarray) and not target.flags.writeable:
        raise ValueError("NumPy's ufunc.at forgets to refuse a read-only array")
    return np.broadcast_to(value, target[key].shape).copy() if isinstance(target, np.ndarray) else value


# Where NumPy leaves a result open, the reference is given what we define: operands are copied first, in C order,
# and the values of `ufunc.at` are broadcast.
REFERENCE = {
    "first": lambda value: value.copy() if isinstance(value, np.ndarray) else value,
    "spread": _spread,
    "wrap": lambda value: "wrap" if value.size else "clip",  # NumPy wraps around an empty axis for ever
}


def subject_source(source):
    source = re.sub(r"\bwrap\(\w+\)", "'wrap'", source)
    source = re.sub(r"\bfirst\((\w+)\)", r"\1", source)
    return re.sub(r"\bspread\(([\w.()]+), .*\)\)(?=;|$)", r"\1)", source, flags=re.M)


class Program:
    """Grows a line at a time. Each line is tried on an example, and most lines that fail are dropped."""

    DATA_DTYPES = ("f4", "f4", "f4", "f8", "f2", "i8", "i4", "i2", "u1", "i1", "u4", "u8", "?")
    INDEX_DTYPES = ("i8", "i8", "i4", "i2", "i1", "u1", "u2", "u4", "u8")
    LAYOUTS = LAYOUTS
    STEPS = ("", "", "", "2", "-1", "-2", "3", "k")
    ERRORS = (IndexError, ValueError, TypeError, OverflowError)

    def __init__(self, seed, device=None):
        # Later lines would turn a last digit into any difference at all, so none may depend on inexact division.
        self._may_divide = not division_ulps(device)
        self.random = r = random.Random(seed)
        self.parameters = {}
        for k in range(r.randint(1, 3)):
            self.parameters[f"x{k}"] = (
                "data",
                r.choice(self.DATA_DTYPES),
                self._dims(r.choice([0, 1, 1, 2, 2, 2, 3, 3])),
            )
        for k in range(r.randint(1, 2)):
            self.parameters[f"i{k}"] = ("index", r.choice(self.INDEX_DTYPES), self._dims(r.choice([0, 1, 1, 1, 1, 2])))
        self.parameters["m"] = ("data", "?", self.parameters["x0"][2][: r.randint(1, 3)])
        self.parameters["k"] = ("number", "int", "")
        self.parameters["s"] = ("number", "float", "")
        self.layouts = {name: r.choice(self.LAYOUTS) if r.random() < 0.25 else "c" for name in self.parameters}
        self.sizes = {dim: r.choice([2, 3, 3, 4, 5, 8, 17, 19, 33]) for dim in "abc"}
        self.example = self.arguments(self.sizes, seed)
        self.lines = []
        self.values = self._run(self.lines)
        wanted = r.randint(1, 7)
        for _ in range(60):
            if len(self.lines) < wanted:
                self._try_line()
        made = [name for name in self.values if name.startswith("v")]
        returned = made[-1:] + r.sample(list(self.values), r.randint(0, 2))
        self.source = self._source([*self.lines, f"return [{', '.join(returned)}]"])

    def leave_out(self, numbers):
        self.source = "".join(line for k, line in enumerate(self.source.splitlines(True)) if k not in numbers)

    def _dims(self, rank):
        return "".join(self.random.choice("aabbc1") for _ in range(rank))

    def arguments(self, sizes, seed, bad_indices=False):
        rng, args = np.random.default_rng(seed), []
        for name, (role, dtype, dims) in self.parameters.items():
            shape = [sizes.get(dim, 1) for dim in dims]
            if role == "number":
                args.append(int(rng.integers(-2, 4)) if dtype == "int" else float(rng.integers(-8, 9)) / 4)
                continue
            limit = min(max(min(sizes.values()), 1), 100) + 2 * bad_indices if role == "index" else 6
            values = rng.integers(0 if dtype[0] == "u" else -limit, limit, shape)
            args.append(laid_out(np.asarray(values > 0 if dtype == "?" else values).astype(dtype), self.layouts[name]))
        return args

    def _source(self, lines):
        return f"def program({', '.join(self.parameters)}):\n" + "".join(f"    {line}\n" for line in lines)

    def _run(self, lines):
        with warnings.catch_warnings(action="ignore"):
            return define(self._source([*lines, "return locals()"]), REFERENCE)(*clone(self.example)[0])

    def _try_line(self):
        r = self.random
        name = f"v{len(self.lines)}"
        line = self._write() if r.random() < 0.35 else f"{name} = {self._expression()}"
        if not self._may_divide and re.search(r" / |sqrt|mean|average|norm|linspace", line):
            return
        try:
            values = self._run([*self.lines, line])
        except self.ERRORS:
            if r.random() < 0.01:
                self.lines.append(line.replace(f"{name} = ", ""))
            return
        if np.size(values.get(name)) <= 50_000 and np.ndim(values.get(name)) <= 4:
            self.lines.append(line)
            self.values = values

    def _array(self, kinds="biuf"):
        names = [n for n, v in self.values.items() if isinstance(v, np.ndarray | np.generic) and v.dtype.kind in kinds]
        return self.random.choice(names + names[-2:] * 2 + [n for n in names if n[0] == "x"] * 2) if names else "x0"

    def _operand(self):
        return self.random.choice([self._array()] * 8 + ["k", "s", "2", "-1", "0.5", "True"])

    def _axis(self, array):
        rank = max(np.ndim(self.values[array]), 1)
        return self.random.randrange(-rank, rank)

    def _item(self, array):
        r = self.random

        def bound():
            return r.choice(["", "", "", "1", "-1", "2", "-3", "0", "k", "40", f"len({array}) // 2"])

        choices = [
            *[":"] * 4,
            *[f"{bound()}:{bound()}:{r.choice(self.STEPS)}"] * 4,
            *[f"first({self._array('iu') if r.random() < 0.3 else 'i0'})"] * 5,
            *[f"first({self._array('b')})"] * 3,
            *[f"{array} > {r.choice(['0', 's'])}", f"np.arange(len({array}))", "i0.reshape(-1)[0]"],
            *["0", "-1", "1", "k", "None", "...", "...", "[1, 0, 1]", "[[0], [k]]", r.choice(["True", "False", "[]"])],
        ]
        return r.choice(choices)

    def _key(self, array):
        return ", ".join(self._item(array) for _ in range(self.random.choice([1, 1, 1, 2, 2, 3])))

    def _expression(self):
        r, a, b = self.random, self._array(), self._operand()
        axis = self._axis(a)
        axes = r.choice(["None", axis, axis, axis, (axis, self._axis(a))])
        whole = f"np.where({a} == {a}, {a}, 0).clip(0, 9).astype('i4')"  # sums of these are exact in any order
        operator = r.choice(["+", "-", "*", "/", "//", "%", "<", ">=", "==", "!=", "&", "|", "^", "+", "*", ">>"])
        indexing = [f"{a}[{self._key(a)}]"] * 6
        arithmetic = [
            *[f"{a} {operator} {b}", f"{b} {operator} {a}"] * 2,
            f"np.where({self._array()} > 0, {a}, {b})",
            r.choice([f"abs({a})", f"-{a}", f"~{a}", f"np.sqrt({a})", f"np.logical_and({a}, {b})"]),
            f"np.{r.choice(['minimum', 'maximum'])}({a} + 0, {b}) + 0",
            f"{whole}.astype('{r.choice(self.DATA_DTYPES)}')",
        ]
        reductions = [
            f"{whole}.astype('{r.choice(['f4', 'f8', 'u1'])}').{r.choice(['sum', 'mean'])}({axes})",
            f"({a} + 0).{r.choice(['max', 'min', 'any', 'all'])}({axes}, keepdims={r.random() < 0.4}) + 0",
            f"{self._array('biu')}.sum({axes}, keepdims={r.random() < 0.4})",
        ]
        others = [
            f"{a}.T",
            f"np.swapaxes({a}, 0, {axis})",
            f"{a}.copy()",
            r.choice([f"{a}.reshape(-1)", f"{a}.ravel()", f"{a}.reshape(len({a}), -1)", f"{a}.reshape(-1, 2)"]),
            f"np.broadcast_to({a}, (2, *{a}.shape))",
            f"np.take({a}, {self._array('iu')}, axis={axis})",
            f"np.take_along_axis({a}, {self._array('iu')}, axis={axis})",
            f"np.nonzero({a})[{axis}] + 0",
            r.choice([f"np.zeros_like({a})", f"np.full({a}.shape, s)", f"np.arange({a}.size)"]),
        ]
        kinds = [indexing, indexing, arithmetic, arithmetic, reductions, others]
        return r.choice(r.choice(kinds + self._library_functions(a, b, axis, axes, whole)))

    def _library_functions(self, a, b, axis, axes, whole):
        """Only uses whose result is exact, or is made so by rounding."""
        r, other, index, mask = self.random, self._array(), self._array("iu"), self._array("b")
        small = f"np.where({other} == {other}, {other}, 0).clip(0, 3).astype('i2')"
        smooth = f"np.{r.choice(INEXACT).__name__}"
        operands = ", ".join([f"{whole}.astype('f4') + 0.31"] * eval(smooth).nin)
        joining = [
            f"np.{r.choice(['stack', 'concatenate'])}([{a}, {r.choice([a + ' * 2', other])}], {axis})",
            f"np.concatenate([{a}] * 5, {r.choice([axis, None])})",
            f"np.{r.choice(['split', 'array_split'])}({a}, {r.choice(['2', '[1, k]'])}, {axis})[1]",
            f"np.repeat({a}, {r.choice(['2', 'k', f'abs({index}) % 3'])}, {r.choice([axis, None])})",
            f"np.tile({a}, {r.choice(['2', '(2, 1)', 'abs(k)'])})",
            f"np.roll({a}, {r.choice(['1', 'k', '-7'])}, {r.choice([axis, None])})",
            f"np.flip({a}, {axes})",
            f"np.pad({a}, {r.choice(['1', '(0, 2)', 'abs(k)'])}, '{r.choice(PAD_MODES)}')",
            f"np.diff({a}, {r.choice([1, 2])}, {axis})",
            r.choice([f"np.squeeze({a}[None], 0)", f"np.expand_dims({a}, {axis})", f"np.moveaxis({a}, 0, {axis})"]),
        ]
        statistics = [
            f"{a}.{r.choice(['argmax', 'argmin'])}({r.choice([axis, None])})",
            f"{whole}.astype('{r.choice(['f8', 'u1', 'i8'])}').cumsum({r.choice([axis, None])})",
            f"np.count_nonzero({a}, {axes})",
            f"np.add.reduceat({whole}.astype('i4'), np.ravel({index}), {axis})",
            f"np.argsort({whole}, {axis}, stable=True)",
            f"np.unique({whole}.astype('i2'), return_inverse=True)[1]",
            f"{whole}.prod({axes})",
            f"np.floor({whole}.{r.choice(['var', 'std'])}({axes}) + 0.12345)",
            f"np.linalg.norm({whole}, axis={axis})",
            f"np.bincount({whole}.ravel(), {r.choice(['None, abs(k))', whole + '.ravel(), abs(k)).astype(float)'])}",
            f"np.searchsorted({whole}.ravel().cumsum(), {b}, '{r.choice(['left', 'right'])}')",
            f"np.take({a}, {index}.clip(0, 99), {axis}, mode={r.choice([f'wrap({a})', repr('clip')])})",
            r.choice([f"np.compress({mask}, {a}, {axis})", f"np.flatnonzero({a})", f"{a}[np.ix_({index}, {mask})]"]),
        ]
        arithmetic = [
            f"np.floor({smooth}({operands}) + 0.12345)",
            f"np.{r.choice(['sign', 'signbit', 'square', 'round', 'bitwise_count', 'isnan', 'trunc'])}({a})",
            f"np.{r.choice(['fmod', 'heaviside', 'divmod', 'logical_xor'])}({a}, {b})[0]",
            r.choice([f"{whole} @ {small}", f"np.dot({whole}, {small})", f"np.cross({whole}, {small})"]),
            f"np.einsum('{r.choice(['...i,...i', 'i...,j->j...', 'ij,jk', 'ii,i->i'])}', {whole}, {small})",
        ]
        return [joining, statistics, arithmetic]

    def _write(self):
        r, a, b = self.random, self._array(), self._operand()
        key = self._key(a)
        target, given = self.values[a].dtype, np.asarray(self.values.get(b, 0.5)).dtype
        if b in self.values and target.kind in "iu" and np.result_type(target, given).kind == "f":
            b = "3"  # casting a float out of range has no one right answer
        if b in ("k", "-1") and target.kind == "u":
            b = "abs(k)"  # of two faults on one line, either may be reported
        value = f"first({b})" if b in self.values else b
        method = r.choice(["add", "add", "subtract" if target.kind != "b" else "add", "multiply", "maximum", "minimum"])
        update = b if b in self.values else f"np.{target.name}(2)"
        unsigned_zeros = f"; {a} += 0" * (method in ("maximum", "minimum") and target.kind == "f")
        return r.choice(
            [
                *[f"{a}[{key}] = {value}"] * 3,
                f"{a}[{key}] {r.choice('+-*')}= {value}",
                f"{a}[{key}] = ({a}[{self._key(a)}]).copy()" if r.random() < 0.5 else f"{a}[{key}] = {a}[{key}] * 2",
                f"{a} {r.choice('+-*')}= {value}",
                f"np.put_along_axis({a}, first({self._array('iu')}), {value}, {self._axis(a)})",
                f"{a}.flat[+{self._array('iu')}] = ({b} + 0)",
                f"np.put({a}, {self._array('i')}.clip(-99, 99), ({b} + 0), mode='{r.choice(['wrap', 'clip'])}')",
                f"np.add({a}, {b}, out={a}, where=first({self._array('b')}))",
                *[f"np.{method}.at({a}, np.s_[{key}], spread({update}, {a}, np.s_[{key}])){unsigned_zeros}"] * 2,
            ]
        )


def define(source, names):
    namespace = {"np": np, **names}
    exec(source, namespace)
    return namespace["program"]


def check_program(seed, without=(), extremes=True, **options):
    """Gives False if it was refused for one of the two documented reasons that can apply to these programs.

    The lines numbered in `without` are left out. `extremes` adds sizes of 0 and 1, and large ones.
    """
    program = Program(seed, ix.jit(abs, strict=True, **options)._options.device)
    program.leave_out(without)
    r, source = program.random, subject_source(program.source)
    jitted, reference = ix.jit(define(source, {}), strict=True, **options), define(program.source, REFERENCE)
    small = {dim: r.choice([0, 1, 1, 2, 3, 7, 20]) for dim in "abc"}
    same_short = {dim: size if size <= 16 else r.randint(17, 70) for dim, size in program.sizes.items()}
    large = program.sizes | {r.choice("abc"): r.choice([300, 5000, 40_001])}
    for number, sizes in enumerate((program.sizes, same_short, small, large, program.sizes)):
        if _largest_value(program, sizes) > MAX_ELEMENTS or (number in (2, 3) and not extremes):
            continue
        args = program.arguments(sizes, seed + number, bad_indices=number == 4)
        try:
            check(jitted, *args, reference=reference, result_aliasing=not re.search("reshape|ravel", source))
        except Exception as error:
            is_cross = "np.cross" in source and "needs a Python value" in str(error)  # its last axis decides the rank
            if isinstance(error, ix.TraceError) and (is_cross or "Whether this reshape is a view" in str(error)):
                return False
            described = [(a.dtype.str, a.shape, a.strides) if isinstance(a, np.ndarray) else a for a in args]
            error.add_note(f"seed {seed}\n{source}{dict(zip(program.parameters, described, strict=True))}")
            raise
    return True


def check_resident_program(seed):
    """With the arrays on Vulkan, each in a layout of its own. Gives False if the program raises."""
    program = Program(seed, "vulkan")
    args = [
        np.array(arg, arg.dtype.newbyteorder("="), order="C") if isinstance(arg, np.ndarray) else arg
        for arg in program.example
    ]
    layouts = ["buffer", "channels", "width", "height"]
    placed = [ix.asarray(a, "vulkan", program.random.choice(layouts)) if isinstance(a, np.ndarray) else a for a in args]
    with warnings.catch_warnings(action="ignore"):
        expected = run(define(program.source, REFERENCE), tuple(args), {})
    if expected.error:
        return False
    results = ix.jit(define(subject_source(program.source), {}), strict=True)(*placed)
    actual = [value.numpy() if isinstance(value, ix.Array) else value for value in (*results, *placed)]
    assert_identical(actual, [*expected.result, *expected.args[0]])
    return True


def as_writes(seed):
    """The program as (function, reference, arguments), with its results written to arguments; None if it raises."""
    program = Program(seed)

    def writing(function):
        def write_results(results, *args):
            for result, value in zip(results, function(*args), strict=True):
                result[...] = value

        return write_results

    reference = define(program.source, REFERENCE)
    with warnings.catch_warnings(action="ignore"):
        outcome = run(reference, tuple(program.example), {})
    if outcome.error:
        return None
    results = [np.zeros_like(value) for value in outcome.result]
    return writing(define(subject_source(program.source), {})), writing(reference), (results, *program.example)


def _largest_value(program, sizes):
    """A generous guess, from how the example's values would grow."""
    growth = max(sizes[dim] / program.sizes[dim] for dim in sizes)
    return max(np.size(value) * max(growth, 1) ** np.ndim(value) ** 0.8 for value in program.values.values())
