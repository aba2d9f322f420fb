"""Fetches models and adapters from the Hugging Face hub into its cache, and checks them. Needs no torch."""
