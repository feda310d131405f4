"""Finds the checks, gathers a snapshot and judges it."""
