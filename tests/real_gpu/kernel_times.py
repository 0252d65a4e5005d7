"""The reference for our phases: the kernels that torch.profiler saw."""


def device_us(events):
    """GPU time by phase, from a Chrome trace. A kernel counts once, for the span in which it was launched.

    The profiler's own `device_time_total` can credit one kernel to two events.
    """
    on_gpu = [e for e in events if e.get("cat") in ("kernel", "gpu_memcpy", "gpu_memset")]
    launches = (e for e in events if e.get("cat") in ("cuda_runtime", "cuda_driver"))
    launched_at = {e["args"].get("correlation"): e["ts"] for e in launches}
    on_host = [e for e in events if e.get("cat") in ("cpu_op", "user_annotation")]

    def launched_in(name):
        spans = [(e["ts"], e["ts"] + e["dur"]) for e in on_host if e["name"].startswith(name)]
        times = ((launched_at.get(e["args"]["correlation"], -1), e["dur"]) for e in on_gpu)
        return sum(us for at, us in times if any(start <= at <= end for start, end in spans))

    span_us = max(e["ts"] + e["dur"] for e in on_gpu) - min(e["ts"] for e in on_gpu)
    return {
        "data": span_us - sum(e["dur"] for e in on_gpu),
        "transfer": sum(e["dur"] for e in on_gpu if "HtoD" in e["name"]),
        "forward": launched_in("the model"),
        "backward": launched_in("autograd::engine::evaluate"),
    }
