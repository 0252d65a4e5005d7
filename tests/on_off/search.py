"""The Hypothesis strategy that draws programs."""

import dataclasses

from hypothesis import assume, strategies

from tests.on_off.program import FIELDS, Program


@strategies.composite
def programs(draw, front_end, *, with_slow):
    """Programs for one front end. They shrink towards the defaults."""
    program = Program(front_end)
    for field in FIELDS[1:]:
        names = field.metadata["parts"].fitting(program, with_slow=with_slow)
        if isinstance(field.default, tuple):
            value = tuple(name for name in names if draw(one_time_in(4)))
        else:
            # Half of the fields keep their defaults. Or most programs would compile, and end in an error.
            value = draw(strategies.sampled_from(names)) if draw(one_time_in(2)) else field.default
        program = dataclasses.replace(program, **{field.name: value})
    assume(program != Program(front_end))  # Hypothesis always begins with it, and the examples cover it.
    return program


def one_time_in(times):
    return strategies.sampled_from([False] * (times - 1) + [True])
