"""The backends. Each is one folder, with a `Target` and an `Executable`."""
