"""Built-in networks and suites. Internal; users import `npusim`."""
