"""One HTML page for a run or a suite. It holds its data, its script and plotly.js, and so needs no network."""
