"""Many runs, set side by side: suites, sweeps, advice and comparisons."""
