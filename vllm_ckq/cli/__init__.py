"""The `ckq` command."""
