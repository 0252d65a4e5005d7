"""The Hypothesis strategy that draws programs."""

import dataclasses

from hypothesis import assume, strategies

from tests.on_off.parts.front_ends import FRONT_ENDS
from tests.on_off.program import FIELDS, Program


@strategies.composite
def programs(draw, *, with_slow):
    """Programs whose parts fit together. They shrink towards the defaults."""
    program = Program(draw(strategies.sampled_from(list(FRONT_ENDS))))
    for field in FIELDS[1:]:
        names = field.metadata["parts"].fitting(program, with_slow=with_slow)
        if isinstance(field.default, tuple):
            value = tuple(name for name in names if draw(one_time_in(4)))
        elif draw(one_time_in(2)):
            value = draw(strategies.sampled_from(names))
        else:  # Without this weight on the defaults, most programs would compile, and end in an error.
            value = field.default
        program = dataclasses.replace(program, **{field.name: value})
    assume(program != Program())  # Hypothesis always begins with it, and the examples cover it.
    return program


def one_time_in(times):
    return strategies.sampled_from([False] * (times - 1) + [True])
