"""The statistics of torch's caching allocator. The stand-in allocates nothing, so tests set the figures."""

MIB = 2**20


def statistics(allocated_mib, reserved_mib, peak_mib, reserved_peak_mib):
    """As many as the real allocator has, for the benchmark's sake."""
    kinds = ("allocation", "segment", "active", "inactive_split", "active_bytes", "inactive_split_bytes")
    singles = ("alloc_retries", "ooms", "sync_all_streams", "device_alloc", "device_free")
    return {
        **{kind: _pools() for kind in (*kinds, "requested_bytes")},
        **{f"num_{name}": 0 for name in singles},
        **{f"oversize_{name}": _pools()["all"] for name in ("allocations", "segments")},
        "max_split_size": -1,
        "allocated_bytes": _pools(allocated_mib, peak_mib),
        "reserved_bytes": _pools(reserved_mib, max(reserved_mib, reserved_peak_mib)),
    }


def _pools(current_mib=0, peak_mib=0):
    values = {"current": current_mib * MIB, "peak": peak_mib * MIB, "allocated": 0, "freed": 0}
    return {pool: dict(values) for pool in ("all", "small_pool", "large_pool")}
