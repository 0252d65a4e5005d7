"""`trace_steps` and `ask --trace`: a few steps under torch's profiler, where the user has asked for that."""
