import argparse

from benchmarks.diagnosis.scoring import CASES, run

parser = argparse.ArgumentParser("python -m benchmarks.diagnosis")
parser.add_argument("--only", nargs="+", choices=CASES, default=(), metavar="NAME")
parser.add_argument("--verbose", action="store_true", help="print the findings of cases that pass too")
options = parser.parse_args()
run(options.only, options.verbose)
