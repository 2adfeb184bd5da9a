"""NVIDIA FLARE as the transport, through its public Controller and Executor.

A FLARE task carries the bytes of one request, and its result those of the reply. All else is the
`Coordinator` and the `Worker` of any run with real sites.
"""

TASK, BYTES = "fedkin", "bytes"
JOBS = "fedkin/jobs"
"""Among the server's local settings: a folder for each running job, with its status."""
