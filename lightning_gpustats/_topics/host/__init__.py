"""The process's own CPU time and memory, and the settings that explain a run's speed."""
