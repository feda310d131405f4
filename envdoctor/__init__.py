"""Tells whether a GPU container will train on these machines, and if not, why.

The public Python interface is `envdoctor.api` and `envdoctor.testing`. Everything else is internal.
"""

__version__ = "0.1.0"
