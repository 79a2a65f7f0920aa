"""Choosing the settings that a profile leaves unset: headers and a machine in, values out."""
