"""Known-good entries, compatibility tables and advisories, as TOML."""
