"""Which way bytes go between two devices."""
