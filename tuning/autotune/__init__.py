"""Searches the configs of each key, and stores the winners."""
