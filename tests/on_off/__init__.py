"""The on/off property: a training program does the same with the monitor as without it.

program.py      What a program is made of.
parts/          The parts, one file for each kind.
examples.py     The programs that always run. Between them they hold every part.
search.py       Draws further programs.
sides.py        The monitor, and its absence. No other file here imports the package under test.
run.py          What the parts of one run share.
journal.py      Records calls, values and lifetimes while a program runs.
process.py      Records what is global once it has ended.
execution.py    Runs one side of one program.
server.py       Runs each side in a process of its own.
comparison.py   Says how two sides differ.

To add a part, add it to its table in parts/, and name it in a program in examples.py. The search then draws
it too. A new kind of part is a new table, and one more field of `Program`.
"""
