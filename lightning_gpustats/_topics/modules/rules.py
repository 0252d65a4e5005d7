"""The findings about one part of the model. A part is judged only by work that is known."""

import math
from collections.abc import Callable
from dataclasses import replace

from lightning_gpustats._account.claims import Claim, Message
from lightning_gpustats._records.findings import Place
from lightning_gpustats._records.labels import COMPUTE
from lightning_gpustats._records.modules import LEAST_IGNORED_SHARE, OUTSIDE_MODULES, ModuleTime
from lightning_gpustats._records.report import Summary
from lightning_gpustats._topics import accounting, blame, phrases
from lightning_gpustats._topics.rule import RuleContext
from lightning_gpustats._util.units import millis

MANY_OPERATIONS = 200
"""In one call of one module. So many come only from a loop."""
TINY_OPERATION_MS = 0.15
"""With its backward. Most of so short a time is the cost of calling it."""
FEW_ROWS_SHARE = 0.1
SLOW_FACTOR = 8.0
"""Times what the pace of the model's other layers would explain."""
SLOW_LAYER_SHARE = 0.4
"""Of the time after warm-up. torch's layers differ so widely in pace that less proves nothing."""
MS_OF_CALL = 0.05
"""Any call of a module may take this long, forward and backward."""
LEAST_IGNORED_MS = 1.0
"""To pick the positions out costs something too, and on a GPU a sync."""
_MOST_NAMED = 3
_SCATTERING = ("Index", "Select", "Slice", "CopySlices", "Embedding", "Gather", "Take", "MaskedSelect")
"""Their backward fills a gradient as large as the whole source, however little was read."""


def _parts(run: Summary) -> tuple[ModuleTime, ...]:
    return run.modules if run.module_steps and not run.rank_zero.debug_modes else ()


def loop_in_a_module(run: Summary, context: RuleContext) -> Claim | None:
    loops = [part for part in _parts(run) if _is_a_loop_of_tiny_operations(part)]
    part = max(loops, key=lambda part: part.written_ms, default=None)
    if part is None:
        return None
    lost_s = accounting.over_all_steps_s(run, sum(each.written_ms for each in loops))
    if run.clock == "device":  # A GPU that is kept busy loses nothing by it.
        idle_s = accounting.idle_in_compute_s(run, run.rank_zero, context.left)
        if idle_s is None:
            idle_s = lost_s * accounting.has_no_lead(run, "backward")
        lost_s = min(lost_s, idle_s)
    message = Message(
        f"{_about(run, part)} It runs {part.operations:,.0f} tiny operations in a step."
        + _others_like_it([each.name for each in loops if each is not part]),
        f"Replace the Python loop in its forward by operations on the whole batch.{phrases.FOR_A_RECURRENCE}",
    )
    return _claim(run, part, message, _in_its_phases(part, lost_s))


def _is_a_loop_of_tiny_operations(part: ModuleTime) -> bool:
    is_a_loop = part.operations >= MANY_OPERATIONS * part.inner_calls > 0
    return is_a_loop and 0 < part.written_ms <= TINY_OPERATION_MS * part.operations


def wasteful_module(run: Summary, context: RuleContext) -> Claim | None:
    """Returns the costliest kind of needless work, for all the parts that do it."""
    checks = (_dense_gradient, _index_of_a_large_tensor, _ignored_scores, _slow_layer)
    return max(filter(None, (_for_all_parts(run, check) for check in checks)), key=_size_s, default=None)


def _for_all_parts(run: Summary, check: Callable[[Summary, ModuleTime], Claim | None]) -> Claim | None:
    claims = {part.name: claim for part in _parts(run) if (claim := check(run, part))}
    if not claims:
        return None
    worst, *others = sorted(claims, key=lambda name: -_size_s(claims[name]))
    evidence, advice = claims[worst].message
    seconds = {label: sum(claim.seconds.get(label, 0.0) for claim in claims.values()) for label in COMPUTE}
    return replace(
        claims[worst], message=Message(evidence + _others_like_it(others), advice), seconds=seconds
    )


def _size_s(claim: Claim) -> float:
    return sum(claim.seconds.values())


def _others_like_it(names: list[str]) -> str:
    """Returns a sentence with a leading space, or nothing."""
    if not names:
        return ""
    more = f", and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
    return f" The same goes for {', '.join(names[:_MOST_NAMED])}{more}."


