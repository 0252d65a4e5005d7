import argparse
import tempfile
from pathlib import Path

from benchmarks import footprint, overhead, rig, scale

PARTS = ("peers", "driver", "scale", "start-up", "memory")


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--turns", type=int, default=750, help="log intervals for each variant")
    parser.add_argument("--no-traceml", action="store_true", help="do not install and run TraceML")
    options = parser.parse_args()
    rig.be_quiet()
    with tempfile.TemporaryDirectory() as folder:
        driver = rig.use_gpu(Path(folder))
        print(rig.describe(driver))
        if "peers" in options.only:
            overhead.against_peers(options.turns, with_traceml=not options.no_traceml)
        if "driver" in options.only and driver:  # A real driver cannot be slowed.
            overhead.against_a_slow_driver(driver, options.turns)
        if "scale" in options.only:
            scale.run()
    if "start-up" in options.only:
        footprint.start_up()
    if "memory" in options.only:
        footprint.memory()


if __name__ == "__main__":
    main()
