"""The part of the model's work that goes to padding."""

from lightning_gpustats._account.claims import Claim, Message
from lightning_gpustats._records.cures import Advice, Cure, Remedy
from lightning_gpustats._records.report import Summary
from lightning_gpustats._topics import accounting
from lightning_gpustats._topics.rule import RuleContext

FAR_BELOW_WIDTH = 0.75
"""No sample comes near a width of which the longest fills this share."""


def padding_heavy(run: Summary, context: RuleContext) -> Claim | None:
    own = run.rank_zero
    pct = own.throughput.padding_pct or 0.0
    idle_s = accounting.idle_in_compute_s(run, own, own.seconds)
    compute_s = accounting.over_all_steps_s(run, accounting.compute_ms(own))
    # Where the GPU waits for the host, shorter rows would only make it wait longer.
    waits_for_host = accounting.is_host_the_limit(run) if idle_s is None else idle_s >= compute_s / 2
    rows = own.padded_rows
    if not pct or waits_for_host or _may_cost_little(run):
        return None
    evidence = f"{pct:.0f}% of the positions are padding."
    advice: Advice = Cure(Remedy("less padding", "Group samples by length, or pack them."))
    wasted_share = pct / 100
    if rows and rows.is_width_fixed and rows.longest <= FAR_BELOW_WIDTH * rows.width:
        evidence += (
            f" Every batch is {rows.width:,} wide, and the longest sample seen has {rows.longest:,} tokens."
        )
        advice = (
            'Pad to the longest sample in each batch, as with padding="longest" in place of "max_length".'
        )
        wasted_share = 1 - rows.mean_longest / rows.width
    seconds = {label: wasted_share * span for label, span in context.left_of("forward", "backward").items()}
    return Claim(Message(evidence, advice), seconds) if seconds else None


def _may_cost_little(run: Summary) -> bool:
    rows = run.rank_zero.padded_rows
    return run.drops_padding or bool(rows and rows.has_larger_input)
