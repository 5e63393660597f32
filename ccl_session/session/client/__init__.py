"""The session as its user holds it."""
