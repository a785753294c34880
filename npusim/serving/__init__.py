"""A language model behind a server: requests, the scheduler, the time of each step, and the search for capacity."""
