"""The IR's scalar operations as LLVM instructions, on operands of any one vector length."""

from indexfuse.backends.cpu.assembler import Function, Value, Variable, constant, mangled
from indexfuse.ir.dtypes import BOOL, FLOAT16, DType
from indexfuse.ir.operations import Op

# For signed, unsigned and float operands. An entry that starts with "@" is an intrinsic.
_INSTRUCTIONS = {
    Op.ADD: ("add", "add", "fadd"),
    Op.SUBTRACT: ("sub", "sub", "fsub"),
    Op.MULTIPLY: ("mul", "mul", "fmul"),
    Op.DIVIDE: ("", "", "fdiv"),
    Op.LESS: ("icmp slt", "icmp ult", "fcmp olt"),
    Op.LESS_EQUAL: ("icmp sle", "icmp ule", "fcmp ole"),
    Op.EQUAL: ("icmp eq", "icmp eq", "fcmp oeq"),
    Op.BITWISE_AND: ("and", "and", ""),
    Op.BITWISE_OR: ("or", "or", ""),
    Op.BITWISE_XOR: ("xor", "xor", ""),
    Op.LEFT_SHIFT: ("shl", "shl", ""),
    Op.RIGHT_SHIFT: ("ashr", "lshr", ""),
    Op.TRUNCATED_DIVIDE: ("sdiv", "udiv", ""),
    Op.FMOD: ("srem", "urem", "frem"),
    Op.MINIMUM: ("@smin", "@umin", ""),
    Op.MAXIMUM: ("@smax", "@umax", ""),
    Op.ABSOLUTE: ("", "", "@fabs"),
    Op.POWER: ("", "", "@pow"),
    **{op: ("", "", f"@{op}") for op in (Op.SQRT, Op.FLOOR, Op.CEIL, Op.TRUNC, Op.RINT, Op.SIN, Op.COS, Op.TAN)},
    Op.MULTIPLY_ADD: ("", "", "@fmuladd"),
}
_IN_THE_C_LIBRARY = (Op.SIN, Op.COS, Op.TAN, Op.POWER)


def element_type(dtype: DType) -> str:
    """The LLVM type of a value in a register. Half floats are held as their bits."""
    if dtype.kind == "f" and not dtype.is_half:
        return "float" if dtype.bits == 32 else "double"
    return "i1" if dtype is BOOL else f"i{dtype.bits}"


def operate(function: Function, op: Op, dtype: DType, a: Value, *others: Value) -> Value:
    """Generates one scalar operation, on operands of the type `dtype`."""
    instruction = _INSTRUCTIONS.get(op, ("",) * 3)[{"i": 0, "f": 2}.get(dtype.kind, 1)]
    if op in _IN_THE_C_LIBRARY and a.lanes > 1:
        return _lane_by_lane(function, instruction[1:], a, *others)
    if instruction.startswith("@"):
        return function.intrinsic(instruction[1:], a, *others)
    if not others:
        return _unary(function, op, dtype, a)
    [b] = others
    if instruction:
        return function.binary(instruction, a, b)
    if op is Op.GCD:
        with function.at(max(a.level, b.level)):
            return _gcd(function, a, b)
    if op in (Op.QUOT, Op.REM):
        divisor = function.intrinsic("umax", b, constant(1, b.element, b.lanes))
        return function.binary("udiv" if op is Op.QUOT else "urem", a, divisor)
    # As in NumPy: a NaN wins, and a tie gives the second operand.
    wins = function.binary("fcmp olt" if op is Op.MINIMUM else "fcmp ogt", a, b)
    # The inner choice is one instruction. Without the fence LLVM merges the two, and for scalars makes that a branch.
    plain = function.intrinsic("arithmetic.fence", function.select(wins, a, b))
    return function.select(function.binary("fcmp uno", a, a), a, plain)


