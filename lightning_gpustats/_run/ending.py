"""What an exception says about how a run ended."""

import torch


def status(error: BaseException | None) -> str:
    if error is None:
        return "finished"
    # Lightning's SIGTERMException is a SystemExit, and Ray Tune pauses a trial with one.
    return "interrupted" if isinstance(error, KeyboardInterrupt | SystemExit) else "failed"


def exhausted_memory(error: BaseException | None) -> str | None:
    """Whose memory ran out, "gpu" or "host", where the error is for want of it."""
    text = str(error) if isinstance(error, RuntimeError) else ""
    if isinstance(error, MemoryError) or "DefaultCPUAllocator" in text:
        return "host"
    signs = ("CUDA out of memory", "CUDA error: out of memory", "CUBLAS_STATUS_ALLOC_FAILED")
    if isinstance(error, torch.cuda.OutOfMemoryError) or any(sign in text for sign in signs):
        return "gpu"
    return None
