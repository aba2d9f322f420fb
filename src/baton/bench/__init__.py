"""`baton bench`, which measures a server under load, and `baton plan`, which estimates the hardware for a load."""
