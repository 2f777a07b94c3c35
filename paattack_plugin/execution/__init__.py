"""The only code that touches a user's modules, and only for the length of a call."""
