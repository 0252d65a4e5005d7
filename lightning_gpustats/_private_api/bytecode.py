"""What a frame is doing at the instruction that it stands at. A call into C has no frame of its own."""

import dis
import functools
import sys
import weakref
from bisect import bisect_right
from collections.abc import Callable, Sequence
from operator import attrgetter
from types import CodeType, FrameType
from typing import Any, TypeVar, cast

_BETWEEN_CALLS: tuple[str, ...] = (
    "RESUME",
    "JUMP_BACKWARD",
    "JUMP_ABSOLUTE",
    "POP_JUMP_BACKWARD",
    "FOR_ITER",
)
"""Python makes a thread give up the GIL at these. No operation of torch's runs in one."""
if sys.version_info < (3, 11):
    _BETWEEN_CALLS += ("POP_JUMP_IF",)  # The turn of a `while`.
_OPERATORS = ("BINARY_", "INPLACE_", "UNARY_", "COMPARE_OP", "STORE_SUBSCR", "STORE_SLICE")
_LOADING_A_GLOBAL = ("LOAD_GLOBAL", "LOAD_NAME")
_LOADING_AN_ATTRIBUTE = ("LOAD_ATTR", "LOAD_METHOD")
_LONGEST_CODE_BYTES = 16_384
"""Longer code is generated, as by torch.fx, and to read it would hold the GIL for too long."""
_FILLERS = ("EXTENDED_ARG", "NOP")

F = TypeVar("F", bound=Callable[..., Any])


def _cached_by_code(most: int) -> Callable[[F], F]:
    """Caches a function of a code object.

    The cache keeps no code alive. torch.compile frees a graph only once its generated code is gone.
    """

    def decorate(function: F) -> F:
        cached = functools.lru_cache(most)(lambda reference, *rest: function(reference(), *rest))
        return cast(F, functools.wraps(function)(lambda code, *rest: cached(weakref.ref(code), *rest)))

    return decorate


@_cached_by_code(most=4096)
def is_interpreting(code: CodeType, offset: int) -> bool:
    """Tells whether the frame runs plain Python there, such as the turn of a loop."""
    instructions, _, place = _find(code, offset)
    return place >= 0 and instructions[place].opname.startswith(_BETWEEN_CALLS)


@_cached_by_code(most=4096)
def is_operator(code: CodeType, offset: int) -> bool:
    """Tells whether the frame stands at an operator, such as `a @ b`, `a > b` or `a[b]`."""
    instructions, _, place = _find(code, offset)
    return place >= 0 and instructions[place].opname.startswith(_OPERATORS)


@_cached_by_code(most=4096)
def is_at_start(code: CodeType, offset: int) -> bool:
    """Tells whether the frame has just been entered or resumed, and has run nothing since."""
    instructions, _, place = _find(code, offset)
    return offset <= 0 or (place >= 0 and instructions[place].opname == "RESUME")


@_cached_by_code(most=4096)
def global_callee(code: CodeType, offset: int) -> tuple[str, ...]:
    """Returns the names that lead to what is called there, as ("time", "sleep"). The first is a global.

    It is empty for any other instruction, and for a call of anything else, such as a variable's method.
    """
    instructions, depths, (first, end) = _call_at(code, offset)
    if first == end or instructions[first].opname not in _LOADING_A_GLOBAL:
        return ()
    after = first + 1
    while instructions[after].opname in _LOADING_AN_ATTRIBUTE:
        after += 1

    # The global is not what is called in `load(name).read()`, nor surely in `(this if wanted else that)()`.
    is_used_up = _uses_up(instructions, depths, range(after, end), depths[after])
    if is_used_up or any(each.is_jump_target for each in instructions[first + 1 : after + 1]):
        return ()
    return tuple(str(each.argval) for each in instructions[first:after])


@_cached_by_code(most=4096)
def method_called(code: CodeType, offset: int) -> str:
    """Returns "read" for a call such as `self.file.read(size)`. Empty for any other instruction."""
    instructions, depths, (first, end) = _call_at(code, offset)
    if first == end:
        return ""
    # The method is the last attribute of the call's first value. Those of its arguments lie above that.
    lowest = min(depths[first + 1 : end + 1])
    places = [
        each
        for each in range(first, end)
        if instructions[each].opname in _LOADING_AN_ATTRIBUTE and depths[each] == lowest
    ]
    # The attribute is not what is called in `operations.get(name)(x)`, nor in `self.index[name](x)`.
    if not places or _uses_up(instructions, depths, range(places[-1] + 1, end), lowest):
        return ""
    return str(instructions[places[-1]].argval)


