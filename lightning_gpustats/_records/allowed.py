"""The one list of the text that may be stored. Any text of the user's may hold a secret.

All evidence passes through `only_allowed` on its way into a report, and findings are made from that alone.
Text in a field that is not listed here is left out.
"""

import dataclasses
import re
from collections.abc import Callable
from typing import Any

from lightning_gpustats._util.urls import without_secrets

Check = Callable[[str], str | None]
"""Returns what may be stored of a text, or None for nothing."""


def _matching(pattern: str) -> Check:
    matches = re.compile(pattern, re.ASCII).fullmatch
    return lambda text: text if matches(text) else None


_PIECE = re.compile(r"\d+|[A-Z]?[^\W\d_A-Z]+|[A-Z]+")
_SEPARATORS = re.compile(r"[-_./ ]+|@(?=\w{1,3}$)")
_LONGEST_NAME = 120


def _is_word(word: str) -> bool:
    """Tells whether it is a plain word, as "seq2seq" or "maxPositionEmbeddings" is.

    A token or a hash is long, and keeps changing its kind.
    """
    pieces = _PIECE.findall(word)
    if "".join(pieces) != word or any(piece.isdigit() and len(piece) > 6 for piece in pieces):
        return False
    if len(word) <= 16 and len(pieces) <= 4:
        return True
    return word.isalpha() and all(2 <= len(piece) <= 20 and not piece.isupper() for piece in pieces)


def _words(text: str) -> str | None:
    return text if len(text) <= _LONGEST_NAME and all(map(_is_word, _SEPARATORS.split(text))) else None


def _thread_name(text: str) -> str | None:
    return text if re.fullmatch(r"Thread-\d+(?: \([\w<>]+\))?", text) else _words(text)


_version = _matching(r"(?:ROCm )?\d[\w.+-]{0,40}")
_run_id = _matching(r"[\w.-]{0,64}(?:/[\w.-]{1,64})?")
_fingerprint = _matching(r"[0-9a-f]{12}")
_CARD = r" *(?:-?\d{1,3}|(?:MIG-|GPU-)+[0-9a-f/-]{1,48}|all|none|NoDevFiles)? *"

_TEXT_SETTINGS: dict[str, Check] = {
    **dict.fromkeys(("callbacks", "loggers", "strategy", "profiler", "ddp_comm_hook"), without_secrets),
    **dict.fromkeys(("gpu", "torch_architectures", "backend"), without_secrets),
    **dict.fromkeys(("cpu", "model", "optimizer", "sampler"), without_secrets),
    **dict.fromkeys(("attention", "packing_strategy"), _words),
    "git_commit": _matching(r"[0-9a-f]{12}"),
    **dict.fromkeys(("accelerator", "gpu_collectives", "precision", "matmul_precision"), _words),
    **dict.fromkeys(("optim", "eval_strategy", "save_strategy", "train_sampling_strategy"), _words),
    **dict.fromkeys(("python", "torch", "torch_cuda", "lightning", "transformers"), _version),
    **dict.fromkeys(("driver", "driver_cuda"), _version),
    **dict.fromkeys(("devices", "cpu_affinity", "val_check_interval"), _matching(r"[\d,:. -]*")),
    "cuda_visible_devices": _matching(rf"{_CARD}(?:,{_CARD})*"),
}
"""Every other setting may only be a number or a boolean."""

# Each is a form of torch.compile's reason for compiling again, and what is kept of it.
_PLAIN_KEY = r"\[(?:\d{1,3}|'[a-z_]{1,24}')\]"
_VARIABLE = rf"(?P<name>[A-Za-z_](?:[\w.]|{_PLAIN_KEY}){{0,80}})(?P<item>\[)?"
_CALLS = r"(?:list|hasattr|dict\.keys|___check_\w+_id)\("
_AFTER_A_VARIABLE = r"(?(item)|(?:[,)']|$| (?:[<>]|[<>=!]=|is|in) ))"
_REASONS = (
    (
        rf"tensor '{_VARIABLE}.*' (?P<rest>(size|stride) mismatch at index \d+\. expected \d+, actual \d+)",
        "tensor '{}' {}",
    ),
    (
        rf"tensor '{_VARIABLE}.*' (?P<rest>(dtype|rank|requires_grad|dispatch key set) mismatch)",
        "tensor '{}' {}",
    ),
    (rf"(?:\d+ [<>=!]+ )?{_VARIABLE}.*?(?P<rest>size|stride)\(\)", "the {1} of {0} changed"),
    (r"GLOBAL_STATE changed: (?P<name>[a-z_0-9]{1,40})", "the global setting {}"),
    (rf"len\({_VARIABLE}", "the length of {} changed"),
    (rf"(?:___check_type_id\(|expected type of '){_VARIABLE}", "{} has another type"),
    (rf"(?:KeyError on |not )?(?:{_CALLS})*{_VARIABLE}{_AFTER_A_VARIABLE}", "{} changed"),
)


