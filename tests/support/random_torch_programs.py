"""The random programs under PyTorch's rules, compared with eager PyTorch, gradients included."""

import re
import warnings
from contextlib import suppress
from functools import partial

import numpy as np
import torch
from compare_torch import check_torch, copy_of, numbered
from random_programs import Program, define, subject_source

import indexfuse as ix

DTYPES = ["float32", "float64", "int64", "int32", "uint8", "bool"]
NAMES = {"torch": torch, "first": lambda value: value.clone() if isinstance(value, torch.Tensor) else value}
EAGERS_OWN_FAULTS = "modified by an inplace|derivative for .* is not implemented|Index tensor must have|INTERNAL ASSERT"


def _on_one_thread(function, *args):
    """PyTorch's threads race where an index repeats."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        return function(*args)
    finally:
        torch.set_num_threads(threads)


def _selects_nothing(function, args):
    """PyTorch then leaves the indices unchecked."""
    sizes = []

    class Watch(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function.__name__ in ("__getitem__", "__setitem__") and isinstance(args[1], tuple):
                sizes.append(args[0][args[1]].numel())
            return function(*args, **kwargs or {})

    with Watch(), suppress(*TorchProgram.ERRORS):
        function(*map(copy_of, args))
    return 0 in sizes


def _writes_an_element_twice(function, args):
    """PyTorch then gives a gradient to every writer, and we give it to the last."""
    repeats = []

    class Watch(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function.__name__ == "__setitem__":
                places = numbered(*args[0].shape, dtype=torch.int64)[args[1]]
                repeats.append(places.numel() - places.unique().numel())
            return function(*args, **kwargs or {})

    with Watch(), warnings.catch_warnings(action="ignore"), suppress(*TorchProgram.ERRORS):
        function(*map(copy_of, args))
    return any(repeats)


class TorchProgram(Program):
    DATA_DTYPES = ("f4", "f4", "f8", "f8", "f8", "i8", "i4", "u1", "?")
    INDEX_DTYPES = ("i8", "i8", "i4")
    LAYOUTS = ("c", "fortran", "strided", "padded", "transposed")
    STEPS = ("", "", "", "2", "3", "abs(k) + 1")
    ERRORS = (IndexError, RuntimeError, TypeError, ValueError)

    def arguments(self, sizes, seed, bad_indices=False):
        args = [
            torch.from_numpy(a) if isinstance(a, np.ndarray) else a for a in super().arguments(sizes, seed, bad_indices)
        ]
        return [
            a.requires_grad_() if k != 1 and getattr(a, "dtype", None) == torch.float64 else a
            for k, a in enumerate(args)
        ]

    def _run(self, lines):
        """What is generated looks at the values as ndarrays."""
        with warnings.catch_warnings(action="ignore"):
            values = define(self._source([*lines, "return locals()"]), NAMES)(*map(copy_of, self.example))
        return {name: v.detach().numpy() if isinstance(v, torch.Tensor) else v for name, v in values.items()}

    def _item(self, array):
        return super()._item(array).replace("np.", "torch.")

    def _positions(self, array, axis):
        return f"({self._array('i')}.long() % {array}.shape[{axis}])"

    def _permutation(self, array, axis):
        """Distinct places along the axis, which differ from row to row, as `topk` gives."""
        return f"(torch.arange({array}.numel()).view({array}.shape) * 5 % 7).argsort(dim={axis}, stable=True)"

    def _expression(self):
        r, a, b, other = self.random, self._array(), self._operand(), self._array()
        axis, keep = self._axis(a), r.random() < 0.4
        index, whole = self._positions(a, axis), f"torch.where({a} == {a}, {a}, 0).clamp(0, 9)"
        operator = r.choice(["+", "-", "*", "/", "//", "%", "<", ">=", "==", "&", "^", "+", "*"])
        arithmetic = [
            *[f"{a} {operator} {b}", f"{b} {operator} {a}"] * 2,
            f"torch.where({other} > 0, {a}, {b})",
            f"{a}.masked_fill({self._array('b')}, 3)",
            f"{whole}.{r.choice(['exp', 'sigmoid', 'relu', 'abs', 'neg', 'detach', 'square'])}()",
            f"{whole}.to(torch.{r.choice(DTYPES)})",
            f"{whole}.{r.choice(['sum', 'mean', 'amax', 'amin', 'any', 'argmax'])}({axis}, keepdim={keep})",
            f"{whole}.{r.choice(['cumsum', 'double().softmax'])}({axis})",
        ]
        others = [
            f"{a}.transpose(0, {axis})",
            f"{a}.clone()",
            r.choice([f"{a}.reshape(-1)", f"{a}.flatten()", f"{a}.unsqueeze({axis})", f"{a}.expand(2, *{a}.shape)"]),
            f"torch.{r.choice(['cat', 'stack'])}([{a}, {other}], {axis})",
            f"{a}.{r.choice(['index_select', 'gather'])}({axis}, {index})",
            f"{a}.masked_select({self._array('b')})",
            f"{a}.index_add({axis}, {index}, {a}.index_select({axis}, {index}))",
            f"{a}.scatter_reduce({axis}, {index}, {a}.gather({axis}, {index}) * 2, '{r.choice(['sum', 'amax'])}')",
        ]
        return r.choice(r.choice([[f"{a}[{self._key(a)}]"], arithmetic, others, self._assignments()]))

    def _assignments(self):
        """Of floats with several axes, if there are any, as those test the gradient best."""
        r = self.random
        a = max((self._array("f") for _ in range(3)), key=lambda name: np.ndim(self.values[name]))
        axis, base = self._axis(a), r.choice([f"torch.zeros_like({a})", a])
        order = self._permutation(a, axis)
        return [
            f"{base}.scatter({axis}, {order}, {a} * 2)",
            f"{base}.scatter({axis}, {order}.narrow({axis}, 0, 1), {a}.narrow({axis}, -1, 1) * 2)",
            f"{base}.index_copy({axis}, torch.arange({a}.shape[{axis}]).flip(0), {a} * 2)",
        ]

    def _write(self):
        r, a, b = self.random, self._array(), self._operand()
        key, axis = self._key(a), self._axis(a)
        if self.values[a].dtype.kind in "iu" and np.asarray(self.values.get(b, 0.5)).dtype.kind == "f":
            b = "3"  # casting a float out of range has no one right answer
        value = f"first({b})" if b in self.values else b
        return r.choice(
            [
                *[f"{a}[{key}] = {value}"] * 2,
                f"{a}[{key}] {r.choice('+-*')}= {value}",
                f"{a} {r.choice('+-*')}= {value}",
                f"{a}.masked_fill_(first({self._array('b')}), 2)",
                f"{a}.index_add_({axis}, {self._positions(a, axis)}, first({self._array()}))",
            ]
        )


def check_torch_program(seed, without=(), extremes=True, **options):
    """Gives False if it was refused for a documented reason."""
    program = TorchProgram(seed)
    program.leave_out(without)
    source = subject_source(program.source)
    jitted, reference = ix.jit(define(source, NAMES), strict=True, **options), define(program.source, NAMES)
    other = {dim: program.random.choice([1, 2, 3, 7, 20]) for dim in "abc"}
    for number, sizes in enumerate((program.sizes, other, program.sizes)):
        if number == 1 and not extremes:
            continue
        args = program.arguments(sizes, seed + number, bad_indices=number == 2)
        try:
            check_torch(
                jitted,
                *args,
                reference=partial(_on_one_thread, reference),
                errors={RuntimeError: IndexError},
                gradients=not _writes_an_element_twice(reference, args),
                aliasing="reshape" not in source and "flatten" not in source,
            )
        except Exception as error:
            if isinstance(error, ix.TraceError) and re.search(
                "reshape is a view|written without gradients|write to an expanded tensor", str(error)
            ):
                return False
            if re.search(EAGERS_OWN_FAULTS, f"{error} {error.__cause__}") or _selects_nothing(reference, args):
                return False
            described = [(a.dtype, a.shape, a.stride(), a.requires_grad) if torch.is_tensor(a) else a for a in args]
            error.add_note(f"seed {seed}\n{source}{dict(zip(program.parameters, described, strict=True))}")
            raise
    return True
