"""The study schema, and the studies, SAE and calibration text that ship with chiscope."""
