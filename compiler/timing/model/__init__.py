"""The partition cost model: features of tile programs, one formula over them, and its coefficients."""
