"""Output folders, resuming and sharding, for every command."""
