"""Facts from child processes. Every `probe` in a module of this package is run, at the level of its fact."""
