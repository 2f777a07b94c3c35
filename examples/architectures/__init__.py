"""Attacks a small random model of every vision-language architecture in transformers, and lists the outcomes.

python -m examples.architectures [NAME ...]
"""
