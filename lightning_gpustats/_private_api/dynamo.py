"""torch.compile, which has no public way to tell what it compiled, or to skip one frame."""

import sys
from collections.abc import Callable, Sequence
from importlib import import_module
from types import CodeType
from typing import Any, NamedTuple

from lightning_gpustats._private_api.access import private

_RECOMPILES = "torch.compile's work"
_ENTERING = ("SETUP_WITH", "BEFORE_WITH", "LOAD_SPECIAL")
"""The instructions that begin a `with`, by Python's release. The last comes after a COPY."""
_HANDING_ON = ("JUMP_FORWARD", "RETURN_VALUE")
"""As in `with section(name) if is_on else other:`, and in a helper that makes a section."""


def _utils() -> Any:
    """Returns Dynamo's module of utilities.

    None for a user who has not imported Dynamo. We never import it just to read it.
    """
    return sys.modules.get("torch._dynamo.utils")


class Compilation(NamedTuple):
    """One attempt to compile a frame."""

    frame: str
    """The same for all attempts on one function."""
    is_repeat: bool
    file: str
    line: int
    function: str
    seconds: float
    reason: str
    """Why it was compiled again."""
    failure: str


@private(costs=_RECOMPILES, otherwise=())
def compilation_log() -> Sequence[object] | None:
    """Returns the live list that gains an opaque entry with each attempt. None until Dynamo is imported."""
    utils = _utils()
    return utils and utils._compilation_metrics  # type: ignore[no-any-return]


@private(costs=_RECOMPILES, otherwise=())
def compilations_since(latest: object) -> list[Compilation]:
    """Returns those after this entry of `compilation_log`."""
    log = list(_utils()._compilation_metrics)
    start = next((place + 1 for place, entry in enumerate(log) if entry is latest), 0)
    found = []
    for entry in log[start:]:
        frame, _, attempt = str(entry.compile_id).rpartition("/")
        compilation = Compilation(
            frame=frame,
            is_repeat=attempt.partition("_")[0] != "0",
            file=entry.co_filename or "",
            line=entry.co_firstlineno or 0,
            function=entry.co_name or "",
            seconds=entry.entire_frame_compile_time_s or 0.0,
            reason=getattr(entry, "recompile_reason", None) or "",  # torch 2.5 does not tell.
            failure=str(entry.fail_reason),
        )
        found.append(compilation)
    return found


@private(costs=_RECOMPILES, otherwise=None)
def limit_that_was_met() -> int | None:
    """Returns the limit on recompiles, under an older torch that only counts that some function met it."""
    utils = _utils()
    was_met = "cache_size_limit reached" in utils.counters.get("unimplemented", ())
    return int(utils.config.cache_size_limit) if was_met else None


@private(costs="what happens inside compiled code", otherwise=None)
def compiled_graphs() -> int:
    """Returns a count that grows whenever torch.compile builds a graph."""
    utils = _utils()
    stats = utils and utils.counters.get("stats")
    return int(stats.get("unique_graphs", 0)) if stats else 0


@private(costs="FLOPs in compiled code", otherwise=("compiled code",))
def generated_products() -> list[str]:
    """Names for the matrix products that Inductor launches itself, so that no operator shows them."""
    utils = _utils()
    if utils and utils.counters.get("inductor", {}).get("select_algorithm_autotune"):
        return ["torch.compile's autotuned kernels"]
    codecache = sys.modules.get("torch._inductor.codecache")
    modules = codecache.PyCodeCache.modules if codecache else ()
    return [name for module in modules for name in vars(module) if "triton_tem_" in name]


@private(costs="phases inside compiled code", otherwise=None)
def never_compile(code: CodeType) -> None:
    """Has Dynamo skip this code, but no callee. After a graph break it compiles each frame that it meets.

    The public `torch.compiler.disable` would add a graph break, and leave the callees uncompiled.
    """
    frames = import_module("torch._C._dynamo.eval_frame")  # To import Dynamo itself takes a second or two.
    if hasattr(frames, "skip_code"):  # Before torch 2.7.
        frames.skip_code(code)
    else:
        actions = frames._FrameAction
        frames.set_code_exec_strategy(code, frames._FrameExecStrategy(actions.SKIP, actions.DEFAULT))


@private(costs=None, otherwise=None)
def compiler_switch() -> Callable[[object], object]:
    """Returns a function that sets this thread's compiler, or None for none, and returns the one before.

    It does what `torch.compiler.disable` does, at a fraction of the cost.
    """
    switch: Callable[[object], object] = import_module("torch._C._dynamo.eval_frame").set_eval_frame
    return switch


def original_of(module: Any) -> Any:
    """Returns the module that `torch.compile` has wrapped, or the module itself."""
    layers = vars(module).get("_modules")
    return layers.get("_orig_mod", module) if isinstance(layers, dict) else module


def is_compiled(module: Any) -> bool:
    own = vars(module)
    forward = own.get("forward") or getattr(type(module), "forward", None)
    has_compiled_forward = hasattr(forward, "_torchdynamo_orig_callable") and not hasattr(
        forward, "_torchdynamo_disable"
    )
    return original_of(module) is not module or bool(own.get("_compiled_call_impl")) or has_compiled_forward


_FRAMES_OF_MODULES = ("forward", "inner", "_call_impl", "torch_dynamo_resume_in_forward")


@private(costs="time by module", otherwise=False)
def compiles_only_modules(has_compiled_modules: bool) -> bool:
    """Tells whether all that has been compiled can be the forward of a compiled module."""
    utils = _utils()
    names = {
        entry.co_name or "" for entry in (utils._compilation_metrics if utils else ()) if entry.graph_op_count
    }
    # torch.compiler.reset() empties this, and leaves the counts.
    if not (compiled_graphs() and sys.modules["torch._dynamo.convert_frame"].input_codes.seen):
        return True
    return has_compiled_modules and all(name.startswith(_FRAMES_OF_MODULES) for name in names)


@private(costs="time by module", otherwise=lambda: None)
def before_compiling(call: Callable[[], object]) -> Callable[[], object]:
    """Has it called whenever Dynamo begins to compile. Returns a function that ends that."""
    if _utils() is None:
        return lambda: None
    handler = sys.modules["torch._dynamo.callback"].callback_handler

    def callback(*details: object) -> None:
        call()

    handler.register_start_callback(callback)
    # torch.compiler.reset() empties the list.
    return lambda: callback in handler.start_callbacks and handler.remove_start_callback(callback)


@private(costs=None, otherwise=True)
def _enters_result_at_once() -> bool:
    converter = sys.modules["torch._dynamo.symbolic_convert"]
    caller = converter.InstructionTranslator.current_tx().output.current_tx.parent
    while caller.f_globals["__name__"].startswith("torch._dynamo"):  # Its own way to make an instance.
        caller = caller.parent
    following = [each.opname for each in caller.instructions[caller.instruction_pointer :][:2]]
    return following[0] in _HANDING_ON or any(name in _ENTERING for name in following)


def is_called_in_with() -> bool:
    """Tells whether the function that Dynamo is inlining was called as in `with function():`."""
    return _enters_result_at_once()


# Dynamo calls it as it traces. torch.compiler.assume_constant_result does the same, but imports Dynamo.
is_called_in_with._dynamo_marked_constant = True  # type: ignore[attr-defined]
