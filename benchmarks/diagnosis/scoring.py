"""Grades each case by the rule in the package's docstring, and prints the totals."""

import os
import re
import time
from collections import Counter

from benchmarks.diagnosis import blind, child, inside, memory, ranks, reported, slow, well  # noqa: F401
from benchmarks.diagnosis.case import CASES
from lightning_gpustats._records.findings import HEALTHY, NOTABLE_SHARE

GRADES = ("named", "narrowed", "missed", "wrong")
ENDS_BADLY = ("hang", "out_of_memory")


def is_at_the_cause(case, finding):
    places = finding["where"] if case.code == "hang" else finding["where"][:1]
    return any((os.path.abspath(each["file"]), each["line"]) in case.marked_lines() for each in places)


def is_named(case, finding):
    return (
        finding["code"] == case.code
        and case.rank in (None, finding["rank"])
        and re.search(case.words, f"{finding['evidence']} {finding['advice']}")
        and (not case.marked_lines() or is_at_the_cause(case, finding))
    )


def first_loss_shown(report):
    """The account's largest loss, if it is large enough for the report to show it under any verdict."""
    account = report["account"]
    for loss in account["losses"] if account else ():
        if loss["lost_s"] >= NOTABLE_SHARE * account["total_s"]:
            return loss
    return None


def grade(case, findings):
    if not findings:
        return "missed"
    if is_named(case, findings[0]):
        return "named"
    has_phase = case.phase and findings[0]["phase"] == case.phase
    return "narrowed" if has_phase or any(each["code"] == case.code for each in findings) else "wrong"


def samples_per_s(report):
    """Of the whole run, from its start to its end. A step counts as one where its size is not told."""
    own = report["ranks"][0]
    step_ms = sum(own["phases_ms"].values())
    samples_per_step = own["samples_per_s"] * step_ms / 1000 if own["samples_per_s"] else 1
    return report["steps"] * samples_per_step / report["wall_s"]


def judge_advice(case, sick, twin):
    """Whether it helped, or None where none was given; and what the twin gained."""
    finding = next((each for each in sick.findings if each["code"] == case.code), {})
    if case.code in ENDS_BADLY:
        is_cured, gain = True, "twin finished"  # One that did not is counted as broken.
    elif case.code == "open_files":
        peaks = [each.report["ranks"][0]["resources"]["open_files"]["peak"] for each in (sick, twin)]
        is_cured, gain = peaks[1] < peaks[0] / 2, f"{peaks[1]:.0f} open files for {peaks[0]:.0f}"
    elif case.growth_mib:
        saved = sick.peak_mib - twin.peak_mib
        is_cured, gain = saved >= case.growth_mib / 2, f"saved {saved:.0f} of {case.growth_mib} MiB"
    else:
        wall_s, lost_s = sick.report["wall_s"], finding.get("lost_s")
        speed_up = samples_per_s(twin.report) / samples_per_s(sick.report)
        promised_s = lost_s / 2 if lost_s else wall_s / 4
        is_cured = speed_up >= wall_s / (wall_s - promised_s)
        gain = f"{speed_up:.2f} times the samples a second"
        gain += f", {lost_s:.1f} of {wall_s:.1f} s lost" if lost_s else ""
        if estimate := re.search(r"should save about ([\d.]+) (ms|s)\b", finding.get("advice", "")):
            estimate_s = float(estimate[1]) / (1000 if estimate[2] == "ms" else 1)
            saved_s = wall_s * (1 - 1 / speed_up)
            is_cured = saved_s / 2 <= estimate_s <= 2 * saved_s
            gain += f"; saved {saved_s:.1f} s, and {estimate_s:.1f} were foretold"
    if not finding:
        return None, gain
    if not re.search(case.cure, finding["advice"], re.IGNORECASE):
        return False, f"{gain}, by a cure that was not advised"
    return is_cured, gain


def show(label, outcome):
    if not outcome.findings:
        print(f"    {label}: {outcome.report['verdict']}. {outcome.report.get('seen') or ''}")
        if loss := first_loss_shown(outcome.report):
            show_finding("its largest loss", loss)
    for finding in outcome.findings:
        show_finding(label, finding)


def show_finding(label, finding):
    places = (f"{each['file']}:{each['line']}" for each in finding["where"])
    print(f"    {label}: {finding['code']}. {finding['evidence']} [{', '.join(places)}]")
    print(f"      Try: {finding['advice']}")


def score(name, case, verbose):
    """Prints the case's line, and returns what it adds to the totals."""
    sick = child.observe(case, False) if case.code else None
    well_run = child.observe(case, True) if case.code else child.observe(case)
    for outcome in filter(None, (sick, well_run)):
        may_not_finish = outcome is sick and case.code in ENDS_BADLY
        if not outcome.report or not (may_not_finish or outcome.report["status"] == "finished"):
            print(f"{name:44}BROKEN\n{outcome.output[-1200:]}")
            return ["broken"]
    alarms = [each["code"] for each in well_run.findings if each["code"] not in case.also_true]
    marks, gain = ["healthy"], ""
    if sick:
        helped, gain = judge_advice(case, sick, well_run)
        advice = {True: "helped", False: "did not help", None: "no advice"}[helped]
        marks = [grade(case, sick.findings), advice]
    alarm = f"  FALSE ALARM: {', '.join(alarms)}" if alarms else ""
    print(f"{name:44}{''.join(f'{mark:13}' for mark in marks)}{gain}{alarm}".rstrip(), flush=True)
    if sick and (verbose or marks != ["named", "helped"]):
        show("planted", sick)
    if verbose or alarms:
        show("cured" if sick else "healthy", well_run)
    if alarms:
        marks.append("twin alarm" if sick else "healthy alarm")
    if sick and helped and sick.report["verdict"] == case.code:
        marks.append("right and cured")
    if sick and sick.report["verdict"] == HEALTHY:
        marks.append("called healthy")
        loss = first_loss_shown(sick.report)
        if loss and is_at_the_cause(case, loss):
            marks.append("shown as a loss")
    return marks


def print_totals(title, totals):
    causes = sum(totals[each] for each in GRADES)
    print(f"\n{title}, {causes} causes: {', '.join(f'{totals[each]} {each}' for each in GRADES)}.")
    print(
        f"False alarms: {totals['healthy alarm']} of {totals['healthy']} healthy runs, "
        f"{totals['twin alarm']} of {causes} cured twins."
    )
    print(
        f"The right verdict and a cure that helped: {totals['right and cured']}. "
        f"Called healthy: {totals['called healthy']}, "
        f"of which {totals['shown as a loss']} have the cause's line as their largest loss."
    )
    print(f"Advice helped in {totals['helped']} of {totals['helped'] + totals['did not help']} cases.")


def run(only=(), verbose=False):
    """Runs the cases with these names, or all. Returns the totals."""
    started, of_blind, of_tuned = time.monotonic(), Counter(), Counter()
    child.warm_up()
    print("\nDiagnosis. Cases named simulated_* use the simulated GPU; the rest use none.", flush=True)
    for name in only or CASES:
        (of_blind if name.startswith("blind_") else of_tuned).update(score(name, CASES[name], verbose))
    print_totals("Written blind", of_blind)
    print_totals("The others", of_tuned)
    totals = of_blind + of_tuned
    print(f"{totals['broken']} broken. {time.monotonic() - started:.0f} s, load {os.getloadavg()[1]:.1f}.")
    return totals
