"""Who may call a router, how much, and the record of what they did."""
