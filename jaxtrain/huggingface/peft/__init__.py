"""The adapters that PEFT saves."""
