"""A scorecard of the report: planted causes, their cured twins, and healthy runs.

Each planted cause gets one grade:

named     The first finding has the case's code and, where the case gives them, its rank, its words, and a
          first place on a line marked `# the cause` (any place for a hang, which has one for each group).
narrowed  Not that, but some finding has the code, or the first one has the phase that the cause lies in.
missed    There is no finding.
wrong     There are findings, and all are about something else.

A false alarm is a healthy run or a cured twin with a finding that its case does not list as `also_true`.

Advice helped if it names the cure that the twin applies, and the twin, which does the same training:
- gains the samples a second that half of the finding's lost time would bring (a quarter of the run, where it
  gives none), over the whole run. Where the advice foretells a saving, that must instead be right within a
  factor of two; or
- peaks lower by half of the planted growth, as read from outside; or
- peaks at half of the open files; or
- finishes, where the planted run hung or ran out of memory.

Advice is judged only where the planted code was found. A run that breaks is counted as broken, and not
graded. The expected answers are model-labelled. Needs fork, and a machine with little else to do.
"""

from benchmarks.diagnosis.scoring import run

__all__ = ["run"]
