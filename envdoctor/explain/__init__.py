"""Finds a failed job's cause in its logs: `reading` -> `scan` -> `reason` -> `render`."""
