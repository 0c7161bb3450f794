"""One sink a file: the console, the loggers and the reports."""
