"""Hypothesis, set to draw the same examples in every run and to leave nothing in the checkout."""

from hypothesis import HealthCheck, configuration, given, settings
from hypothesis import strategies as st

from rig import CACHE

configuration.set_hypothesis_home_dir(CACHE / "hypothesis")

# What means something to YAML, Compose, Kubernetes, INI, systemd, a shell, Jinja or a terminal.
_SPECIAL = [
    *" \t\n\r\"'`\\#;:,=%$&*!|<>[]{}~-é\x1b\x07\x7f\x85\x9b\xa0\u2028\u202e\ufeff\U0001f999",
    *("$$", "${A}", "$(A)", "%h", "{{ 1 }}", ": ", " #", "\n---\n", "\n[a]\n", "<<", "\\x41"),
    *("null", "on", "1e3", "007", "\u201ca\u201d", "\x1b[2J", "\x1b]0;a\x07", "[red]"),
]


def for_all(*strategies, examples=60):
    """The strategies go to the test's last parameters. Its fixtures serve all the examples."""
    rules = settings(
        max_examples=examples,
        derandomize=True,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )
    return lambda test: rules(given(*strategies)(test))


def made_of(*pieces, most=8):
    """Text of a format's own pieces, which gets further into its parser than noise does."""
    piece = st.sampled_from(pieces)
    noise = st.characters(codec="utf-8", exclude_characters="\0")
    return st.lists(st.one_of(piece, piece.map(str), noise), max_size=most).map("".join)


awkward = made_of(*_SPECIAL)
words = awkward.filter(bool)
NUMBERS = ("0", "1", "-1", "86", "1.5", "1.2.3", ".", "1e999", "nan", "²", "٣", "9" * 5000)
numbers = st.sampled_from(NUMBERS)


def trees(leaves, keys=awkward):
    """What JSON and YAML can hold."""
    return st.recursive(
        leaves,
        lambda inner: st.lists(inner, max_size=3) | st.dictionaries(keys, inner, max_size=3),
        max_leaves=5,
    )
