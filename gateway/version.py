"""Written here and not read from an install's metadata, so that a bare checkout runs too."""

VERSION = "0.1.0"
