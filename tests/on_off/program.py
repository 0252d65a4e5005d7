"""A small training program, as the names of its parts."""

import dataclasses
from dataclasses import dataclass

from tests.on_off.parts import batches, data, endings, front_ends, loggers, loops, models, optimizers
from tests.on_off.parts.mid_run import MID_RUN
from tests.on_off.parts.options import DEVICES, OPTIONS
from tests.on_off.parts.threads import THREADS


def one_of(parts):
    return dataclasses.field(default=next(iter(parts)), metadata={"parts": parts})


def any_of(parts):
    return dataclasses.field(default=(), metadata={"parts": parts})


@dataclass(frozen=True, repr=False)
class Program:
    """Whether a part fits may depend on the fields above its own."""

    front_end: str = one_of(front_ends.FRONT_ENDS)
    device: str = one_of(DEVICES)
    threads: str = one_of(THREADS)
    options: tuple[str, ...] = any_of(OPTIONS)
    loader: str = one_of(data.LOADERS)
    loader_use: tuple[str, ...] = any_of(data.LOADER_USES)
    sampler: str = one_of(data.SAMPLERS)
    workers: str = one_of(data.WORKERS)
    in_workers: tuple[str, ...] = any_of(data.IN_WORKERS)
    batch: str = one_of(batches.BATCHES)
    loop: str = one_of(loops.LOOPS)
    loss: str = one_of(models.LOSSES)
    compiler: str = one_of(models.COMPILERS)
    optimizer: str = one_of(optimizers.OPTIMIZERS)
    stepping: tuple[str, ...] = any_of(optimizers.STEPPING)
    accumulation: str = one_of(optimizers.ACCUMULATIONS)
    logger: str = one_of(loggers.LOGGERS)
    mid_run: tuple[str, ...] = any_of(MID_RUN)
    between_epochs: tuple[str, ...] = any_of(front_ends.BETWEEN_EPOCHS)
    afterwards: str = one_of(front_ends.AFTERWARDS)
    ending: str = one_of(endings.ENDINGS)
    error: str = one_of(endings.ERRORS)

    def __repr__(self):
        """Without the defaults, and ready to paste into examples.py."""
        given = [field.name for field in FIELDS if getattr(self, field.name) != field.default]
        return f"Program({', '.join(f'{name}={getattr(self, name)!r}' for name in given)})"

    def names_in(self, field):
        value = getattr(self, field.name)
        return value if isinstance(value, tuple) else (value,)


FIELDS = dataclasses.fields(Program)
