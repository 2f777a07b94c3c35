"""All that reads an earlier format. Nothing else does."""
