"""The version of the package, which the build reads from here."""

__version__ = "0.4.0"
REPORT_SCHEMA = 1
"""The schema version of `report.json`."""
