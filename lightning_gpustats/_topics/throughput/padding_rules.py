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
    rows = own.padded_rows
    if not pct or accounting.compute_waits_for_host(run) or _may_cost_little(run):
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
