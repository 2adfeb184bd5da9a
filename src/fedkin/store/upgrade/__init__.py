"""Brings what earlier releases stored up to date. No other code knows an earlier format.

Plans, settings and finished models are upgraded in memory, so a folder that is only read stays as
it is. The state of an unfinished run is rewritten when it resumes. Each such step can be repeated,
so a crash during one loses nothing. Ledgers, secrets and counts of releases are never touched.
"""
