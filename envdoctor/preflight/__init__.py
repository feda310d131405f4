"""Examines every node of a job and the links between them, and gives all its tasks one verdict."""
