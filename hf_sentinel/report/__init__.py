"""Findings and reports as plain data, and their text, JSON and HTML forms."""

from hf_sentinel.report.data import Check, Diagnosis, Example, Finding, Report, SentinelError, SkippedRule, SplitSummary

__all__ = ["Check", "Diagnosis", "Example", "Finding", "Report", "SentinelError", "SkippedRule", "SplitSummary"]
