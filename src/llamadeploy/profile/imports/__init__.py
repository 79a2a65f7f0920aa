"""Profiles from what people run today. Each format's reader makes a `Launch`, or several."""
