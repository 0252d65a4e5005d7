"""Every rule, in the order in which it is asked."""

from lightning_gpustats._account.claims import Claim, Inconclusive, Message
from lightning_gpustats._topics.endings import rules as endings
from lightning_gpustats._topics.gpu import fault_rules, idle_rules
from lightning_gpustats._topics.gpu import rules as gpu
from lightning_gpustats._topics.hangs import rules as hangs
from lightning_gpustats._topics.host import rules as host
from lightning_gpustats._topics.loading import rules as loading
from lightning_gpustats._topics.memory import exhaustion_rules, growth_rules
from lightning_gpustats._topics.modules import rules as modules
from lightning_gpustats._topics.pauses import rules as pauses
from lightning_gpustats._topics.ranks import rules as ranks
from lightning_gpustats._topics.ranks import straggler_rules
from lightning_gpustats._topics.resources import rules as resources
from lightning_gpustats._topics.rule import Rule
from lightning_gpustats._topics.stacks import rules as stacks
from lightning_gpustats._topics.steps import rules as steps
from lightning_gpustats._topics.steps import slowdown_rules, stall_rules
from lightning_gpustats._topics.throughput import padding_rules
from lightning_gpustats._topics.throughput import rules as throughput

FAULTS: tuple[tuple[str, Rule[Claim]], ...] = (
    ("out_of_memory", exhaustion_rules.out_of_memory),
    ("gpu_unsupported", fault_rules.gpu_unsupported),
    ("gpu_fault", fault_rules.gpu_lost),
    ("hang", hangs.hang),
    ("gpu_fault", fault_rules.ecc_errors),
    ("open_files", resources.files_ran_out),
    ("nan_loss", resources.nan_loss),
    ("crash", endings.crash),
    ("gpu_not_used", fault_rules.gpu_not_used),
    ("memory_growth", growth_rules.memory_growth),
    ("open_files", resources.files_climb),
    ("thermal_throttling", fault_rules.thermal_throttling),
    ("gpu_shared", fault_rules.gpu_shared),
    ("power_throttling", fault_rules.power_throttling),
    ("debug_mode", pauses.debug_mode),
)
"""They outrank any loss of time, and the gravest comes first."""

CONSEQUENCES: tuple[tuple[str, Rule[Claim]], ...] = (("unsaved_progress", endings.unsaved_progress),)
"""They follow from how the run ended, and say nothing of how it ran. So they come last."""

UNEXPLAINED = ""
"""In place of a code, for a rule that only ever sets time aside."""

LOSSES: tuple[tuple[str, Rule[Claim | Inconclusive]], ...] = (
    # Warm-up, which lies beside the account.
    ("recompiling", pauses.recompiling),
    ("slow_start", steps.slow_start),
    # Causes that can hide in any phase.
    ("cpu_contention", resources.cpu_contention),
    ("gil_contention", pauses.gil_contention),
    ("garbage_collection", pauses.garbage_collection),
    ("metrics_heavy", stacks.metrics_heavy),
    ("stalls", stall_rules.stalls),
    ("straggler", straggler_rules.straggler),
    ("slowdown", slowdown_rules.slowdown),
    # Waiting for other ranks.
    (UNEXPLAINED, ranks.waits_for_unheard_ranks),
    (UNEXPLAINED, ranks.waits_on_a_crowded_host),
    ("communication_bound", ranks.communication_bound),
    ("uneven_ranks", ranks.uneven_ranks),
    (UNEXPLAINED, ranks.rest_of_communication_hook),
    (UNEXPLAINED, ranks.rest_of_metrics),
    (UNEXPLAINED, ranks.waits_inside_other_phases),
    # Each phase that is not the model's.
    (UNEXPLAINED, loading.starved_loader),
    ("input_bound", loading.input_bound),
    ("transfer_bound", loading.transfer_bound),
    ("callback_heavy", steps.callback_heavy),
    ("validation_heavy", loading.validation_heavy),
    ("checkpoint_heavy", steps.checkpoint_heavy),
    # Inside the step: first the time in which no operation runs, and then the operations that are waste.
    ("slow_module", modules.loop_in_a_module),
    ("host_work", stacks.host_work),
    (UNEXPLAINED, stacks.work_outside_modules),
    ("gpu_underused", idle_rules.gpu_underused),
    (UNEXPLAINED, idle_rules.unproven_gpu_work),
    (UNEXPLAINED, resources.time_among_crowded_threads),
    ("slow_module", modules.wasteful_module),
    ("padding_heavy", padding_rules.padding_heavy),
    (UNEXPLAINED, steps.outside_every_phase),
)
"""Each gets the time that those before it have left. The rest of the model's phases is its own work."""

CURED_AT_THEIR_LINE = (
    "stalls",
    "slowdown",
    "input_bound",
    "callback_heavy",
    "validation_heavy",
    "checkpoint_heavy",
    "host_work",
    "gpu_underused",
)
"""These losses are their lines' own work. Under any other, a line may just be where the delay showed."""

WHILE_IT_RUNS: tuple[Rule[Inconclusive], ...] = (hangs.standing_still,)
"""These replace any verdict that has no finding."""
AGAINST_ANY_VERDICT: tuple[Rule[Inconclusive], ...] = (
    steps.untimed,
    steps.no_batch_seen,
    steps.too_few_steps,
)
AGAINST_HEALTH: tuple[Rule[Inconclusive], ...] = (
    ranks.ranks_were_not_heard,
    ranks.loaders_stall,
    ranks.ranks_meet_inside_a_phase,
    gpu.low_utilization,
    resources.waited_for_a_core,
    stacks.stacks_were_off,
)

HINTS: tuple[tuple[str, Rule[Message]], ...] = (
    ("data_parallel", host.data_parallel),
    ("gloo_between_gpus", host.gloo_between_gpus),
    ("unused_gpus", host.unused_gpus),
    ("fp32_on_tensor_cores", throughput.fp32_on_tensor_cores),
    ("unfused_optimizer", throughput.unfused_optimizer),
    ("small_validation_batch", host.small_validation_batch),
    ("memory_unused", throughput.memory_unused),
)
"""What is worth trying in a run that may be healthy."""

NOT_MEASURED: tuple[Rule[str], ...] = (
    steps.queued_steps,
    gpu.steady_utilization,
    ranks.wait_in_backward,
    steps.uncounted_samples,
    gpu.other_processes,
)
"""What the report lacks, where only the whole job's figures show that."""

PAST_HANGS = hangs.past_hangs
"""They were warned of, though no rule found them."""

URGENT: frozenset[Rule[Claim | Inconclusive]] = frozenset(
    (
        fault_rules.gpu_unsupported,
        fault_rules.ecc_errors,
        fault_rules.gpu_not_used,
        growth_rules.memory_growth,
        resources.files_ran_out,
        resources.files_climb,
        resources.nan_loss,
        fault_rules.thermal_throttling,
        slowdown_rules.slowdown,
    )
)
"""Their findings are worth a warning while the run goes on. A lost card's own rank has warned of it."""
