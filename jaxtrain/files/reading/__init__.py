"""Opens the files that users write: text, YAML, JSON and CSV, on disk or at a URL."""
