"""Why one run's step is slower than another's."""

from dataclasses import dataclass

from lightning_gpustats._analysis import account
from lightning_gpustats._base.units import count
from lightning_gpustats._records.phases import COMPUTE
from lightning_gpustats._records.summary import PHASES, Setting, Summary

_UNFINISHED = {
    "failed": "failed",
    "interrupted": "was interrupted",
    "running": "is still running, or was killed",
}
_BETWEEN_STEPS = ("validation", "checkpoint")
# The phases that each setting can move. Among those that explain as much, the earlier is the likelier.
_EFFECTS = {
    "accelerator": (*COMPUTE, "transfer"),
    "num_workers": ("data",),
    "gpu": COMPUTE,
    "batch_size": (*COMPUTE, "data", "transfer"),
    "accumulate_grad_batches": ("forward", "backward", "data", "transfer"),
    "detect_anomaly": COMPUTE,
    "precision": COMPUTE,
    "torch_threads": COMPUTE,
    "cpu_cores": (*COMPUTE, "data"),
    "compiled": COMPUTE,
    "world_size": ("backward", "rank_wait"),
    "nodes": ("backward", "rank_wait"),
    "strategy": (*COMPUTE, "rank_wait"),
    "persistent_workers": ("data",),
    "prefetch_factor": ("data",),
    "reload_dataloaders_every_n_epochs": ("data",),
    "pin_memory": ("transfer",),
    "matmul_precision": COMPUTE,
    "deterministic": COMPUTE,
    "cudnn_benchmark": COMPUTE,
    "callbacks": ("other",),
    "loggers": ("other",),
    "log_every_n_steps": ("other",),
    "profiler": (*COMPUTE, "other"),
    "torch": COMPUTE,
    "val_check_interval": ("validation",),
    "check_val_every_n_epoch": ("validation",),
    "limit_val_batches": ("validation",),
    "checkpoint_every_n_train_steps": ("checkpoint",),
    "checkpoint_every_n_epochs": ("checkpoint",),
}


class NotComparable(Exception):
    """The message is one line for the user."""


@dataclass(frozen=True)
class TimeChange:
    name: str
    a_ms: float
    b_ms: float
    change_ms: float


@dataclass(frozen=True)
class RateChange:
    name: str
    a: float
    b: float
    change_pct: float


@dataclass(frozen=True)
class SettingChange:
    name: str
    a: Setting
    b: Setting
    may_explain: tuple[str, ...]


@dataclass(frozen=True)
class Comparison:
    a_step_ms: float
    b_step_ms: float
    change_pct: float
    phases: tuple[TimeChange, ...]
    between_steps: tuple[TimeChange, ...]
    """Spread over the steps, and no part of the step time."""
    settings: tuple[SettingChange, ...]
    caveats: tuple[str, ...]
    rates: tuple[RateChange, ...]
    """Samples and tokens a second, where both runs have them."""


def compare(a: Summary, b: Summary) -> Comparison:
    a_ms, b_ms = _per_step(a, "A"), _per_step(b, "B")
    a_step, b_step = (sum(times[phase] for phase in PHASES) for times in (a_ms, b_ms))
    changes = {name: TimeChange(name, a_ms[name], b_ms[name], b_ms[name] - a_ms[name]) for name in a_ms}
    ranked = sorted(changes.values(), key=lambda change: -abs(change.change_ms))
    noticeable = max(0.1 * abs(ranked[0].change_ms), 0.02 * a_step)
    moved = [change.name for change in ranked if abs(change.change_ms) >= noticeable]

    def likelihood(setting: SettingChange) -> tuple[float, int]:
        explained = sum(abs(changes[name].change_ms) for name in setting.may_explain)
        return -explained, list(_EFFECTS).index(setting.name) if explained else 0

    settings = [
        SettingChange(name, *values, tuple(phase for phase in moved if phase in _EFFECTS.get(name, ())))
        for name in {**a.settings, **b.settings}
        if (values := (a.settings.get(name), b.settings.get(name)))[0] != values[1]
    ]
    caveats = [f"A is a {a.stage} run and B a {b.stage} run."] if a.stage != b.stage else []
    caveats += [*_caveats(a, "A"), *_caveats(b, "B")]
    return Comparison(
        a_step_ms=a_step,
        b_step_ms=b_step,
        change_pct=100 * (b_step / a_step - 1),
        phases=tuple(change for change in ranked if change.name in PHASES),
        between_steps=tuple(changes[name] for name in _BETWEEN_STEPS),
        settings=tuple(sorted(settings, key=likelihood)),
        caveats=tuple(caveats),
        rates=_rates(a, b),
    )


def _rates(a: Summary, b: Summary) -> tuple[RateChange, ...]:
    each = " a rank" if any(len(run.ranks) > 1 or run.missing_ranks for run in (a, b)) else ""
    pairs = {
        f"Samples/s{each}": [run.rank_zero.samples_per_s for run in (a, b)],
        f"Tokens/s{each}": [run.rank_zero.throughput.tokens_per_s for run in (a, b)],
        "Tokens/s in all": [run.job_tokens_per_s if each else None for run in (a, b)],
    }
    return tuple(RateChange(name, x, y, 100 * (y / x - 1)) for name, (x, y) in pairs.items() if x and y)


def _caveats(run: Summary, name: str) -> list[str]:
    caveats = []
    if run.status in _UNFINISHED:
        error = f" ({run.rank_zero.error})" if run.rank_zero.error else ""
        caveats.append(
            f"{name} {_UNFINISHED[run.status]}{error}: its figures cover {count(run.steps, 'step')}."
        )
    steps = run.rank_zero.steady_steps if run.ranks else run.steps
    if not (account.has_enough_steps(run) if run.ranks else steps >= account.MIN_BATCHES):
        caveats.append(f"{name} has only {count(steps, 'steady step')}, too few to rely on.")
    elif run.verdict.startswith("not enough"):
        caveats.append(f"{name}: {run.verdict}.")
    return caveats


def _per_step(run: Summary, name: str) -> dict[str, float]:
    times = {line: 1000 * run.budget_s.get(line, 0.0) / max(run.steps, 1) for line in PHASES + _BETWEEN_STEPS}
    if run.ranks:  # Without them, the budget is all that the file tells.
        times.update({phase: run.rank_zero.phases_ms.get(phase, 0.0) for phase in PHASES})
    if run.steps < 1 or sum(times[phase] for phase in PHASES) < 1e-6:
        raise NotComparable(f"cannot compare: run {name} has no steady steps")
    return times
