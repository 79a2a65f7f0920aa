"""Connecting clients to a deployment: their settings, starting them, and a chat of our own."""
