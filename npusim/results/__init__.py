"""What a simulation leaves behind: tables, a summary, and the folder that holds them."""
