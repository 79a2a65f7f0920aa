"""Profiles from a shell deployment's .env file, or from a pasted command."""
