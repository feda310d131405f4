"""The built-in checks, one subject a file. They are a plugin like any other, written on `envdoctor.api` alone."""
