"""FLOPs for shapes that were never counted, as under dynamic padding.

A model's FLOPs are a sum of terms in its batch's sizes: linear ones for its layers, and a product of two
lengths for attention. The fit is trusted only once it has foretold several new counts.
"""

import math
from collections.abc import Hashable, Sequence

import numpy

FORETOLD_IN_A_ROW = 3
_TOLERANCE = 0.005
_MOST_ARRAYS = 6
_REACH = 2.0

Shapes = Sequence[tuple[int, ...]]


class FlopFit:
    def __init__(self) -> None:
        self._form: Hashable = None
        self._terms: list[list[float]] = []
        self._flops: list[float] = []
        self._factors = numpy.zeros(0)
        self._foretold = 0

    def learn(self, trainable: int, shapes: Shapes, flops: float) -> None:
        if _form_of(trainable, shapes) != self._form:
            self._form = _form_of(trainable, shapes)
            self._terms = []
            self._flops = []
        terms = _terms_of(shapes)
        if terms in self._terms:
            return
        was_foretold = bool(self._terms) and abs(self._factors @ terms - flops) <= _TOLERANCE * flops
        self._foretold = self._foretold + 1 if was_foretold else 0
        self._terms.append(terms)
        self._flops.append(flops)
        table = numpy.array(self._terms)
        scales = numpy.maximum(table.max(axis=0), 1.0)
        self._factors = numpy.linalg.lstsq(table / scales, self._flops, rcond=1e-12)[0] / scales

    def foretell(self, trainable: int, shapes: Shapes) -> int | None:
        """Returns the FLOPs by the fitted formula.

        None while it is not trusted, and far outside the shapes that were counted.
        """
        if self._foretold < FORETOLD_IN_A_ROW or _form_of(trainable, shapes) != self._form:
            return None
        terms = numpy.array(_terms_of(shapes))
        known = numpy.array(self._terms)
        if any(terms > _REACH * known.max(axis=0)) or any(_REACH * terms < known.min(axis=0)):
            return None
        return max(0, round(float(self._factors @ terms)))


def _form_of(trainable: int, shapes: Shapes) -> Hashable:
    return trainable, tuple(map(len, shapes))


def _terms_of(shapes: Shapes) -> list[float]:
    arrays = [shape for shape in shapes if shape][:_MOST_ARRAYS]
    lengths = [length for shape in arrays for length in shape[1:]]
    terms = [float(shape[0]) for shape in arrays]
    for shape in arrays:
        terms += [float(math.prod(shape) * length) for length in (1, *lengths)]
    return terms
