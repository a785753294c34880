"""The check of precision: every layer against fp32, and a search for the layers that must keep their dtype."""
