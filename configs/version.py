"""The release number. Tables are computed anew when it changes; records are not."""

VERSION = "0.2.0"
