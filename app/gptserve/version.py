"""The one place that holds the version; the build reads it from here."""

VERSION = "0.2.0"
