"""Annotation files as rows, the pictures inside them, and the names of those outside. Knows no tasks or models."""
