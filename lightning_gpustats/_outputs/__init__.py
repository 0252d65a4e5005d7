"""From a summary or a log point to something to read: text, the page, files, loggers and trackers."""
