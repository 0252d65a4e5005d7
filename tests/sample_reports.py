"""Summaries built by hand, for the tests of the views. Needs no torch."""

import random
from dataclasses import replace
from pathlib import Path

from lightning_gpustats._outputs import files
from lightning_gpustats._outputs.comparison import compare_repeats
from lightning_gpustats._outputs.summary import Summary
from lightning_gpustats._records.findings import Finding, Hint, Place
from lightning_gpustats._records.hangs import Hang, StuckRanks
from lightning_gpustats._records.host import Job
from lightning_gpustats._records.lineage import Lineage
from lightning_gpustats._records.report import Rank
from lightning_gpustats._records.steps import TimelinePoint
from lightning_gpustats._records.throughput import Throughput

STORED = files.read(str(Path(__file__).parent / "stored" / "gpustats-format-1.json"))
PHASES_MS = {"data": 77.0, "transfer": 2.0, "forward": 10.0, "backward": 19.0, "optimizer": 3.0, "other": 1.0}
HOSTILE = (
    '</style></title>"><img src=x onerror="window.ran=1"><script>window.ran=1</script>\u202e' + "W" * 200
)


def timeline(points=512):
    """An hour, in which the loader grows slower at step 16,000 and the driver is silent for a while."""
    noise = random.Random(0).uniform
    return tuple(
        TimelinePoint(
            time_s=3600 * n / points,
            step=32000 * n // points,
            steps=62,
            phases_ms={
                phase: ms * noise(0.95, 1.05) * (0.5 if phase == "data" and n < points / 2 else 1)
                for phase, ms in PHASES_MS.items()
            },
            stall_ms=400.0 if n % 200 == 0 else 0.0,
            batch_elements=noise(1e6, 2e6),
            util_pct=None if 100 < n < 130 else noise(28, 33) * (1.5 if n < points / 2 else 1),
            mem_used_mib=None if 100 < n < 130 else 9000 + noise(0, 900),
            power_w=None if 100 < n < 130 else noise(300, 340),
            sm_clock_mhz=noise(1900, 1980),
            gpu_processes=1,
            host_mib=2000 + n * noise(1, 1.01),
            events={
                e: 1
                for e, every in (("validation", 50), ("checkpoint", 100), ("stall", 200))
                if n % every == 0
            },
        )
        for n in range(1, points + 1)
    )


def one_gpu():
    rank = replace(
        STORED.rank_zero,
        phases_ms=PHASES_MS,
        steady_steps=31997,
        samples_per_s=571.0,
        step_median_ms=110.0,
        step_p99_ms=131.0,
        step_max_ms=25000.0,
        throughput=Throughput(41200.0, 29.0, 212.0, 21.4, 989.0, "bf16"),
    )
    where = (
        Place("data/images.py", 14, "__getitem__", 0.73, 0, workers=4),
        Place("data/images.py", 11, "__getitem__", 0.19, 0),
    )
    evidence = "The GPU waited for batches for 77 ms of each 112 ms step."
    return replace(
        STORED,
        steps=32000,
        wall_s=3600.0,
        budget_s={"warmup": 30.0, "validation": 140.0, "checkpoint": 70.0}
        | {p: 30 * ms for p, ms in PHASES_MS.items()},
        findings=(
            Finding(
                "input_bound", evidence, "Raise num_workers.", 2310.0, None, "data", None, where, 0.64, 1.92
            ),
            Finding("slowdown", "The step grew from 74 to 112 ms.", "Look at the loader.", 600.0, step=16000),
        ),
        hints=(Hint("padding", "29% of positions are padding.", "Group by length, or pack."),),
        timeline=timeline(),
        ranks=(rank,),
        gpu_hours=1.0,
        cost=3.0,
    )


def many_gpus(world=64):
    """Rank 5 is slow in forward, and the last rank was never heard from."""
    run = one_gpu()

    def rank(n):
        phases = {"data": 3.0, "forward": 70.0 if n == 5 else 30.0 + n % 3, "optimizer": 6.0}
        phases["backward"] = 130 - phases["forward"]
        return replace(
            run.rank_zero,
            rank=n,
            host=f"node-{n // 8}",
            gpu=f"GPU-{n}",
            phases_ms=phases,
            backward_wait_ms=phases["backward"] - 58,
        )

    where = (Place("model.py", 52, "forward", 0.9, 5),)
    return replace(
        run,
        verdict="straggler",
        findings=(
            Finding("straggler", "The others wait for rank 5.", "Check its node.", 900.0, 5, where=where),
        ),
        ranks=tuple(map(rank, range(world - 1))),
        missing_ranks=(world - 1,),
        gpus=tuple(
            replace(run.gpus[0], uuid=f"GPU-{n}", board="", label=f"gpu{n}") for n in range(world - 1)
        ),
        job_tokens_per_s=41200.0 * world,
    )


def hung():
    line = Place("train.py", 88, "training_step")
    groups = (
        StuckRanks("5", 1, "forward", place=line, stack=(line, Place("train.py", 140, "<module>"))),
        StuckRanks("0-4, 6-63", 63, "backward", "waiting for other ranks"),
    )
    finding = Finding(
        "hang", "No progress for 600 s at step 32,000.", "Look at rank 5.", step=32000, where=(line,)
    )
    hang = Hang(600.0, 32000, groups)
    return replace(
        many_gpus(), status="running", wall_s=4200.0, verdict="hang", findings=(finding,), hang=hang
    )


def three_steps():
    verdict = "not enough to tell: 0 steady steps, and 50 are needed"
    ranks, timeline = (Rank(0, first_step_ms=310.0),), (TimelinePoint(0.4, 2, 0),)
    return Summary(
        1,
        "fit",
        "finished",
        3,
        0.4,
        {"warmup": 0.4},
        Lineage(3),
        verdict=verdict,
        ranks=ranks,
        timeline=timeline,
        settings={"accelerator": "cpu"},
    )


def hostile():
    """Markup wherever a user's text can be."""
    run, place = many_gpus(3), Place(HOSTILE, 1, HOSTILE, 0.5)
    named = {HOSTILE: 1.0, "data": 1.0}
    return replace(
        run,
        stage=HOSTILE,
        verdict=HOSTILE,
        run_id=HOSTILE,
        budget_s=named,
        findings=(Finding(HOSTILE, HOSTILE, HOSTILE, step=1, where=(place,)), Finding("hang", "", "")),
        hang=Hang(1.0, 1, (StuckRanks(HOSTILE, 2, HOSTILE, HOSTILE, place, (place,)),)),
        hints=(Hint(HOSTILE, HOSTILE, HOSTILE),),
        timeline=(TimelinePoint(1.0, 1, 1, named, events={HOSTILE: 1}),),
        ranks=tuple(replace(rank, host=HOSTILE, sections_ms=named) for rank in run.ranks),
        settings={HOSTILE: HOSTILE},
        jobs=(Job(HOSTILE, HOSTILE),),
        not_measured=(HOSTILE,),
    )


def compare(a, b):
    return compare_repeats([("A", a)], [("B", b)])
