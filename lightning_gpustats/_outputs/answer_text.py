"""A live job's answer as text, with the ranks that are alike in one group."""

from collections import defaultdict

from lightning_gpustats._records.asking import Answer, CardNow, RankAnswer, ThreadStack
from lightning_gpustats._topics import phrases
from lightning_gpustats._util.units import duration, memory, plain, ranges

_MOST_FRAMES = 8
_MOST_GROUPS = 8


def render(answer: Answer) -> str:
    groups = defaultdict[object, list[RankAnswer]](list)
    for rank in answer.ranks:
        training = rank.threads[0] if rank.threads else None
        groups[rank.phase, training and (training.blamed, training.stack[:1])].append(rank)
    smallest_first = sorted(groups.values(), key=len)
    lines = [line for group in smallest_first[:_MOST_GROUPS] for line in _group(group)]
    if rest := [rank.rank for group in smallest_first[_MOST_GROUPS:] for rank in group]:
        lines.append(f"rank {ranges(rest, ', ')}: at other places, which --json shows")
    if silent := set(range(answer.world_size)) - {rank.rank for rank in answer.ranks}:
        lines.append(f"rank {ranges(silent, ', ')}: no answer")
    if len({rank.step for rank in answer.ranks if not rank.still_s}) > 1:
        lines.append("Each rank answered at its own moment, so their steps do not show which is ahead.")
    lines += [_card(card, rank.rank) for rank in answer.ranks for card in rank.gpus]
    return "\n".join(map(plain, lines))


def _group(ranks: list[RankAnswer]) -> list[str]:
    first = ranks[0]
    steps = sorted({rank.step for rank in ranks if rank.step is not None})
    parts = [f"step {steps[0]:,}" if steps else "before its first step"]
    if len(steps) > 1:
        parts[0] += f" to {steps[-1]:,}"
    if first.phase:
        parts.append(f"in {first.phase}")
    if first.still_s:
        parts.append(f"no progress for {duration(first.still_s)}")
    lines = [f"rank {ranges([rank.rank for rank in ranks], ', ')}: {', '.join(parts)}"]
    for thread in first.threads[:1]:
        lines += _stack(thread)
    for thread in first.threads[1:]:
        lines.append(f"  {thread.thread or 'a thread'}: {phrases.place(thread.blamed or thread.stack[0])}")
    return lines


def _stack(thread: ThreadStack) -> list[str]:
    """Words a thread's stack, innermost first. The user's own line is always shown, and is marked."""
    shown = list(thread.stack[:_MOST_FRAMES])
    lines = [f"  {'>' if place == thread.blamed else ' '} {phrases.place(place)}" for place in shown]
    if len(thread.stack) > len(shown):
        lines.append("    ...")
    if thread.blamed and thread.blamed not in shown:
        lines.append(f"  > {phrases.place(thread.blamed)}")
    return lines


def _card(card: CardNow, rank: int) -> str:
    figures = [
        "" if card.util_pct is None else f"utilization {card.util_pct:.0f}%",
        "" if card.mem_used_mib is None else f"memory {memory(card.mem_used_mib)}",
    ]
    return f"{card.uuid[:12]} of rank {rank}: {', '.join(filter(None, figures)) or 'no readings'}"
