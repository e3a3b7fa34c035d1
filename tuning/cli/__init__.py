"""The commands `pallas-tune` and `pallas-bench`."""
