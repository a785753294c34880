"""An event-driven performance simulator for Ascend-style NPUs."""
