"""One model over a grid of chips, chip values, workload parameters and options."""