def _lane_by_lane(function: Function, intrinsic: str, *args: Value) -> Value:
    """Calls a loop over the lanes. LLVM would write out a call for each, which is slow to compile."""
    like, pointers = args[0], [Value(f"%operand{k}", "ptr") for k in range(len(args))]
    name = f"each_{intrinsic}_{mangled(like)}"
    if name not in function.module.definitions:
        each = Function(function.module, name, f"internal void @{name}({', '.join(map(str, pointers))}) nounwind")
        with each.loop(constant(0), constant(like.lanes)) as lane:
            places = [each.address(pointer, lane, like.element) for pointer in pointers]
            operands = [each.here(f"load {like.element}, {place}", like.element) for place in places]
            each.store(each.intrinsic(intrinsic, *operands), places[0])
        each.line("ret void")
        each.finish()
    with function.at(max(arg.level for arg in args)):
        slots = [function.stack(f"{like.type}, align 8") for _ in args]
        for arg, slot in zip(args, slots, strict=True):
            function.line(f"store {arg}, {slot}, align 8")
        function.line(f"call void @{name}({', '.join(map(str, slots))})")
        return function.here(f"load {like.type}, {slots[0]}, align 8", like.element, like.lanes)


def _gcd(function: Function, a: Value, b: Value) -> Value:
    """Stein's algorithm, until every lane is done."""
    zero, top = (constant(number, a.element, a.lanes) for number in (0, int(a.element[1:]) - 1))

    def twos(value: Value) -> Value:
        return function.binary("and", function.intrinsic("cttz", value, constant(0, "i1")), top)

    larger = function.intrinsic("umax", a, b)
    odd = Variable(function, function.binary("lshr", larger, twos(larger)))
    rest = Variable(function, function.intrinsic("umin", a, b))
    with function.repeat() as again:
        x, y = odd.get(), rest.get()
        y = function.select(function.binary("icmp eq", y, zero), x, function.binary("lshr", y, twos(y)))
        odd.set(function.intrinsic("umin", x, y))
        rest.set(function.binary("sub", function.intrinsic("umax", x, y), odd.get()))
        again(function.any(function.binary("icmp ne", x, y)))
    return function.binary("shl", odd.get(), twos(function.binary("or", a, b)))


def _unary(function: Function, op: Op, dtype: DType, a: Value) -> Value:
    if op is Op.INVERT:
        return function.binary("xor", a, constant(-1, a.element, a.lanes))
    if op is Op.ABSOLUTE:
        return function.intrinsic("abs", a, constant(0, "i1"))
    assert op is Op.NEGATIVE
    if dtype.kind == "f":
        return function.pure(f"fneg {a}", a.element, a.lanes, a)
    return function.binary("sub", constant(0, a.element, a.lanes), a)


def cast(function: Function, value: Value, source: DType, dtype: DType) -> Value:
    element = element_type(dtype)
    if source is FLOAT16 and value.lanes == 1:
        # The fence keeps LLVM from loading it into part of a register, which would wait for the register's last use.
        word = function.intrinsic(
            "arithmetic.fence", function.convert("bitcast", function.convert("zext", value, "i32"), "float")
        )
        return function.lane(
            function.convert("fpext", function.convert("bitcast", word, "half", 2), element), constant(0)
        )
    if source is FLOAT16:
        return function.convert("fpext", function.convert("bitcast", value, "half"), element)
    if dtype is FLOAT16:
        return function.convert("bitcast", function.convert("fptrunc", value, "half"), element)
    if source.kind == "f" and dtype.kind == "f":
        return function.convert("fpext" if dtype.bits > source.bits else "fptrunc", value, element)
    if dtype.kind == "f":
        return function.convert("sitofp" if source.kind == "i" else "uitofp", value, element)
    if source.kind == "f":
        value = _float_to_integer(function, value, dtype)
    narrows = int(element[1:]) < int(value.element[1:])
    return function.convert("trunc" if narrows else "sext" if source.kind == "i" else "zext", value, element)


def _float_to_integer(function: Function, value: Value, dtype: DType) -> Value:
    """Converts with a defined result out of range. LLVM's is poison, which would remove a later bounds check."""

    def like(number: float) -> Value:
        return constant(number, value.element, value.lanes)

    bits = 32 if dtype.high < 2**31 else 64
    fits = function.binary("fcmp olt", function.intrinsic("fabs", value), like(2.0 ** (bits - 1)))
    result = function.convert("fptosi", value, f"i{bits}")
    result = function.select(fits, result, constant(1 << bits - 1, result.element, value.lanes))
    if dtype.high < 2**63:
        return result
    above, below = function.binary("fcmp oge", value, like(2.0**63)), function.binary("fcmp olt", value, like(2.0**64))
    return function.select(function.binary("and", above, below), function.convert("fptoui", value, "i64"), result)