def _dense_gradient(run: Summary, part: ModuleTime) -> Claim | None:
    # A backward of the usual kind takes twice as long as its forward.
    excess_ms = part.backward_ms - 2 * part.forward_ms - MS_OF_CALL * part.inner_calls
    if not (0 < part.rows_read < FEW_ROWS_SHARE * part.table_rows and excess_ms > 0):
        return None
    share_of_weights = part.parameters / max(1, sum(each.parameters for each in run.modules))
    optimizer_ms = share_of_weights * run.rank_zero.phases_ms.get("optimizer", 0.0)
    share = part.rows_read / part.table_rows
    touched = "under 1%" if share < 0.01 else f"at most {share:.0%}"
    message = Message(
        f"{_about(run, part)} A batch touches {touched} of its {part.table_rows:,} rows, yet backward and "
        "the optimizer go through them all.",
        "Create it with sparse=True, and use an optimizer that takes sparse gradients, such as SGD or "
        "SparseAdam. With momentum or weight decay that changes training, so check the loss.",
    )
    seconds = {
        "backward": accounting.over_all_steps_s(run, excess_ms),
        "optimizer": accounting.over_all_steps_s(run, optimizer_ms),
    }
    return _claim(run, part, message, seconds)


def _index_of_a_large_tensor(run: Summary, part: ModuleTime) -> Claim | None:
    modules_ms = sum(each.total_ms for each in run.modules if each is not part)
    if not (part.name == OUTSIDE_MODULES and part.operation.startswith(_SCATTERING)):
        return None
    if not part.operation_ms > modules_ms > 0:
        return None
    message = Message(
        f"The backward of an index, {part.operation}, takes {millis(part.operation_ms)} of each "
        f"{millis(run.rank_zero.step_ms)} step: more than all the modules together. Each index makes a "
        "gradient as large as the whole tensor.",
        "Look for x[...] on a large tensor in your step or its loss, outside the model's modules. Index "
        "it once for the whole batch, or split it with unbind. For a table of weights, use "
        "nn.Embedding(sparse=True).",
    )
    return _claim(run, part, message, {"backward": accounting.over_all_steps_s(run, part.operation_ms)})


def _ignored_scores(run: Summary, part: ModuleTime) -> Claim | None:
    if not part.head_name or accounting.compute_waits_for_host(run):
        return None
    # Padding is ignored too, but its own cure spares the whole model.
    share = part.ignored_share - (run.rank_zero.throughput.padding_pct or 0.0) / 100
    if share < LEAST_IGNORED_SHARE or share * part.head_ms < LEAST_IGNORED_MS:
        return None
    message = Message(
        f"{part.head_name} and its loss take at least {millis(part.head_ms)} of each "
        f"{millis(run.rank_zero.step_ms)} step, yet the loss ignored "
        f"{math.floor(100 * part.ignored_share)}% or more of the positions that they scored in the timed "
        "batches.",
        f"Unless you read the other scores too, give {part.head_name} and the loss only the positions that "
        "have a target. In a causal model, shift the targets before you pick those out.",
    )
    lost_s = accounting.over_all_steps_s(run, share * part.head_ms)
    return Claim(message, _in_its_phases(part, lost_s), phase=_phase_of(part))


def _slow_layer(run: Summary, part: ModuleTime) -> Claim | None:
    """Judges one of torch's own linear layers and convolutions, whose arithmetic is known."""
    others = [each for each in run.modules if each is not part and each.work]
    if not (part.work and others):
        return None
    others_work = sum(each.work for each in others)
    explained_ms = part.work * sum(each.known_ms for each in others) / others_work
    explained_ms += MS_OF_CALL * part.inner_calls
    lost_s = accounting.over_all_steps_s(run, part.known_ms - explained_ms)
    if part.known_ms < SLOW_FACTOR * explained_ms or accounting.share(run, lost_s) < SLOW_LAYER_SHARE:
        return None
    as_linear = (
        "" if part.type == "Linear" else " A convolution whose stride equals its kernel can be a Linear."
    )
    message = Message(
        f"{_about(run, part)} Yet it has {part.work / (part.work + others_work):.1%} of the work of the "
        "linear layers and convolutions.",
        f"Write the same arithmetic in another form, or try another memory format.{as_linear}"
        + phrases.suggest_trace(run),
    )
    return _claim(run, part, message, _in_its_phases(part, lost_s))


def _in_its_phases(part: ModuleTime, lost_s: float) -> dict[str, float]:
    forward_s = lost_s * part.forward_ms / max(part.total_ms, 1e-9)
    return {"forward": forward_s, "backward": lost_s - forward_s}


def _phase_of(part: ModuleTime) -> str:
    return "backward" if part.backward_ms > part.forward_ms else "forward"


def _about(run: Summary, part: ModuleTime) -> str:
    return (
        f"{part.name} ({part.type}) takes {millis(part.total_ms)} of each {millis(run.rank_zero.step_ms)} "
        f"step, mostly in {_phase_of(part)}."
    )


def _claim(run: Summary, part: ModuleTime, message: Message, seconds: dict[str, float]) -> Claim:
    return Claim(message, seconds, phase=_phase_of(part), where=_lines_in(run, part))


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
