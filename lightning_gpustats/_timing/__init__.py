"""Where the time goes: marks on a timeline, the step clock and sections."""
