"""What to say of whatever holds growing memory, and what to do about it."""

from lightning_gpustats._account.claims import Message
from lightning_gpustats._records.labels import VALIDATION
from lightning_gpustats._records.memory import Owner
from lightning_gpustats._util.units import count

NO_HOLDER = Message(
    " No Python object was seen to grow with it.",
    "Run a native memory profiler, such as memray: it may lie in a C library or in the allocator.",
)
NO_HOLDER_ON_GPU = Message(
    NO_HOLDER.evidence, "Take a snapshot with torch.cuda.memory, to see which line allocates it."
)

_NOUNS = {"Tensor": "tensor", "ndarray": "array", "dict": "dict", "list": "list", "tuple": "tuple"}


def named(owner: Owner) -> str:
    return f"{owner.name} ({owner.scope})" if owner.scope else owner.name


def items_of(owner: Owner) -> str:
    """Words what it holds, as in "60 tensors", or "60 Figure objects"."""
    noun = _NOUNS.get(owner.contents) or (f"{owner.contents} object" if owner.contents else "item")
    return count(owner.items, noun)


def about(owner: Owner, phase: str | None) -> Message:
    """Words who holds the memory. The evidence begins with a space."""
    name = owner.name
    if owner.kind == "graph":
        variable = name.partition(" ")[0]
        return Message(
            f" The autograd graph of {name} keeps growing.", f"Call .detach() on {variable} after each step."
        )
    if owner.kind == "metric":
        return Message(
            f" The state of the metric {named(owner)} keeps growing.",
            f"Call {name}.reset() after each epoch, or use a metric of fixed size (thresholds=).",
        )
    if owner.kind == "cycle":
        return Message(
            f" The itertools.cycle in the variable {named(owner)} has saved {items_of(owner)}, "
            "to repeat them.",
            "Replace itertools.cycle(loader) by a generator function: `while True: yield from loader`.",
        )
    if owner.kind == "cache":
        return Message(
            f" The cache of the function {named(owner)} has grown to {items_of(owner)}.",
            f"Give {name} a small maxsize, with functools.lru_cache.",
        )
    if owner.kind == "tensor":
        evidence = f" The tensor, array or buffer {named(owner)} keeps growing."
    else:
        evidence = f" The {owner.kind} {named(owner)} has grown to {items_of(owner)}"
        evidence += ", which still hold their graph." if owner.holds_graph else ", with no graph."
    return Message(evidence, cure_for(owner, phase))


def cure_for(owner: Owner, phase: str | None) -> str:
    name = owner.name
    if owner.contents.startswith("Figure"):
        return "Close each figure once it is logged, with plt.close(figure)."
    if owner.contents == "_WorkItem":
        return "Limit the tasks that wait in the executor: skip new ones, or wait for the earlier ones."
    if name.endswith("_hooks"):
        return "Register that hook once, or call .remove() on the handle that each registration returns."
    if owner.package == "transformers" and name.startswith("all_preds"):
        return "Shrink the logits before they are gathered, with preprocess_logits_for_metrics."
    if owner.holds_graph:
        return f"Put .item() or .detach() values in {name}."
    if owner.holds_views:
        return f"Call .clone() on what goes into {name}: each is a view that keeps a far larger tensor alive."
    if phase == VALIDATION and owner.scope.startswith("a local"):
        return f"Keep less of each batch in {name}, such as only its predictions."
    when = "validation" if phase == VALIDATION else "epoch"
    return f"Clear {name} after each {when}, or keep less in it."
