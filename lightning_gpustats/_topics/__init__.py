"""One folder for each subject. No topic imports another: they meet in the records.

In a topic's folder, `collect.py` lists the collectors that gather its evidence, and the files whose names end
in `rules.py` hold its findings, each beside its words. `order.py` lists the rules. The other files beside
the folders are shared by all.
"""

TOPICS = (
    *("profiling", "host", "throughput", "steps", "memory", "pauses", "gpu"),
    *("modules", "ranks", "loading", "stacks", "hangs", "endings", "asking", "resources"),
)
"""Their collectors are called in this order, and stopped in the reverse.

The timeline needs the tokens, and all need the spare files that the resources give back as they stop.
"""