def _compile_reason(text: str) -> str | None:
    """Returns the variable and the kind of change, without the keys, values and source that torch quotes."""
    guard = re.sub(r"^[\d/_]+: ", "", text.partition("\n")[0].partition("  #")[0]).strip()
    guard = re.sub(r"\b[LG]\['(\w+)'\]", r"\1", guard)
    guard = re.sub(r"\._modules\['(\w+)'\]", r".\1", guard)
    for form, kept in _REASONS:
        if match := re.match(form, guard):
            parts = match.groupdict()
            name = parts["name"].removesuffix(".") + ("[...]" if parts.get("item") else "")
            return kept.format(name, parts.get("rest"))
    return None


_OUR_LABELS = (
    "phase",
    "peak_phase",
    "clock",
    "kind",
    "line",
    "doing",
    "call",
    "code",
    "verdict",
    "out_of_memory",
    "debug_modes",
    "events",
)
_KEYED_BY_OUR_LABELS = (
    *("phases_ms", "leads_ms", "host_phases_ms", "covered_phases_ms"),
    *("waits_ms", "rank_waits_ms", "fsdp_waits_ms", "idle_by_cause_ms"),
    *("allocator_mib", "gpu_was_busy", "resources"),
)
_LISTS_OF_RANKS = ("ranks", "batches")
_FROM_TORCH = ("operation", "operations", "dtype", "peak_dtype")
_FROM_THE_MACHINE = (
    *("gpu", "gpus", "gpu_name", "machine_gpus", "capability", "uuid", "board", "throttling"),
    *("host", "process_mib"),
)
OURS = frozenset((*_OUR_LABELS, *_KEYED_BY_OUR_LABELS, *_LISTS_OF_RANKS, *_FROM_TORCH, *_FROM_THE_MACHINE))
"""The fields whose text is never the user's."""
NAMES = (
    *("file", "function", "name", "type", "scope", "contents", "package", "graph_owner", "unfused_optimizer"),
    "head_name",
    *("label", "activity", "seconds", "other_s", "stalled_s", "stall_counts", "collectives", "sections_ms"),
    *("gil_waits_s", "gained_by_kind", "gained_by_phase"),
    *("metric_options", "evidence", "advice", "seen", "not_measured"),
)
"""Those that hold names of files, functions, classes, modules, variables and sections."""
CHECKS: dict[str, Check] = {
    **dict.fromkeys(NAMES, without_secrets),
    "reason": _compile_reason,
    "thread": _thread_name,
    "id": _run_id,
    "tracker_runs": _run_id,
    "fingerprints": _fingerprint,
    "fingerprint_key_id": _fingerprint,
}


def only_allowed(field: str, value: Any) -> Any:
    """Returns a field's value with only the text that may be stored. Text that may not becomes empty."""
    if isinstance(value, str):
        return value if field in OURS else CHECKS.get(field, _nothing)(value) or ""
    if field == "settings":
        return _allowed_settings(value)
    if field == "fingerprints":
        return _allowed_fingerprints(value)
    if field == "timeline":  # It is long, and its only text is the monitor's own labels.
        return value
    if isinstance(value, tuple):
        return tuple(only_allowed(field, item) for item in value)
    if isinstance(value, dict):
        return {only_allowed(field, key): only_allowed(field, item) for key, item in value.items()}
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return type(value)(**{name: only_allowed(name, item) for name, item in vars(value).items()})
    return value


def _nothing(text: str) -> None:
    return None


def _allowed_fingerprints(fingerprints: dict[str, str]) -> dict[str, str]:
    kept = {}
    hidden = 0
    for name, fingerprint in fingerprints.items():
        hidden += _words(name) is None
        kept[_words(name) or f"hparams.(name of text left out {hidden})"] = _fingerprint(fingerprint) or ""
    return kept


def _allowed_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """Returns the settings that may be stored.

    A hyperparameter's name holds the keys of the user's dicts. Its number is kept, so that runs differ.
    """
    kept = {}
    hidden = 0
    for name, value in settings.items():
        is_shown = _words(name) is not None
        hidden += not is_shown
        shown_value = _TEXT_SETTINGS.get(name, _nothing)(value) if isinstance(value, str) else value
        kept[name if is_shown else f"hparams.(name left out {hidden})"] = shown_value
    return kept
