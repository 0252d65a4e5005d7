"""Says how two sides of a program differ."""

import difflib
import re
from collections import defaultdict

SHOWN_LINES = 8
TORCH_LOG_STAMP = re.compile(r"^[DIWE]\d{4} [\d:.]+ \d+ ", re.MULTILINE)
"""The date, time and process id with which torch begins a line."""
PROFILERS_LINE = re.compile(
    r"^((USDT|STAGE):|ERROR:.* (gpuGetDeviceCount failed|same thread as registerClient)).*\n", re.MULTILINE
)
"""torch's profiler prints these as it starts and stops, which `trace_steps` asks it to."""
WORKERS_LAST_LINE = "terminate called without an active exception\n"
"""A spawned worker of torch's prints it now and then as it ends, without the monitor too."""


def differences(first, second):
    """By topic, the first lines in which the results differ. Lines of `first` begin with "-"."""
    if first.exit != second.exit:
        return {"the process": f"-{first.exit}\n+{second.exit}\n{second.stderr[-4000:]}"}
    first_topics = by_topic(first)
    second_topics = by_topic(second)
    found = {
        topic: first_difference(first_topics[topic], second_topics[topic])
        for topic in sorted(first_topics.keys() | second_topics.keys())
        if first_topics[topic] != second_topics[topic]
    }
    if not found and first.entries != second.entries:
        found["order"] = first_difference(in_order(first), in_order(second))
    return found


def by_topic(result):
    stderr = PROFILERS_LINE.sub("", result.stderr).replace(WORKERS_LAST_LINE, "")
    topics = defaultdict(list, stderr=TORCH_LOG_STAMP.sub("", stderr).splitlines())
    for topic, text in result.entries:
        topics[topic].append(text)
    return topics


def in_order(result):
    return [f"{topic}: {text}" for topic, text in result.entries]


def first_difference(first, second):
    lines = list(difflib.unified_diff(first, second, n=1, lineterm=""))
    without_heading = lines[3:]
    return "\n".join(line[:300] for line in without_heading[:SHOWN_LINES])


def as_text(found):
    return "\n".join(f"== {topic}\n{lines}" for topic, lines in found.items())