def _uses_up(
    instructions: Sequence[dis.Instruction], depths: Sequence[int], places: range, depth: int
) -> bool:
    """Tells whether one of the instructions at these places replaces the value at that depth of the stack."""
    return any(depths[each + 1] <= depth and not _is_part_of_a_branch(instructions[each]) for each in places)


@_cached_by_code(most=128)
def globals_read(code: CodeType) -> frozenset[str]:
    instructions, _ = _disassemble(code)
    return _names_in(instructions, _LOADING_A_GLOBAL)


@_cached_by_code(most=128)
def attributes_read(code: CodeType) -> frozenset[str]:
    instructions, _ = _disassemble(code)
    return _names_in(instructions, _LOADING_AN_ATTRIBUTE)


def globals_in_call(code: CodeType, offset: int) -> frozenset[str]:
    """Returns the globals that the call there reads, for its callee or its arguments."""
    instructions, _, (first, end) = _call_at(code, offset)
    return _names_in(instructions[first:end], _LOADING_A_GLOBAL)


def _names_in(instructions: Sequence[dis.Instruction], operations: Sequence[str]) -> frozenset[str]:
    return frozenset(each.argval for each in instructions if each.opname in operations)


def has_returned(frame: FrameType) -> bool:
    """Tells whether a frame that is over has come to its end, and was not left by an exception."""
    return dis.opname[frame.f_code.co_code[frame.f_lasti]].startswith("RETURN")


def _call_at(code: CodeType, offset: int) -> tuple[Sequence[dis.Instruction], Sequence[int], tuple[int, int]]:
    """Returns what `_find` does, and the places between which the call is prepared.

    Equal if it is no call.
    """
    instructions, depths, place = _find(code, offset)
    if place >= 0 and instructions[place].opname == "PRECALL":  # Python 3.11 makes some calls in it.
        place += 1
    if place < 0 or not instructions[place].opname.startswith("CALL"):
        return instructions, depths, (0, 0)
    end = place - (instructions[place - 1].opname == "PRECALL")
    # The whole call leaves one value, so it began where the stack had one fewer.
    first = next((each for each in range(end - 1, -1, -1) if depths[each] < depths[place + 1]), end)
    return instructions, depths, (first + (instructions[first].opname == "PUSH_NULL"), end)


def _find(code: CodeType, offset: int) -> tuple[Sequence[dis.Instruction], Sequence[int], int]:
    """Returns the instructions, the stack's depths, and the place of this offset or -1."""
    instructions, depths = _disassemble(code)
    return instructions, depths, bisect_right(instructions, offset, key=attrgetter("offset")) - 1


@_cached_by_code(most=128)
def _disassemble(code: CodeType) -> tuple[list[dis.Instruction], list[int]]:
    if len(code.co_code) > _LONGEST_CODE_BYTES:
        return [], []
    instructions = [each for each in dis.get_instructions(code) if each.opname not in _FILLERS]
    return instructions, _stack_depths(instructions)


def _stack_depths(instructions: Sequence[dis.Instruction]) -> list[int]:
    """Returns the depth before each, and after the last. Only those within one statement can be compared."""
    depths = []
    after_jumps: dict[int, int] = {}
    depth = 0
    for each in instructions:
        depth = after_jumps.get(each.offset, depth)
        depths.append(depth)
        if _is_jump(each):
            after_jumps[each.argval] = depth + dis.stack_effect(each.opcode, each.arg, jump=True)
        depth += dis.stack_effect(each.opcode, each.arg, jump=False)
    return [*depths, depth]


def _is_jump(instruction: dis.Instruction) -> bool:
    return instruction.opcode in dis.hasjrel or instruction.opcode in dis.hasjabs


def _is_part_of_a_branch(instruction: dis.Instruction) -> bool:
    return _is_jump(instruction) or instruction.opname in ("POP_TOP", "NOT_TAKEN")
