"""Communicators: how ranks meet, run collectives, and go on after a failure."""
