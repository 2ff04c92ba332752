"""Written by generate.py, from errors.proto."""

MAY_HAVE_RUN = frozenset(['internal', 'outcome_unknown', 'runtime_unavailable', 'sandbox_failed', 'sandbox_stopped', 'unauthenticated', 'unavailable', 'unknown'])
