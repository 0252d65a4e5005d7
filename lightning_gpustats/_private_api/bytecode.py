"""What a frame is doing at the instruction that it stands at. A call into C has no frame of its own."""

import dis
import functools
from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate
from types import CodeType

_BETWEEN_CALLS = ("RESUME", "JUMP_BACKWARD", "JUMP_ABSOLUTE", "POP_JUMP_BACKWARD", "FOR_ITER")
"""Python makes a thread give up the GIL at these. No operation of torch's runs in one."""
_LOADING_A_GLOBAL = ("LOAD_GLOBAL", "LOAD_NAME")
_LOADING_AN_ATTRIBUTE = ("LOAD_ATTR", "LOAD_METHOD")
_FILLERS = ("EXTENDED_ARG", "NOP")


@functools.lru_cache(maxsize=4096)
def is_interpreting(code: CodeType, offset: int) -> bool:
    """Whether the frame runs plain Python there, such as the turn of a loop."""
    instructions, place = _find(code, offset)
    return place >= 0 and instructions[place].opname.startswith(_BETWEEN_CALLS)


@functools.lru_cache(maxsize=4096)
def global_callee(code: CodeType, offset: int) -> tuple[str, ...]:
    """Returns the names that lead to what is called there, as ("time", "sleep"). The first is a global.

    It is empty for any other instruction, and for a call of anything else, such as a variable's method.
    """
    instructions, place = _find(code, offset)
    if place >= 0 and instructions[place].opname == "PRECALL":  # Python 3.11 makes some calls in it.
        place += 1
    if place < 0 or not instructions[place].opname.startswith("CALL"):
        return ()
    operands = _operands_of_call(instructions, place)
    if operands and operands[0].opname == "PUSH_NULL":
        operands = operands[1:]
    if not operands or operands[0].opname not in _LOADING_A_GLOBAL:
        return ()
    length = 1
    while length < len(operands) and operands[length].opname in _LOADING_AN_ATTRIBUTE:
        length += 1
    # In `load(name).read()`, what follows the global uses it up, so it is not what is called.
    is_used_up = any(depth <= 0 for depth in accumulate(map(_stack_effect, operands[length:])))
    return () if is_used_up else tuple(str(each.argval) for each in operands[:length])


def _find(code: CodeType, offset: int) -> tuple[Sequence[dis.Instruction], int]:
    instructions = [each for each in dis.get_instructions(code) if each.opname not in _FILLERS]
    return instructions, bisect_right([each.offset for each in instructions], offset) - 1


def _operands_of_call(instructions: Sequence[dis.Instruction], call: int) -> Sequence[dis.Instruction]:
    """Returns those that put the callee and its arguments on the stack. Empty where they hold a branch."""
    end = call - (instructions[call - 1].opname == "PRECALL")
    values_left = 0
    for place in range(call, -1, -1):
        if instructions[place].opcode in dis.hasjrel or instructions[place].opcode in dis.hasjabs:
            break
        values_left += _stack_effect(instructions[place])
        if values_left == 1 and place < end:  # A whole expression leaves one value.
            return instructions[place:end]
    return ()


def _stack_effect(instruction: dis.Instruction) -> int:
    return dis.stack_effect(instruction.opcode, instruction.arg)
