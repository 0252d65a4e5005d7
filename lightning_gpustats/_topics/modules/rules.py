"""The finding that one part of the model takes far longer than its shapes explain."""

from lightning_gpustats._records.findings import Place
from lightning_gpustats._records.labels import COMPUTE
from lightning_gpustats._records.modules import OUTSIDE_MODULES, ModuleTime
from lightning_gpustats._records.report import Summary
from lightning_gpustats._topics import accounting, blame, phrases, rule
from lightning_gpustats._topics.rule import Diagnosis, Known, Words
from lightning_gpustats._util.units import millis

SLOW_SHARE = 0.25
"""The part's unexplained time must be this share of the time after warm-up."""
SLOW_FACTOR = 8.0
"""Times what the other parts' pace would explain."""
SLOW_FACTOR_OF_A_LOOP = 3.0
"""Its many operations are a second sign."""
MS_OF_CALL = 0.05
"""Any call of a module may take this long, forward and backward."""
_WITH_FORWARD = 1.5
"""A forward takes about half as long as its backward."""
FEW_ROWS_SHARE = 0.1
MANY_OPERATIONS = 200
"""In one call of one module. So many come only from a loop."""
_SCATTERING = ("Index", "Select", "Slice", "CopySlices", "Embedding", "Gather", "Take", "MaskedSelect")
"""Their backward fills a gradient as large as the whole source, however little was read."""


@rule.costly("slow_module", turn=145)
def slow_module(run: Summary, known: Known) -> Diagnosis | None:
    if not (run.module_steps and run.modules) or run.rank_zero.debug_modes:
        return None
    excess_ms, part = max(((_excess_ms(run, each), each) for each in run.modules), key=lambda pair: pair[0])
    phase = "backward" if part.backward_ms > part.forward_ms else "forward"
    explains = accounting.spread(
        accounting.over_all_steps_s(run, excess_ms),
        {"forward": part.forward_ms, "backward": part.backward_ms},
    )
    if excess_ms and _has_dense_gradient(part):
        explains["optimizer"] = accounting.over_all_steps_s(run, _optimizers_ms_for(run, part))
    lost_s = sum(explains.values())
    explained_s = sum(known.explained.get(label, 0.0) for label in (*COMPUTE, accounting.FOR_A_STRAGGLER))
    if not accounting.is_large(run, lost_s - explained_s, SLOW_SHARE):
        return None
    return Diagnosis(
        _words(run, part, phase), lost_s, phase=phase, where=_lines_in(run, part), explains=explains
    )


def _excess_ms(run: Summary, part: ModuleTime) -> float:
    """0 unless it is far beyond what is explained. A timed step may have been slower than the usual one."""
    others = [each for each in run.modules if each is not part and each.work]
    others_ms = sum(each.total_ms for each in others)
    phases_ms = run.rank_zero.phases_ms
    if part.name == OUTSIDE_MODULES:
        is_scattering = part.operation.startswith(_SCATTERING) and part.operation_ms > others_ms > 0
        return min(part.operation_ms, phases_ms.get("backward", 0.0)) if is_scattering else 0.0
    if not others:
        return 0.0
    explained_ms = part.work * others_ms / sum(each.work for each in others) + MS_OF_CALL * part.inner_calls
    if not _is_a_loop(part):
        explained_ms += _WITH_FORWARD * part.heavy_ms
    # torch's own layers differ widely in their pace, and nobody can mend them.
    suspect_ms = part.total_ms if _has_dense_gradient(part) else part.written_ms
    taken_ms = min(suspect_ms, phases_ms.get("forward", 0.0) + phases_ms.get("backward", 0.0))
    factor = SLOW_FACTOR_OF_A_LOOP if _is_a_loop(part) else SLOW_FACTOR
    return taken_ms - explained_ms if taken_ms > factor * explained_ms else 0.0


def _is_a_loop(part: ModuleTime) -> bool:
    return part.operations >= MANY_OPERATIONS * part.inner_calls


def _has_dense_gradient(part: ModuleTime) -> bool:
    return 0 < part.rows_read < FEW_ROWS_SHARE * part.table_rows and part.backward_ms > part.forward_ms


def _optimizers_ms_for(run: Summary, part: ModuleTime) -> float:
    """By its share of the weights."""
    share = part.parameters / max(1, sum(each.parameters for each in run.modules))
    return share * run.rank_zero.phases_ms.get("optimizer", 0.0)


def _words(run: Summary, part: ModuleTime, phase: str) -> Words:
    of_step = f"of each {millis(run.rank_zero.step_ms)} step"
    if part.name == OUTSIDE_MODULES:
        return Words(
            f"The backward of an index, {part.operation}, takes {millis(part.operation_ms)} {of_step}: more "
            "than all the modules together. Each index makes a gradient as large as the whole tensor.",
            "Look for x[...] on a large tensor in your step or its loss, outside the model's modules. Index "
            "it once for the whole batch, or split it with unbind. For a table of weights, use "
            "nn.Embedding(sparse=True).",
        )
    evidence = f"{part.name} ({part.type}) takes {millis(part.total_ms)} {of_step}, mostly in {phase}."
    if _has_dense_gradient(part):
        share = part.rows_read / part.table_rows
        touched = "under 1%" if share < 0.01 else f"at most {share:.0%}"
        return Words(
            f"{evidence} A batch touches {touched} of its {part.table_rows:,} rows, yet backward and the "
            "optimizer go through them all.",
            "Create it with sparse=True, and use an optimizer that takes sparse gradients, "
            "such as SGD or SparseAdam.",
        )
    evidence += " That is far more than its shapes explain, beside the model's other parts."
    if _is_a_loop(part):
        return Words(
            f"{evidence} It runs {part.operations:,.0f} operations in a step.",
            "Replace the Python loop in its forward by operations on the whole batch.",
        )
    return Words(
        evidence,
        f"Look in its {phase} for a Python loop, work on the host, or a tensor far larger than its input and "
        f"output.{phrases.suggest_trace(run)}",
    )


def _lines_in(run: Summary, part: ModuleTime) -> tuple[Place, ...]:
    own = run.rank_zero
    spots = [
        spot
        for spot in own.hotspots
        if spot.label in COMPUTE and spot.file == part.file and part.first_line <= spot.line <= part.last_line
    ]
    if not part.file:
        return ()
    return blame.places(own, spots) or (Place(part.file, part.first_line, "forward", rank=own.rank),)
