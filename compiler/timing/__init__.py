"""The one price list: amounts of work to time, the closed-form estimate, and what L2 holds."""
