"""`config.json` and `generation_config.json`, to and from our settings."""
