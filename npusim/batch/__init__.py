"""The one runner of many independent points, which suites, sweeps, searches and calibration share."""
